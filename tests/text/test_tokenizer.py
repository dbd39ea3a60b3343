import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from jaxspec.loading.files.hub import fetch_folder
from jaxspec.text.detokenizer import decode_completion
from jaxspec.text.tokenizer import Tokenizer
from tests.sampling.engines import generate, make_llm, tokens
from tests.text.layouts import LAYOUTS, answers, write_layout
from tests.tiny import EOS

RECORDED = Path(__file__).parent.parent / "data" / "smollm2-135m-greedy.jsonl"


@pytest.mark.hub
def test_prompts_and_completions_match_transformers():
    tokenizer = Tokenizer.from_folder(fetch_folder("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, len(tokenizer)) == (1, 2, 49152)
    for row in map(json.loads, RECORDED.read_text(encoding="utf-8").splitlines()):
        if "messages" in row:
            prompt = tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)
        else:
            prompt = tokenizer.encode(row["prompt"])
        assert prompt == row["prompt_token_ids"]
        assert decode_completion(tokenizer, prompt, row["token_ids"], skip_special_tokens=True) == row["text"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_answers_of_transformers(layout, tmp_path):
    lines = Path(__file__).with_name("transformers_answers.jsonl").read_text(encoding="utf-8").splitlines()
    recorded = {row["layout"]: row["answers"] for row in map(json.loads, lines)}
    assert answers(Tokenizer.from_folder(write_layout(layout, tmp_path))) == recorded[layout]


@pytest.mark.parametrize(("layout", "warns"), [("listed with a gap", True), ("listed in the config", False)])
def test_a_token_that_cannot_have_its_listed_id_is_reported(layout, warns, tmp_path, caplog):
    Tokenizer.from_folder(write_layout(layout, tmp_path))
    assert ("'<end>' is listed with id" in caplog.text) == warns


@pytest.mark.parametrize("layout", ["appends EOS", "byte level"])
def test_a_prompt_ends_with_eos_only_if_its_text_does(layout, tmp_path):
    tokenizer = Tokenizer.from_folder(write_layout(layout, tmp_path))
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode_prompt("go")) == ["<s>", "go"]
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode_prompt("go</s>")) == ["<s>", "go", "</s>"]


def test_a_vocabulary_without_letters_or_an_unknown_token_encodes_prompts(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(digit): digit for digit in range(10)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer.from_folder(tmp_path).encode_prompt("1 2") == [1, 2]


def test_generate_does_not_append_eos_to_a_prompt(tiny_model, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", EOS)])
    backend.save(str(tmp_path / "tokenizer.json"))
    with make_llm(tiny_model, tokenizer=str(tmp_path)) as llm:
        assert llm.get_tokenizer().encode("go") == [*tokens("go"), EOS]
        assert generate(llm, "go", max_tokens=1).prompt_token_ids == tokens("go")


def test_calling_the_tokenizer_gives_attributes_and_refuses_tensor_options(byte_level_tokenizer):
    encoding = byte_level_tokenizer("a")
    assert (encoding.input_ids, encoding.attention_mask) == (byte_level_tokenizer.encode("a"), [1, 1])
    with pytest.raises(ValueError, match="return_tensors"):
        byte_level_tokenizer("a", return_tensors="pt")


def test_text_survives_a_round_trip(any_tokenizer):
    ids = any_tokenizer.encode("a 안녕 😀")
    assert ids == [any_tokenizer.bos_token_id, *any_tokenizer.encode("a 안녕 😀", add_special_tokens=False)]
    assert any_tokenizer.decode(np.array(ids), skip_special_tokens=True) == "a 안녕 😀"
    assert any_tokenizer.decode(any_tokenizer.eos_token_id) == "</s>"


def test_ids_beyond_the_vocabulary_decode_to_nothing(any_tokenizer):
    assert any_tokenizer.decode([len(any_tokenizer), any_tokenizer.get_vocab()["a"], 2**40]) == "a"


def test_bad_input_is_refused(byte_level_tokenizer):
    with pytest.raises(ValueError, match="surrogates"):
        byte_level_tokenizer.encode("\ud800")
    with pytest.raises(ValueError, match="each id in ids"):
        byte_level_tokenizer.decode([-1])


def test_stored_truncation_and_padding_are_turned_off(make_folder, byte_level_tokenizer):
    folder = make_folder(edit=lambda backend: (backend.enable_truncation(2), backend.enable_padding(length=50)))
    assert Tokenizer.from_folder(folder).encode("a b c d e") == byte_level_tokenizer.encode("a b c d e")


def test_special_tokens_may_be_objects_absent_or_in_the_older_file(make_folder):
    folder = make_folder(bos_token=None, eos_token=None)
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    tokenizer = Tokenizer.from_folder(folder)
    assert (tokenizer.bos_token, tokenizer.bos_token_id) == (None, None)
    assert (tokenizer.eos_token, tokenizer.eos_token_id) == ("</s>", 1)


def test_the_end_token_is_special_even_if_tokenizer_json_does_not_say_so(make_folder):
    tokenizer = Tokenizer.from_folder(make_folder(edit=lambda backend: backend.add_tokens(["<e>"]), eos_token="<e>"))
    assert tokenizer.decode(tokenizer.encode("a<e>"), skip_special_tokens=True) == "a"


def test_a_missing_tokenizer_is_explained(tmp_path):
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        Tokenizer.from_folder(tmp_path)


@pytest.mark.parametrize("content", [b"", b"[]", b'{"model": ', b"\xff\xfe"])
@pytest.mark.parametrize("filename", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(make_folder, filename, content):
    folder = make_folder()
    (folder / filename).write_bytes(content)
    with pytest.raises(ValueError, match=filename):
        Tokenizer.from_folder(folder)


@pytest.mark.parametrize(
    "setting",
    [
        {"eos_token": 2},
        {"added_tokens_decoder": {"one": "<e>"}},
        {"added_tokens_decoder": {"1": {}}},
        {"additional_special_tokens": [2]},
        {"chat_template": [{"name": "default"}]},
    ],
)
def test_an_invalid_setting_is_named(make_folder, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Tokenizer.from_folder(make_folder(**setting))


def test_tokenizers_that_differ_only_in_added_tokens_match(make_folder, byte_level_tokenizer):
    extended = Tokenizer.from_folder(make_folder(edit=lambda backend: backend.add_tokens(["<think>"])))
    renamed = Tokenizer.from_folder(make_folder(edit=lambda backend: backend.add_tokens(["<reserved>"])))
    assert extended.mismatch(byte_level_tokenizer) is None
    assert byte_level_tokenizer.mismatch(extended) is None
    assert extended.mismatch(renamed) is None


def test_another_vocabulary_is_a_mismatch(byte_level_tokenizer, byte_fallback_tokenizer):
    reason = byte_level_tokenizer.mismatch(byte_fallback_tokenizer)
    assert reason == "token 2 is '!' for the target but '<0x00>' for the draft model"


def test_a_sentencepiece_token_keeps_its_leading_space(byte_fallback_tokenizer):
    ids = byte_fallback_tokenizer.convert_tokens_to_ids(["▁ab", "▁", "▁▁", "th", "<0x20>", "\ufffd", "</s>"])
    assert list(map(byte_fallback_tokenizer.token_text, ids)) == [" ab", " ", "  ", "th", " ", "\ufffd", "</s>"]


def test_parts_of_a_character_have_their_own_bytes_and_text(any_tokenizer):
    ids = any_tokenizer.encode("a🚀")
    assert b"".join(map(any_tokenizer.token_bytes, ids)).endswith("a🚀".encode())
    assert list(map(any_tokenizer.token_text, ids[-2:])) == [r"\x9a", r"\x80"]


def test_an_id_without_a_token_has_no_bytes(any_tokenizer):
    assert [any_tokenizer.token_bytes(token) for token in (len(any_tokenizer), 2**40)] == [b"", b""]


@pytest.mark.parametrize("word", ["Málaga", "ćevapi", "crème brûlée", "<｜끝｜>"])
def test_an_added_token_is_decoded_as_written(make_folder, word):
    tokenizer = Tokenizer.from_folder(make_folder(edit=lambda backend: backend.add_tokens([word])))
    (token,) = tokenizer.encode(word, add_special_tokens=False)
    assert (tokenizer.token_text(token), tokenizer.token_bytes(token)) == (word, word.encode())
    assert tokenizer.decode(tokenizer.encode(f"é {word} é"), skip_special_tokens=True) == f"é {word} é"


def test_an_accented_added_token_keeps_the_spaces_around_it_in_sentencepiece(make_folder):
    tokenizer = Tokenizer.from_folder(make_folder("byte_fallback", edit=lambda backend: backend.add_tokens(["Málaga"])))
    assert tokenizer.decode(tokenizer.encode("a Málaga ab"), skip_special_tokens=True) == "a Málaga ab"


def test_an_added_token_that_spells_a_byte_of_the_vocabulary_stays_that_byte(make_folder):
    tokenizer = Tokenizer.from_folder(make_folder(edit=lambda backend: backend.add_tokens(["é"])))
    assert tokenizer.decode(tokenizer.encode("鱼"), skip_special_tokens=True) == "鱼"  # Its first byte is 0xE9.
