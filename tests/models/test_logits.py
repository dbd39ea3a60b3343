"""Every architecture against transformers, on the checkpoints that tests/models/record_logits.py makes."""

import dataclasses
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.loading.random import random_weights
from jaxspec.specs.caches import CacheSizes, arrays_of
from jaxspec.specs.token_batch import TokenBatch
from jaxspec_kernels.attention import Segments

pytestmark = pytest.mark.installed

FIXTURES = Path(__file__).parent / "fixtures"
SCALED = ["llama2-linear", "llama3-old-keys", "llama3-sharded", "llama-yarn-options", "qwen2-yarn", "qwen3-yarn"]
UNSCALED = ["llama2", "llama-biases", "smollm2", "mistral", "qwen2", "qwen3"]
PAGE_SIZE = 16


@partial(jax.jit, static_argnames="config")
def logits_of(config, weights, tokens):
    num_pages = len(tokens) // PAGE_SIZE
    caches = CacheSizes(1, num_pages, PAGE_SIZE, weights["embed.weight"].dtype).zeros(
        arrays_of(config.caches(), PAGE_SIZE)
    )
    segments = Segments(jnp.arange(num_pages)[None], jnp.array([0]), jnp.array([0]), jnp.array([len(tokens)]))
    with jax.default_matmul_precision("highest"):
        hidden = config.forward(weights, caches, TokenBatch(tokens[None], segments), "xla").hidden
        return config.logits(weights, hidden, "xla")[0]


def relative_error(name, dtype=jnp.float32, **changes):
    checkpoint = open_checkpoint(FIXTURES / name)
    with np.load(FIXTURES / name / "expected.npz") as recorded:
        tokens, expected = recorded["tokens"], recorded["logits"]
    logits = logits_of(dataclasses.replace(checkpoint.config, **changes), load_weights(checkpoint, dtype), tokens)
    return np.linalg.norm(np.asarray(logits) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", UNSCALED + SCALED)
def test_logits_match_transformers(name):
    assert relative_error(name) < 1e-5


def test_bfloat16_logits_are_close():
    assert relative_error("qwen3", jnp.bfloat16) < 0.05


@pytest.mark.parametrize("name", ["llama2-linear", "llama3-sharded", "qwen2-yarn"])
def test_ignoring_the_rope_scaling_would_fail(name):
    assert relative_error(name, rope_scaling=None) > 0.05


@pytest.mark.parametrize("name", SCALED)
def test_the_recorded_positions_feel_the_scaling(name):
    config = open_checkpoint(FIXTURES / name).config
    positions = jnp.arange(48)[None]
    scaled, plain = config.rotation(positions), dataclasses.replace(config, rope_scaling=None).rotation(positions)
    assert np.abs(np.asarray(scaled.sin) - np.asarray(plain.sin)).max() > 0.5


def test_random_weights_give_logits_of_order_one():
    config = open_checkpoint(FIXTURES / "qwen3").config
    logits = logits_of(config, random_weights(config, jnp.float32, seed=0), np.arange(48) % config.vocab_size)
    assert 0.5 < np.std(logits) < 2
