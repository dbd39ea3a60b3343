"""The `auto` drafter in a whole engine, with enough rows that they must share a budget of tokens."""

import json
from collections import Counter

import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.config import SpeculativeConfig
from jaxspec.loading.checkpoint import open_checkpoint
from jaxspec.loading.drafter import open_drafter_of
from jaxspec.specs.draft_sources import DraftSource
from tests.engine.harness import SIZES, Job, Recorder, loop_of, metrics_of, script_depths, text, tokens_of
from tests.hybrid.harness import assert_same, with_pages
from tests.tiny import write_hybrid

CROWD = SIZES | {"max_num_seqs": 8, "max_model_len": 96, "num_gpu_blocks_override": 192}
DEPTH, BUDGET = 15, 64


def auto(target, options=CROWD, **speculative):
    return LLM(target, speculative_config={"method": "auto", "num_speculative_tokens": DEPTH, **speculative}, **options)


def run(llm, prompts, params, **fields):
    """The outputs, and every request's rounds. Each of `fields` has a value for each request."""
    generations = [llm._frontend.prepare(prompt, each) for prompt, each in zip(prompts, params, strict=True)]
    requests = [request for generation in generations for request in generation.requests]
    for i, request in enumerate(requests):
        vars(request).update({name: values[i] for name, values in fields.items()}, rounds=[])
    list(llm._frontend.run(generations))
    return [generation.output() for generation in generations], [request.rounds for request in requests]


def run_jobs(llm, jobs, **fields):
    return run(llm, [job.prompt for job in jobs], [job.params for job in jobs], **fields)


def by_source(rounds):
    """How many drafts of each source were accepted, and how many were the first rejected one."""
    every = [round for each in rounds for round in each if round.drafted]
    accepted = Counter(source for round in every for source in round.sources[: round.accepted])
    return accepted, Counter(round.sources[round.accepted] for round in every if round.accepted < round.drafted)


def mixed_requests():
    """Half of them repeat one token, so that lookups are accepted far past the learned drafts."""
    prompts = [Job(text(5 + i, seed=i)).prompt for i in range(12)]
    options = [{"logit_bias": {7: 25}, "frequency_penalty": 0.5}, {"n": 2}, {"logit_bias": {9: 14}}, {"top_k": 3}]
    common = {"ignore_eos": True, "logprobs": 0}
    return prompts, [SamplingParams(seed=i, max_tokens=60 - 3 * i, **common, **options[i % 4]) for i in range(12)]


@pytest.mark.parametrize(
    "name", ["draft_model", "mtp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("eagle3", "dflash", None))]
)
def test_rows_that_share_a_budget_give_the_plain_text(name, tiny_model, tiny_hybrid, configs):
    model = tiny_hybrid if name == "mtp" else tiny_model
    expected = LLM(model, **CROWD).generate(*mixed_requests())
    llm = auto(model, store_tokens=1024, **configs.get(name, {}))
    recorder = Recorder(script_depths(with_pages(llm, 64), [DEPTH, DEPTH, DEPTH, 0, DEPTH]))
    outputs, rounds = run(llm, *mixed_requests())
    assert_same(outputs, expected)
    assert metrics_of(llm)["num_preemptions"] > 0
    assert (DraftSource.LEARNED in by_source(rounds)[1]) == (name is not None)
    assert max(round.accepted for each in rounds for round in each) > 7
    drafts = [output.tokens.to_host()[1] >= 0 for _, output in recorder.steps]
    assert max(each.sum() + each.any(axis=1).sum() for each in drafts) == BUDGET


def test_a_draft_models_cache_follows_the_text_that_lookups_wrote(tiny_model):
    """The target drafts for itself, so its drafts are wrong only if its cache is."""
    llm = auto(tiny_model, model=tiny_model)
    jobs = [Job(text(9, seed=i), 80, seed=i) for i in range(3)]
    texts = tokens_of(run_jobs(llm, jobs)[0])
    flawed = [[token ^ (i % 25 > 18) for i, token in enumerate(tokens)] for tokens in texts]
    # The later requests start from the cached pages of the text that the earlier ones wrote.
    later = [
        job._replace(tokens=(*job.tokens, *tokens[:50]), max_tokens=30) for job, tokens in zip(jobs, texts, strict=True)
    ]
    llm.reset_prefix_cache()
    script_depths(llm, [DEPTH, 3, DEPTH, DEPTH, 0, DEPTH, 3, 3])
    accepted, rejected = by_source(run_jobs(llm, jobs, prediction=flawed)[1])
    assert min(accepted[DraftSource.PREDICTION], accepted[DraftSource.LEARNED]) > 30
    outputs, rounds = run_jobs(llm, later)
    assert all(output.num_cached_tokens > 50 for output in outputs)
    assert rejected[DraftSource.LEARNED] == by_source(rounds)[1][DraftSource.LEARNED] == 0


def test_a_prediction_is_used_beside_a_head(tiny_model, tiny_heads):
    llm, sentence = auto(tiny_model, SIZES, model=tiny_heads["eagle3"]), "a quick brown fox jumps over it"
    params = SamplingParams(temperature=0, max_tokens=40, allowed_token_ids=list(range(64, 90)))
    (output,), (unaided,) = run(llm, [sentence[:5]], [params])
    params.prediction = output.outputs[0].text
    (again,), (aided,) = run(llm, [sentence[:5]], [params])
    assert again.outputs[0].text == params.prediction
    assert len(aided) <= 4 < len(unaided)


@pytest.mark.parametrize("store_tokens", [0, 1024])
def test_another_requests_text_is_drafted_only_with_the_store(tiny_model, store_tokens):
    llm = auto(tiny_model, store_tokens=store_tokens)
    jobs = [Job(text(8, seed=i), 60, seed=i) for i in range(20)]  # more than the store holds
    run_jobs(llm, jobs)
    others = [Job(text(4, seed=i), 2) for i in range(8)]  # They take every slot, and so replace what the slots hold.
    run_jobs(llm, others)
    oldest, newest = (run_jobs(llm, [job])[1] for job in (jobs[0], jobs[-1]))
    assert by_source(oldest)[0][DraftSource.STORE] < 10
    assert (by_source(newest)[0][DraftSource.STORE] > 50) == bool(store_tokens)
    if not store_tokens:  # The same request again, while the last one's text is still in a slot.
        _, rounds = run_jobs(llm, [jobs[-1]] * 2)
        assert {source for each in rounds for round in each for source in round.sources} <= {DraftSource.HISTORY}


def test_samples_draft_from_each_other(tiny_model):
    """A sample that waits for a slot finds the whole text of the earlier ones."""
    llm = auto(tiny_model)
    _, rounds = run(llm, [Job(text(8)).prompt], [SamplingParams(n=9, seed=0, top_k=1, max_tokens=40, ignore_eos=True)])
    assert by_source(rounds[-1:])[0][DraftSource.SIBLING] > 30


def test_the_budget_goes_to_the_rows_that_use_it(tiny_model, tiny_draft):
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1}
    llm = auto(tiny_model, model=tiny_draft, num_learned_tokens=DEPTH, **synthetic)
    jobs = [Job(text(4, seed=i), 90, seed=i) for i in range(8)]
    _, rounds = run_jobs(llm, jobs, synthetic_rates=[(1.0,) * DEPTH, ()] * 4)
    good, bad = (
        np.mean([round.drafted for each in half for round in each[3:6]]) for half in (rounds[::2], rounds[1::2])
    )
    assert bad < 2 < 11 < good  # An equal share is 7.


def test_a_target_whose_head_cannot_run_only_looks_up_or_borrows_one(tiny_hybrid, tmp_path, caplog):
    path = write_hybrid(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"mtp_num_hidden_layers": 2}))
    target = open_checkpoint(str(tmp_path))
    assert open_drafter_of(target, SpeculativeConfig(method="auto")) is None
    assert "mtp_num_hidden_layers" in caplog.text
    borrowed = open_drafter_of(target, SpeculativeConfig(method="auto", model=str(tiny_hybrid)))
    assert (borrowed.folder, borrowed.config.method) == (tiny_hybrid, "mtp")


def test_it_adapts_up_to_the_depth_of_a_long_lookup(tiny_model):
    loop = loop_of(LLM(tiny_model, speculative_config={"method": "auto"}, **CROWD))
    assert loop.depth.depths(1) == [0, 1, 3, 7, 15]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"rejection_sample_method": "standard"}, "needs rejection_sample_method 'coupled'"),
        ({"prompt_lookup_max": 3}, "prompt_lookup_max applies only to method 'ngram'"),
        ({"num_learned_tokens": 2}, "num_learned_tokens needs a head or a draft model"),
        ({"rope_theta": 100.0}, "rope_theta needs a head"),
        ({"num_learned_tokens": 20, "model": "dflash"}, "this head drafts at most"),
        ({"store_tokens": 5}, "store_tokens"),
        ({"store_tokens": 2**30}, "store_tokens"),
        ({"store_tokens": 1024, "method": "ngram"}, "store_tokens applies only to method 'auto'"),
    ],
)
def test_options_that_cannot_apply_are_refused(tiny_model, tiny_heads, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        auto(tiny_model, **{name: tiny_heads.get(value, value) for name, value in options.items()})
