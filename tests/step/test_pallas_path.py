"""The whole model on the Pallas path, against XLA in float32."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import loop_of
from jaxspec.loading.random import random_weights
from jaxspec.models.llama import Llama
from jaxspec.specs.caches import CacheSizes, arrays_of
from jaxspec.specs.token_batch import TokenBatch
from jaxspec_kernels.attention import Segments

TINY = Llama(200, 64, 64, num_layers=1, num_heads=2, num_kv_heads=1, head_dim=64, max_positions=256)
LLAMA_8B_LAYERS = Llama(32000, 4096, 14336, 4, num_heads=32, num_kv_heads=8, head_dim=128, max_positions=2048)
LLAMA_1B_LAYERS = Llama(32000, 2048, 8192, 4, num_heads=32, num_kv_heads=8, head_dim=64, max_positions=2048)


@functools.partial(jax.jit, static_argnums=(0, 1, 6), compiler_options={"xla_gpu_autotune_level": 0})
def forward(config, kernels, weights, cache, tokens, segments, budget=None):
    result = config.forward(weights, cache, TokenBatch(tokens, segments, budget=budget), kernels)
    return config.logits(weights, result.hidden, kernels), result.caches


def forced_logits(config, kernels, weights, lengths, rounds):
    """Prefills each row, then verifies four tokens at a time, of which a varying number are wrong and rolled back."""
    rng, rows = np.random.default_rng(0), len(lengths)
    text = rng.integers(config.vocab_size, size=(rows, config.max_positions))
    table = jnp.asarray(rng.permutation(rows * config.max_positions // 64).reshape(rows, -1))
    cache, kept = (
        CacheSizes(rows, table.size, 64, weights["norm.weight"].dtype).zeros(arrays_of(config.caches(), 64)),
        [],
    )

    def run(cache, spans, width, right):
        row, start, count = np.array(spans).T
        is_right = np.arange(width) < right[:, None]
        tokens = np.where(is_right, text[row[:, None], start[:, None] + np.arange(width)], 0)
        logits, cache = forward(config, kernels, weights, cache, tokens, Segments(table, row, start, count))
        kept.append(np.asarray(logits)[is_right])
        return cache

    spans = [(row, at, min(16, length - at)) for row, length in enumerate(lengths) for at in range(0, length, 16)]
    cache = run(cache, spans, 16, np.array(spans)[:, 2])
    for _ in range(rounds):
        right = rng.integers(1, 5, rows)
        cache = run(cache, [(row, length, 4) for row, length in enumerate(lengths)], 4, right)
        lengths = lengths + right
    return kept[0], np.concatenate(kept[1:])


def check_against_float32(config, kernels, lengths, rounds):
    weights = random_weights(config, jnp.bfloat16, seed=0)
    exact = forced_logits(config, "xla", jax.tree.map(lambda x: x.astype(jnp.float32), weights), lengths, rounds)
    ours, theirs = (forced_logits(config, name, weights, lengths, rounds) for name in (kernels, "xla"))
    for phase, want, *got in zip(("prefill", "verify"), exact, ours, theirs, strict=True):
        error, xla_error = (np.linalg.norm(logits - want) / np.linalg.norm(want) for logits in got)
        print(f"head size {config.head_dim}, {phase}: {kernels} is off by {error:.2%}, bf16 XLA by {xla_error:.2%}")
        assert error <= max(0.02, xla_error)


def test_interpreted_logits_match_float32():
    check_against_float32(TINY, "interpret", np.array([19]), rounds=2)


@pytest.mark.parametrize("kernels", ["interpret", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_packing_the_real_tokens_changes_none_of_their_logits(kernels):
    weights, counts = random_weights(TINY, jnp.bfloat16, seed=0), jnp.array([5, 0, 2])
    cache = CacheSizes(3, 3, 64, jnp.bfloat16).zeros(arrays_of(TINY.caches(), 64))
    segments = Segments(jnp.arange(3)[:, None], jnp.arange(3), jnp.zeros(3, int), counts)
    tokens, is_real = jnp.arange(15).reshape(3, 5), segments.is_real(5)
    (padded, pages), (packed, packed_pages) = (
        forward(TINY, kernels, weights, cache, tokens, segments, budget) for budget in (None, 8)
    )
    np.testing.assert_array_equal(packed[is_real], padded[is_real])
    np.testing.assert_array_equal(packed_pages[0], pages[0])


def test_projection_kernels_work_beside_xla_attention():
    check_against_float32(replace(TINY, head_dim=32, num_heads=2, num_kv_heads=2), "interpret", np.array([5]), rounds=1)


@pytest.mark.gpu
def test_logits_match_float32_at_a_head_size_without_an_attention_kernel():
    config = replace(LLAMA_1B_LAYERS, num_layers=2, num_heads=8, num_kv_heads=2, head_dim=96)
    check_against_float32(config, "pallas", np.array([1, 60, 127]), rounds=4)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [LLAMA_8B_LAYERS, LLAMA_1B_LAYERS], ids=["8b", "1b"])
def test_logits_match_float32(config):
    check_against_float32(config, "pallas", np.array([1, 60, 127, 1100]), rounds=12)


@pytest.mark.gpu
@pytest.mark.parametrize("drafter", ["none", "ngram", "twin"])
def test_generate_follows_the_float32_model(tiny_model, drafter):
    """bf16 may flip a near tie, so each token is scored by the float32 model rather than compared with its choice."""
    model = {"none": None, "ngram": "ngram", "twin": tiny_model}[drafter]
    prompts = ["a", "abc " * 15, "The quick brown fox. " * 7]
    speculative = model and {"model": model, "num_speculative_tokens": 3}
    with LLM(tiny_model, speculative_config=speculative, max_num_seqs=3) as llm:
        assert loop_of(llm).runner.config.kernels == "pallas"
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=80, ignore_eos=True))
    with LLM(tiny_model, dtype="float32", kernels="xla", max_num_seqs=3) as exact:
        whole = [{"prompt_token_ids": out.prompt_token_ids + out.outputs[0].token_ids} for out in outputs]
        scored = exact.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=1))
    for out, reference in zip(outputs, scored, strict=True):
        for token, scores in zip(out.outputs[0].token_ids, reference.prompt_logprobs[-80:], strict=True):
            assert scores[token].logprob > max(score.logprob for score in scores.values()) - 0.25
        assert drafter != "twin" or out.metrics.speculative_decoding.draft_acceptance_rate > 0.9
