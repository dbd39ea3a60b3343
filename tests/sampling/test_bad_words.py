import pytest

from jaxspec import SamplingParams
from tests.sampling.engines import complete, tokens

FOUR_TOKENS = {"allowed_token_ids": tokens("abc "), "seed": 0, "temperature": 2, "max_tokens": 80}


@pytest.mark.parametrize("word", ["b", "cd", "efg", "bcdefghi"])
def test_a_word_loses_only_its_last_token_wherever_it_lies_among_the_drafts(reciting, word):
    script, options = "bcdefghijk", {"temperature": 0, "max_tokens": 10}
    assert complete(reciting, "a", **options).text == script
    text, end = complete(reciting, "a", bad_words=[word], **options).text, script.index(word[-1])
    assert text.startswith(script[:end]) and word not in text


def test_as_in_vllm_a_word_that_begins_in_the_prompt_is_allowed(reciting):
    assert complete(reciting, "ab", bad_words=["bcd"], temperature=0, max_tokens=3).text == "cde"


def test_a_drafter_leaves_the_text_without_the_words_alone(plain, drafting):
    free, words = complete(plain, "x", **FOUR_TOKENS).text, ["ab", "ca", "bb"]
    text = complete(drafting, "x", bad_words=words, **FOUR_TOKENS).text
    assert any(word in free for word in words) and not any(word in text for word in words)
    assert text == complete(plain, "x", bad_words=words, **FOUR_TOKENS).text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bad_words": "word"}, "bad_words"),
        ({"bad_words": [" "]}, "blank"),
        ({"bad_words": ["a"] * 65}, "limit is 64"),
        ({"bad_words": ["a" * 16]}, "limit is 16"),
        ({"bad_words": ["a"], "allowed_token_ids": tokens("a")}, "no token to choose"),
    ],
)
def test_words_that_cannot_be_honoured_are_refused(plain, options, cause):
    with pytest.raises(ValueError, match=cause):
        plain.generate("x", SamplingParams(**options))
