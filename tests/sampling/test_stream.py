"""The outputs of a stream add up to what `generate` returns."""

import pytest

from jaxspec import SamplingParams
from tests.sampling.engines import make_llm, tokens


@pytest.fixture(scope="module")
def token_by_token(reciter):
    return make_llm(reciter)


def texts(llm, prompt, **options):
    return [piece.outputs[0].text for piece in llm.stream(prompt, SamplingParams(temperature=0, **options))]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 6, "stop_token_ids": list(range(0, 256, 16))},
        {"n": 3, "allowed_token_ids": tokens("abc"), "stop": ["abc", "cba", "bb"], "min_tokens": 3},
        {"allowed_token_ids": tokens("abc"), "stop": ["abc", "cba", "bb"], "include_stop_str_in_output": True},
        {"allowed_token_ids": [*tokens("é한😀"), 256], "skip_special_tokens": False},
        {"max_tokens": 1},
        {"detokenize": False},
    ],
    ids=["plain", "stop ids", "stop strings", "stop included", "broken characters", "one token", "no text"],
)
def test_pieces_add_up_to_the_whole(engine, options):
    llm = engine("draft", 3)
    params = SamplingParams(**{"seed": 2, "max_tokens": 30, "logprobs": 1, "prompt_logprobs": 1} | options)
    pieces, whole = list(llm.stream("hello", params)), llm.generate("hello", params)[0]

    assert [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert [piece.prompt_logprobs for piece in pieces if piece.prompt_logprobs] == [whole.prompt_logprobs]
    assert pieces[-1].metrics == whole.metrics
    for sample in whole.outputs:
        *earlier, last = own = [piece.outputs[0] for piece in pieces if piece.outputs[0].index == sample.index]
        assert "".join(part.text for part in own) == sample.text
        assert [token for part in own for token in part.token_ids] == sample.token_ids
        ranks = [{token: entry.rank for token, entry in at.items()} for part in own for at in part.logprobs]
        assert ranks == [{token: entry.rank for token, entry in at.items()} for at in sample.logprobs]
        assert last.cumulative_logprob == pytest.approx(sample.cumulative_logprob, abs=1e-4)
        assert (last.finish_reason, last.stop_reason) == (sample.finish_reason, sample.stop_reason)
        assert not any(part.finished() for part in earlier)


def test_a_character_is_never_split(token_by_token, reciting):
    assert texts(token_by_token, "C", max_tokens=11) == ["", "é", "", "", "한", "D", "", "", "", "😀", "E"]
    assert texts(reciting, "C", max_tokens=11) == ["", "é한", "D", "😀E"]


def test_a_character_that_the_limit_cuts_short_is_replaced(token_by_token):
    assert texts(token_by_token, "D", max_tokens=2) == ["", "\N{REPLACEMENT CHARACTER}"]


def test_a_possible_stop_string_is_held_back_until_it_matches_or_cannot(token_by_token):
    assert texts(token_by_token, "a", stop=["cdX", "fgh"]) == ["b", "", "", "cde", "", "", ""]
    assert texts(token_by_token, "a", stop="cde", max_tokens=3) == ["b", "", "cd"]
    assert texts(token_by_token, "i", stop="jkl") == ["", "", "jk"]


def test_nothing_is_held_back_if_the_stop_string_is_to_be_shown(token_by_token):
    assert texts(token_by_token, "a", stop="cde", include_stop_str_in_output=True) == list("bcde")


def test_streaming_a_conversation_gives_the_text_of_chat(plain):
    conversation, params = [{"role": "user", "content": "hi"}], SamplingParams(seed=0)
    streamed = "".join(piece.outputs[0].text for piece in plain.stream(conversation, params))
    assert streamed == plain.chat(conversation, params)[0].outputs[0].text
