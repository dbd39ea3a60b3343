"""The trained hybrid target and its MTP head, on which acceptance and rounding errors are those of a real model."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import loop_of
from jaxspec.layers.vocabulary import LM_HEAD
from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.loading.drafter import open_mtp_head
from jaxspec.models.draft_nets import with_borrowed
from jaxspec.training.examples import Answer, pack
from jaxspec.training.programs import count_matching_drafts, tapped_states
from jaxspec.training.trainer import replay_rounds
from tests.engine.harness import metrics_of, script_depths
from tests.hybrid.harness import with_pages
from tests.step.test_invariance import SAMPLING, bits
from tests.test_tiny_family import HELD_OUT
from tests.tiny import FAMILY

HYBRID, DEPTH = FAMILY / "hybrid", 3
MTP = {"method": "mtp", "num_speculative_tokens": DEPTH}
PROMPTS = [answer["prompt_token_ids"] for answer in HELD_OUT["answers"]]


def load(kernels, dtype, speculative=MTP, **options):
    llm = LLM(HYBRID, speculative_config=speculative, kernels=kernels, dtype=dtype, **options)
    assert loop_of(llm).runner.config.kernels == kernels
    return llm


def greedy_rounds(kernels, dtype):
    """The answers to the held-out prompts, and how many rounds accepted 0, 1, 2 and 3 drafts."""
    with load(kernels, dtype, max_model_len=96, max_num_seqs=1, max_num_batched_tokens=32) as llm:
        outputs = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True))
    histogram = np.sum([output.metrics.speculative_decoding.acceptance_histogram for output in outputs], axis=0)
    print(f"MTP on {kernels} in {dtype}, depth {DEPTH}: {tokens_per_step(histogram):.3f} tokens per step")
    return [Answer(output.prompt_token_ids, output.outputs[0].token_ids, 32) for output in outputs], histogram


def tokens_per_step(histogram):
    return np.average(1 + np.arange(DEPTH + 1), weights=histogram)


def test_the_engine_accepts_what_the_head_predicts_without_a_cache():
    """Training's programs see each whole text at once, so they have no state to roll forward and nothing to reject."""
    answers, measured = greedy_rounds("xla", "float32")
    target = open_checkpoint(HYBRID)
    head, weights, examples = open_mtp_head(target), load_weights(target, jnp.float32), pack(answers, 96)
    states = tapped_states(target.config, head.config.taps, weights, examples.tokens)
    likeliest = (np.asarray(states)[:, 63:-1, -target.config.hidden_size :] @ np.asarray(weights[LM_HEAD]).T).argmax(-1)
    np.testing.assert_array_equal(examples.tokens[:, 64:], likeliest)

    anchors, own = np.tile(np.arange(64, 96), (len(answers), 1)), load_weights(head, jnp.float32)
    matching = count_matching_drafts(head.config, DEPTH, own, with_borrowed({}, weights), examples, states, anchors)
    predicted = replay_rounds(np.asarray(matching), examples.remaining[:, 64:], DEPTH)
    assert measured.tolist() == predicted.acceptance_histogram
    assert measured.all() and tokens_per_step(measured) >= 2.0


@pytest.mark.gpu
def test_the_kernels_accept_as_much_as_float32():
    ours, exact = (tokens_per_step(greedy_rounds(*path)[1]) for path in (("pallas", "bfloat16"), ("xla", "float32")))
    assert ours == pytest.approx(exact, rel=0.05)


def logprob_errors(kernels, speculative, exact):
    """How far the logprobs of prompts and of sampled answers are from the float32 model's, as root mean squares."""
    prompts = [
        np.concatenate(PROMPTS[8 * i : 8 * i + 8])[:length].tolist() for i, length in enumerate((3, 70, 200, 500))
    ]
    options = {"max_tokens": 400, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    with load(kernels, "bfloat16", speculative, max_num_seqs=4, max_num_batched_tokens=256) as llm:
        outputs = llm.generate(prompts, [SamplingParams(seed=seed, **options) for seed in range(len(prompts))])
    texts = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]
    scored = exact.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    errors = {"prefill": [], "decode": []}
    for text, output, reference in zip(texts, outputs, scored, strict=True):
        found = output.prompt_logprobs + output.outputs[0].logprobs
        for position, token in list(enumerate(text))[1:]:
            error = found[position][token].logprob - reference.prompt_logprobs[position][token].logprob
            errors["prefill" if position < len(output.prompt_token_ids) else "decode"].append(error)
    return {phase: np.sqrt(np.mean(np.square(each))) for phase, each in errors.items()}


@pytest.mark.gpu
@pytest.mark.parametrize("speculative", [None, MTP], ids=["plain", "mtp"])
def test_the_kernels_logprobs_are_as_close_to_float32_as_xlas(speculative):
    """The two paths sample different answers, so their errors differ by chance too."""
    with load("xla", "float32", None, max_num_seqs=1, max_num_batched_tokens=256) as exact:
        ours, theirs = (logprob_errors(kernels, speculative, exact) for kernels in ("pallas", "xla"))
    for phase, error in ours.items():
        print(f"{phase}: the logprobs of the kernels are off by {error:.4f}, those of bf16 XLA by {theirs[phase]:.4f}")
    assert all(error <= 1.2 * theirs[phase] for phase, error in ours.items())


@pytest.mark.gpu
def test_with_batch_invariant_no_bit_depends_on_batch_depth_chunks_hits_or_preemption():
    shared = np.concatenate(PROMPTS[:6]).tolist()
    prompts = [shared[: 37 * (i % 10)] + PROMPTS[i][: 1 + i] for i in range(40)]
    params = [SamplingParams(max_tokens=90, seed=i, logprobs=5, ignore_eos=True, **SAMPLING[i % 4]) for i in range(40)]
    options = {"batch_invariant": True, "dtype": "bfloat16", "max_model_len": 512}
    with LLM(HYBRID, max_num_seqs=1, max_num_batched_tokens=48, enable_prefix_caching=False, **options) as llm:
        alone = llm.generate(prompts, params)
    with LLM(HYBRID, speculative_config=MTP, max_num_seqs=8, max_num_batched_tokens=256, **options) as llm:
        crowd = script_depths(with_pages(llm, 12), [DEPTH, 0, DEPTH, 1]).generate(prompts, params)
        assert metrics_of(llm)["num_preemptions"] > 0
    assert sum(out.num_cached_tokens for out in crowd) > 1000
    assert sum(out.metrics.speculative_decoding.num_accepted_draft_tokens for out in crowd) > 500
    assert [i for i in range(40) if bits(crowd[i]) != bits(alone[i])] == []
