"""Several devices give what one does. A wrongly split drafter still gives the right text, so drafts count too."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from jaxspec import LLM, SamplingParams
from tests.engine.harness import Recorder, loop_of, text
from tests.loading.conftest import FIXTURES
from tests.loading.fp8_checkpoints import SCHEMES, write_twins
from tests.tiny import FAMILY, write_hybrid, write_unsure_hybrid

SIZES = {"max_model_len": 64, "block_size": 16, "max_num_seqs": 2, "max_num_batched_tokens": 32}
PROMPTS = [{"prompt_token_ids": list(text(length))} for length in (19, 5, 35)]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=2),
    SamplingParams(temperature=1, seed=1, max_tokens=24, ignore_eos=True, logprobs=2),
    SamplingParams(temperature=0.8, seed=2, top_p=0.9, repetition_penalty=1.2, max_tokens=12, logprobs=2),
]
slow = pytest.mark.slow


def load(shards, target, drafter=None, speculative=(), **options):
    speculative = drafter and {"model": drafter, "num_speculative_tokens": 3, **dict(speculative)}
    return LLM(
        target, speculative_config=speculative, tensor_parallel_size=shards, skip_tokenizer_init=True, **SIZES | options
    )


def scores_of(positions):
    return [(token, score.logprob) for scores in positions for token, score in sorted((scores or {}).items())]


@functools.cache
def run(*arguments, **options):
    """What must be equal, and the logprobs, which may differ by rounding."""
    with load(*arguments, **options) as llm:
        recorder = Recorder(llm)
        outputs = llm.generate(PROMPTS, PARAMS, use_tqdm=False)
        rounds = [output.metrics.speculative_decoding for output in outputs]
        exact = {
            "tokens": [output.outputs[0].token_ids for output in outputs],
            "acceptance": [each and each.acceptance_histogram for each in rounds],
            "drafts": [drafts for _, _, drafts in recorder.rounds()],
        }
    return exact, [score for output in outputs for score in scores_of(output.outputs[0].logprobs)]


def check_equal(shards, target, drafter=None, *arguments, **options):
    (got, scores), (want, wanted_scores) = (run(n, target, drafter, *arguments, **options) for n in (shards, 1))
    assert_equal(got, want)
    assert_allclose(scores, wanted_scores, rtol=0, atol=1e-4)
    assert drafter is None or any(sum(histogram[1:]) for histogram in want["acceptance"]), "no draft was accepted"


@slow
@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("drafter", [None, "ngram", "draft", "eagle3", "dflash"])
def test_the_trained_family(drafter, shards):
    if drafter == "ngram":
        check_equal(shards, FAMILY / "target", "ngram", (("prompt_lookup_min", 1),))
    else:
        check_equal(shards, FAMILY / "target", drafter and FAMILY / drafter)


@slow
@pytest.mark.parametrize("drafter", ["draft", "eagle3"])
def test_auto_with_a_budget_and_a_store(drafter):
    speculative = ("method", "auto"), ("num_speculative_tokens", 31), ("store_tokens", 1024)
    check_equal(2, FAMILY / "target", FAMILY / drafter, speculative, max_num_seqs=3)


@slow
def test_requests_with_grammars():
    speculative = {"model": FAMILY / "eagle3", "num_speculative_tokens": 3}
    params = [
        SamplingParams(seed=1, structured_outputs=kind) for kind in ({"json_object": True}, None, {"regex": "a+b"})
    ]
    results = []
    for shards in (1, 2):
        with LLM(FAMILY / "target", speculative_config=speculative, tensor_parallel_size=shards, **SIZES) as llm:
            results.append([(output.outputs, output.metrics) for output in llm.generate(PROMPTS, params)])
    assert results[0] == results[1]


@pytest.mark.slow
def test_one_request_at_a_time(family):
    """Needs the fewest programs, and so is the quick one."""
    check_equal(4, family / "target", family / "eagle", max_num_seqs=1, max_num_batched_tokens=16, block_size=64)


@slow
@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("drafter", ["eagle", "dspark"])
def test_grouped_heads_with_biases_and_norms(family, drafter, shards):
    check_equal(shards, family / "target", family / drafter)


@slow
@pytest.mark.parametrize(
    ("target", "drafter", "speculative", "options"),
    [
        ("target", "eagle", {}, {"quantization": "fp8"}),
        ("tied", "dspark", {}, {"quantization": "fp8"}),
        ("tied", "eagle", {}, {}),
        ("odd vocabulary", "target", {}, {}),
        ("target", "odd draft", {}, {}),
        ("target", "target", {"draft_tensor_parallel_size": 1}, {}),
        ("target", "target", {"rejection_sample_method": "standard"}, {"load_format": "dummy"}),
        ("target", "eagle", {"disable_padded_drafter_batch": True}, {}),
        ("target", "dspark", {"disable_padded_drafter_batch": True}, {}),
    ],
    ids=str,
)
def test_options_and_models_that_are_split_only_in_part(family, target, drafter, speculative, options):
    check_equal(4, family / target, family / drafter, tuple(speculative.items()), **options)


@slow
def test_prompt_logprobs_after_a_warm_up_and_a_reset(family):
    def prompt_scores(shards):
        with load(shards, family / "target", family / "eagle") as llm:
            llm.warmup()
            loop_of(llm).runner.reset()
            outputs = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=3, prompt_logprobs=2))
        return [score for output in outputs for score in scores_of(output.prompt_logprobs)]

    assert_allclose(prompt_scores(2), prompt_scores(1), rtol=0, atol=1e-4)


@slow
def test_bfloat16_is_as_near_to_float32_as_on_one_device(family):
    def prompt_scores(shards, dtype):
        with load(shards, family / "target", dtype=dtype) as llm:
            outputs = llm.generate(PROMPTS, SamplingParams(max_tokens=2, prompt_logprobs=0))
        return np.array([score for output in outputs for _, score in scores_of(output.prompt_logprobs)])

    one, four = (np.linalg.norm(prompt_scores(n, "bfloat16") - prompt_scores(1, "float32")) for n in (1, 4))
    assert four < 1.5 * one, (four, one)


@pytest.mark.parametrize("scheme", ["fp8 blocks", pytest.param("compressed channel", marks=slow)])
def test_a_published_fp8_checkpoint(scheme, tmp_path):
    """The shards cut through blocks, and the LM head is FP8 too."""
    fp8, twin = write_twins(FIXTURES / "llama-biases", tmp_path, SCHEMES[scheme], lambda name: "embed" not in name)
    prompt, outputs = {"prompt_token_ids": [5, 9, 2]}, []
    for shards, folder in (2, fp8), (1, twin):
        with load(shards, folder) as llm:
            outputs.append(llm.generate(prompt, SamplingParams(max_tokens=1, seed=0, logprobs=8))[0].outputs[0])
    assert_allclose(*(scores_of(output.logprobs) for output in outputs), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        ("mtp", {"max_num_seqs": 1, "max_num_batched_tokens": 16, "block_size": 64}),
        pytest.param("mtp", {"quantization": "fp8"}, marks=slow),
        pytest.param(None, {}, marks=slow),
    ],
    ids=str,
)
def test_a_hybrid(drafter, options, tmp_path):
    """Each device has one key head of the recurrence, and its two value heads."""
    check_equal(2, write_unsure_hybrid(tmp_path), drafter, **options)


@slow
def test_a_hybrid_from_an_fp8_file(tmp_path):
    fp8, _ = write_twins(write_unsure_hybrid(tmp_path / "source"), tmp_path, SCHEMES["fp8 blocks"])
    check_equal(2, fp8, "mtp")


@slow
def test_a_hybrids_snapshots_are_split_like_its_state(tmp_path):
    prompt, params = {"prompt_token_ids": list(text(45))}, SamplingParams(seed=0, max_tokens=8, ignore_eos=True)
    with load(2, write_unsure_hybrid(tmp_path), "mtp") as llm:
        miss, hit = (llm.generate(prompt, params)[0] for _ in range(2))
    assert_equal((hit.num_cached_tokens, hit.outputs[0].token_ids), (32, miss.outputs[0].token_ids))


def test_a_hybrids_key_heads_must_divide(tmp_path):
    with pytest.raises(ValueError, match="its number of recurrent key heads is 1"):
        load(2, write_hybrid(tmp_path, linear_num_key_heads=1))
