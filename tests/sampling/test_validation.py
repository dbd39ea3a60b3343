"""A bad option is refused by its name, and the next call still works."""

import copy
import math
import pickle

import numpy as np
import pytest

from jaxspec import SamplingParams
from tests.sampling.engines import complete, make_llm, token
from tests.tiny import EOS, VOCAB, write_model

HUGE = 10**5000  # Python refuses to convert an integer this long to a string.
NOT_NUMBERS = [math.nan, math.inf, -math.inf, np.float32("nan"), np.float16("inf"), "1", True, [1], [HUGE], 1j]
NOT_INTEGERS = [*NOT_NUMBERS, 1.0]
NOT_COUNTS = [value for value in NOT_INTEGERS if value is not True]  # As in vLLM, logprobs=True means 1.
NOT_IDS = [5, "5", b"5", [-1], [1.0], [True], [None], [[1]], np.array(5), np.zeros((2, 2), int), range(2000)]
BAD = {
    "n": [*NOT_INTEGERS, None, 0, HUGE],
    "temperature": [*NOT_NUMBERS, None, -0.1, 2.1, HUGE],
    "top_k": [*NOT_INTEGERS, None, -2],
    "top_p": [*NOT_NUMBERS, None, 0, 1.1],
    "min_p": [*NOT_NUMBERS, None, -0.1, 1.1],
    "seed": NOT_INTEGERS,
    "presence_penalty": [*NOT_NUMBERS, None, 2.1],
    "frequency_penalty": [*NOT_NUMBERS, None, -2.1],
    "repetition_penalty": [*NOT_NUMBERS, None, 0, np.float16(0), -1, 1e39],
    "logit_bias": [[1], {-1: 1}, {"a": 1}, {"9" * 5000: 1}, {1.5: 1}, {1: math.nan}, {1: math.inf}, {1: np.ones(2)}],
    "allowed_token_ids": [*NOT_IDS, []],
    "min_tokens": [*NOT_INTEGERS, None, -1, 17],
    "max_tokens": [*NOT_INTEGERS, 0],
    "stop": ["", ["a", ""], 5, [5], b"a", "\ud800"],
    "stop_token_ids": NOT_IDS,
    "logprobs": [*NOT_COUNTS, -1, 21],
    "prompt_logprobs": [*NOT_COUNTS, -1, 21],
    "prediction": [5, ["a"], {"content": "a"}, "\ud800"],
    **{flag: [None, 1, "no"] for flag in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens")},
    "detokenize": [None, 0],
    "bad_words": ["a", [""], [" "], [1], ["a"] * 65],
    "output_kind": [None, "delta", 1],
    "best_of": [2, np.ones(2)],
    "structured_outputs": [{"json_object": True, "regex": "a"}, {"json_object": False}, "a", object()],
    "spaces_between_special_tokens": [False],
    "temprature": [0.5],
}


@pytest.mark.parametrize("field", BAD)
def test_a_bad_value_is_refused_by_name(field):
    for value in BAD[field]:
        with pytest.raises(ValueError, match=rf"\b{field}\b"):
            SamplingParams(**{field: value})


@pytest.mark.parametrize("field", BAD)
def test_a_bad_value_that_is_set_later_is_refused_by_name(plain, field):
    params = SamplingParams()
    setattr(params, field, BAD[field][0])
    with pytest.raises(ValueError, match=rf"\b{field}\b"):
        plain.generate("a", params)


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("n", {"n": 2, "temperature": 0}),
        ("detokenize", {"stop": "a", "detokenize": False}),
        ("min_tokens", {"min_tokens": HUGE + 1, "max_tokens": HUGE}),
        ("allowed_token_ids", {"allowed_token_ids": [VOCAB]}),
        ("stop_token_ids", {"stop_token_ids": [2**32]}),
        ("logit_bias", {"logit_bias": {HUGE: 1}}),
        ("logit_bias", {"logit_bias": dict.fromkeys(range(VOCAB), -math.inf)}),
        ("allowed_token_ids", {"allowed_token_ids": [1], "logit_bias": {1: -math.inf}}),
        ("min_tokens", {"allowed_token_ids": [EOS], "min_tokens": 1}),
        ("min_tokens", {"allowed_token_ids": [EOS], "min_tokens": 1, "ignore_eos": True}),
    ],
)
def test_options_that_cannot_be_met_are_refused_and_the_next_call_works(plain, field, options):
    before = complete(plain, "a", seed=0)
    with pytest.raises(ValueError, match=rf"\b{field}\b"):
        plain.generate(["a", "b"], [SamplingParams(), SamplingParams(**options)])
    with pytest.raises(ValueError, match=rf"\b{field}\b"):
        plain.stream("a", SamplingParams(**options))
    assert complete(plain, "a", seed=0) == before


@pytest.mark.filterwarnings("error")
def test_numpy_values_mean_what_python_values_do(plain):
    from_numpy = SamplingParams(
        seed=np.uint64(2**63),
        temperature=np.float32(0.5),
        repetition_penalty=np.float16(1.5),
        max_tokens=np.int8(127),
        logit_bias={np.int64(3): np.float16(2), "4": np.float32("-inf")},
        allowed_token_ids=np.arange(9),
        stop=np.array(["zz"]),
        ignore_eos=np.True_,
    )
    numbers = {"seed": 2**63, "temperature": 0.5, "repetition_penalty": 1.5, "max_tokens": 127}
    lists = {"logit_bias": {3: 2, 4: -math.inf}, "allowed_token_ids": list(range(9)), "stop": "zz"}
    assert plain.generate("a", from_numpy)[0].outputs[0] == complete(plain, "a", **numbers, **lists, ignore_eos=True)


def test_huge_counts_mean_no_limit(plain):
    huge = complete(plain, "a", seed=0, top_k=HUGE, max_tokens=HUGE, min_tokens=HUGE)
    assert huge == complete(plain, "a", seed=0, max_tokens=95, min_tokens=95)


def test_changing_params_does_not_affect_a_stream_that_already_exists(plain):
    params = SamplingParams(allowed_token_ids=[token("a")], max_tokens=3)
    stream = plain.stream("a", params)
    params.allowed_token_ids[0], params.max_tokens = token("b"), 2
    assert "".join(piece.outputs[0].text for piece in stream) == "aaa"
    assert plain.generate("a", params)[0].outputs[0].text == "bb"


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, SamplingParams.clone, "pickle"])
def test_params_can_be_duplicated(duplicate):
    params = SamplingParams(seed=2**70, stop="a", logit_bias={1: -math.inf}, stop_token_ids=iter([3]))
    twin = pickle.loads(pickle.dumps(params)) if duplicate == "pickle" else duplicate(params)
    assert twin is not params
    assert twin == params


def test_logits_that_are_not_finite_fail_their_request_alone(plain, tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens"][token("~")] = np.nan

    good = {"seed": 0, "top_p": 0.9, "logit_bias": {token("~"): -math.inf}}
    params = [SamplingParams(), SamplingParams(allowed_token_ids=[token("~")]), SamplingParams(**good)]
    model = write_model(tmp_path, edit=poison)
    with make_llm(model, {"model": model, "num_speculative_tokens": 3}) as llm:
        at_once, later, spared = (result.outputs[0] for result in llm.generate(["~", "a", "a"], params))
    assert (at_once.finish_reason, at_once.text, later.finish_reason, later.text) == ("error", "", "error", "~")
    assert spared == complete(plain, "a", **good)
