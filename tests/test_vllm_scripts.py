"""Idioms from vLLM's offline scripts."""

import jax
import pytest

from jaxspec import LLM, Counter, SamplingParams, TokensPrompt, Vector
from tests.engine.harness import SIZES
from tests.tiny import EOS

pytestmark = pytest.mark.installed

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, enable_chunked_prefill=True, trust_remote_code=True, **SIZES)


def test_every_way_to_give_a_prompt_agrees(llm):
    tokenizer = llm.get_tokenizer()
    texts = tokenizer.apply_chat_template(conversation=[HELLO, HELLO], tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(texts[0])
    outputs = llm.generate([*texts, ids, TokensPrompt(prompt_token_ids=ids)], GREEDY, lora_request=None)
    outputs += llm.chat(HELLO, GREEDY, chat_template_content_format="auto")
    assert [output.prompt_token_ids for output in outputs] == [ids] * 5
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 1
    assert tokenizer.batch_decode([ids]) == texts[:1]
    assert tokenizer.convert_tokens_to_ids("</s>") == EOS
    assert {type(metric) for metric in llm.get_metrics()} == {Counter, Vector}


def test_an_option_is_refused_unless_it_asks_for_the_default(llm, tiny_model):
    with pytest.raises(ValueError, match="enable_chunked_prefill"):
        LLM(tiny_model, enable_chunked_prefill=False)
    with pytest.raises(ValueError, match="prompt_token_ids"):
        llm.generate(prompt_token_ids=[[1]])


@pytest.mark.filterwarnings("error::FutureWarning")
def test_jax_in_64_bit_mode_gives_the_same_tokens(llm, tiny_model, tiny_draft):
    params = SamplingParams(seed=1, top_p=0.9, repetition_penalty=1.2, logprobs=1)
    jax.config.update("jax_enable_x64", True)  # The context manager would not reach the engine's thread.
    try:
        speculative = {"model": tiny_draft, "num_speculative_tokens": 3}
        (wide,) = LLM(tiny_model, speculative_config=speculative, **SIZES).generate("abc", params)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert wide.outputs[0].token_ids == llm.generate("abc", params)[0].outputs[0].token_ids
