"""Requests with grammars, through the whole engine. The model is random, so only a grammar can make its text valid."""

import json
import math
import re

import jsonschema
import pytest

from jaxspec import SamplingParams, StructuredOutputsParams
from jaxspec.bench.models import loop_of
from jaxspec.engine.scheduling.grammar_pool import GrammarPool
from tests.engine.harness import is_idle, metrics_of, script_depths, text, tighten
from tests.tiny import EOS

RECORD = {
    "type": "object",
    "properties": {"id": {"type": "integer", "minimum": 1, "maximum": 99}, "s": {"type": "string", "maxLength": 2}},
    "required": ["id", "s"],
}
NESTED = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}, "minItems": 1, "maxItems": 2}]}
KINDS = [
    {"json": RECORD, "disable_any_whitespace": True},
    {"json": NESTED, "disable_any_whitespace": True},
    {"regex": r"(ab|日本){3,6}-\d+é"},
    None,
    {"choice": ["yes", "yes, indeed", "no.*"]},
    {"json_object": True},
]
PROMPTS = [list(text(2 + i % 7, seed=i)) for i in range(2 * len(KINDS))]
PARAMS = [
    SamplingParams(structured_outputs=kind, temperature=i % 3 and 1, n=1 + i % 3 // 2, seed=i, max_tokens=None)
    for i, kind in enumerate(KINDS + KINDS[1:] + KINDS[:1])
]
# Without a bias, a random model seldom closes what it has opened. The tokens of ASCII start at "!".
for params in PARAMS[len(KINDS) :]:
    params.logit_bias = {ord(character) - ord("!"): 5 for character in '"]}n-'}


def samples(llm, prompts=PROMPTS, params=PARAMS):
    return [sample for output in llm.generate(prompts, params) for sample in output.outputs]


def answer(llm, kind, **options):
    return llm.generate([1, 2], SamplingParams(structured_outputs=kind, **{"max_tokens": 40, "seed": 0} | options))[0]


@pytest.fixture(scope="module")
def plain(make_llm):
    return make_llm(enable_prefix_caching=False, async_scheduling=False)


@pytest.fixture(scope="module")
def one_by_one(plain):
    return [sample for prompt, params in zip(PROMPTS, PARAMS, strict=True) for sample in samples(plain, prompt, params)]


def test_every_finished_output_is_valid(one_by_one):
    kinds = [params.structured_outputs for params in PARAMS for _ in range(params.n)]
    finished = [
        (kind, out) for kind, out in zip(kinds, one_by_one, strict=True) if kind and out.finish_reason == "stop"
    ]
    assert len({repr(kind) for kind, _ in finished}) == len(KINDS) - 1
    for kind, sample in finished:
        assert sample.content == sample.text and sample.token_ids[-1] == EOS
        if kind.regex:
            assert re.fullmatch(kind.regex, sample.text)
        elif kind.choice:
            assert sample.text in kind.choice
        else:
            jsonschema.validate(json.loads(sample.text), json.loads(kind.json or '{"type": "object"}'))


def test_a_seed_gives_one_text_with_every_drafter_and_through_preemption(make_llm, drafter, one_by_one):
    llm = tighten(make_llm(drafter))
    assert samples(llm) == one_by_one
    assert metrics_of(llm)["num_preemptions"] and metrics_of(llm)["spec_decode_num_accepted_tokens"] and is_idle(llm)


@pytest.mark.slow
def test_a_seed_gives_one_text_at_every_depth(make_llm, drafter, one_by_one):
    assert samples(script_depths(make_llm(drafter), [3, 0, 1, 2, 0, 0, 3])) == one_by_one


def test_requests_wait_for_room_in_the_pool_of_grammars(make_llm, one_by_one):
    llm = make_llm()
    loop_of(llm).scheduler.grammars = GrammarPool(num_blocks=2)
    assert samples(llm) == one_by_one


def test_a_row_without_a_grammar_keeps_its_text_beside_rows_with_one_and_in_their_slots(make_llm):
    llm, free = make_llm(), SamplingParams(seed=1, max_tokens=20)
    expected = samples(llm, PROMPTS[0], free)
    assert loop_of(llm).runner.grammars is None and not any(
        s.has_grammars for s in loop_of(llm).runner.programs.compiled
    )
    assert samples(llm, PROMPTS[:1] * 10, [PARAMS[0], free] * 5)[1::2] == expected * 5


def test_a_new_grammar_compiles_no_program(make_llm):
    llm = make_llm()
    answer(llm, {"regex": "a{30}"})
    before = metrics_of(llm)["compiled_programs"]
    assert answer(llm, {"choice": ["x" * 30]}).outputs[0].text == "x" * 30
    assert metrics_of(llm)["compiled_programs"] == before


def test_forced_text_is_drafted_and_accepted_whatever_the_drafter_knows(make_llm, drafter):
    output = answer(make_llm(drafter), {"choice": ["the quick brown fox jumps"]})
    assert output.metrics.speculative_decoding.acceptance_histogram[3] == 6


@pytest.mark.slow
def test_rejection_sampling_keeps_the_masked_distribution(make_llm, plain, tiny_draft):
    kind = {"regex": "xx[a-d]x"}
    scores = answer(plain, kind, logprobs=4).outputs[0].logprobs[2].values()
    llm = make_llm({"model": tiny_draft, "rejection_sample_method": "standard"})
    texts = [sample.text for sample in answer(llm, kind, n=2000).outputs]
    for score in scores:
        assert texts.count(f"xx{score.decoded_token}x") / 2000 == pytest.approx(math.exp(score.logprob), abs=0.04)


def test_the_mask_comes_before_the_filters_and_the_logprobs(plain):
    sample = answer(plain, {"regex": "[ab]{5}"}, top_k=1, top_p=0.01, min_p=1, logprobs=5).outputs[0]
    assert sample.text == answer(plain, {"regex": "[ab]{5}"}, temperature=0).outputs[0].text
    assert [len(scores) for scores in sample.logprobs] == [2] * 5 + [1]
    assert [sum(math.exp(s.logprob) for s in scores.values()) for scores in sample.logprobs] == pytest.approx([1] * 6)


def test_a_stop_id_is_allowed_only_where_the_text_may_end(plain):
    (b,) = plain.get_tokenizer().encode("b")
    sample = answer(plain, {"regex": "[ab]{3}c*"}, stop_token_ids=[b], logit_bias={b: 100, EOS: 50}).outputs[0]
    assert (sample.text, sample.finish_reason, sample.stop_reason) == ("aaa", "stop", b)


def test_an_output_that_may_end_may_also_go_on(plain):
    assert answer(plain, {"choice": ["1", "12"]}, logit_bias={EOS: -100}).outputs[0].text == "12"


@pytest.mark.parametrize("options", [{"min_tokens": 10}, {"logit_bias": {EOS: -math.inf}}])
def test_the_grammar_wins_where_an_option_bans_all_that_it_allows(plain, options):
    sample = answer(plain, {"regex": "a{1,4}"}, **options).outputs[0]
    assert (sample.text, sample.finish_reason) == ("aaaa", "stop")


def test_an_output_fails_alone_where_no_token_is_allowed(plain):
    (b,) = plain.get_tokenizer().encode("b")
    stuck = SamplingParams(structured_outputs={"choice": ["abc"]}, stop_token_ids=[b])
    failed, other = samples(plain, [[1], [1]], [stuck, SamplingParams(structured_outputs={"choice": ["abc"]})])
    assert (failed.text, failed.finish_reason, other.text) == ("a", "error", "abc")
    assert "the grammar allows none" in failed.stop_reason


def test_a_cut_output_says_so(plain):
    kind = {"choice": ["abcdef"]}
    cut, stopped = answer(plain, kind, max_tokens=3).outputs[0], answer(plain, kind, stop="cd").outputs[0]
    assert (cut.text, cut.finish_reason, stopped.text, stopped.stop_reason) == ("abc", "length", "ab", "cd")


def test_a_prompt_that_ends_inside_a_character_does_not_change_the_text(plain):
    prompt = plain.get_tokenizer().encode("日")[:2]
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["é"]))
    assert (
        samples(plain, prompt, params)[0].text
        == "".join(o.outputs[0].text for o in plain.stream(prompt, params))
        == "é"
    )


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ({"regex": "a"}, {"ignore_eos": True}, "ignore_eos cannot be combined"),
        ({"regex": "a"}, {"allowed_token_ids": [3]}, "allowed_token_ids cannot be combined"),
        ({"json": {"properties": {"a": {"if": {}, "then": False}}}}, {}, "#/properties/a"),
        ({"regex": r"(a)\1"}, {}, "cannot be enforced"),
    ],
)
def test_what_cannot_be_enforced_is_refused(plain, kind, options, message):
    with pytest.raises(ValueError, match=message):
        answer(plain, kind, **options)


def test_a_grammar_needs_a_tokenizer(make_llm):
    with pytest.raises(ValueError, match="structured_outputs needs a tokenizer"):
        answer(make_llm(skip_tokenizer_init=True), {"regex": "a"})
