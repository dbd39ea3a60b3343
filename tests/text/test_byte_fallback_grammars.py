"""A SentencePiece decoder drops a text's leading space, but a grammar has checked every byte of the output."""

from jaxspec import LLM, SamplingParams
from tests.tiny import write_model


def test_the_text_is_the_bytes_that_the_grammar_allowed(make_folder, byte_fallback_tokenizer, tmp_path):
    write_model(tmp_path, vocab=288)
    choice, start = " ab\n😀é", byte_fallback_tokenizer.convert_tokens_to_ids(["<s>"])
    options = {"structured_outputs": {"choice": [choice]}, "temperature": 2, "max_tokens": 20}
    sizes = {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    with LLM(tmp_path, tokenizer=make_folder("byte_fallback"), **sizes) as llm:
        samples = llm.generate(start, SamplingParams(n=8, seed=0, **options))[0].outputs
    assert {sample.text for sample in samples} == {choice}
    assert len({tuple(sample.token_ids) for sample in samples}) > 2  # Both pieces and single bytes can spell it.
