import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.loading.random import random_weights
from jaxspec.models.llama import Llama
from jaxspec.specs.weights import shapes_of

CONFIG = Llama(
    vocab_size=64,
    hidden_size=64,
    intermediate_size=128,
    num_layers=2,
    num_heads=2,
    num_kv_heads=1,
    head_dim=32,
    max_positions=64,
    qkv_bias=True,
)


def test_matrices_keep_variance_norms_are_one_and_biases_zero():
    weights = random_weights(CONFIG, jnp.bfloat16, seed=0)
    assert {name: weight.shape for name, weight in weights.items()} == shapes_of(CONFIG.weights())
    for name, weight in weights.items():
        assert weight.dtype == jnp.bfloat16
        values = np.asarray(weight).astype(np.float32)
        if values.ndim == 2:
            assert np.mean(values**2) * values.shape[1] == pytest.approx(1, abs=0.1)
        else:
            assert set(values) == {0 if name.endswith("bias") else 1}


def test_the_seed_decides_and_no_two_matrices_are_alike():
    first, again, other = (random_weights(CONFIG, jnp.bfloat16, seed) for seed in (1, 1, 1 + 2**32))
    assert np.array_equal(first["embed.weight"], again["embed.weight"])
    assert not np.array_equal(first["embed.weight"], other["embed.weight"])
    assert not np.array_equal(first["embed.weight"], first["head.weight"])
