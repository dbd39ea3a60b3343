"""A projection serves any grid of scales that divides its FP8 weight evenly."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec_kernels.linear import Projection, linear


@pytest.mark.parametrize("block", [(128, 128), (64, 32), (1, 128), (256, 384), (1, 1)])
def test_each_block_is_multiplied_by_its_own_scale(block):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((256, 384)).astype(jnp.float8_e4m3fn)
    scale = rng.uniform(0.1, 2, np.array(weight.shape) // block).astype(np.float32)
    x, bias = rng.standard_normal((3, 384), np.float32), rng.standard_normal(256, np.float32)
    expected = x @ (weight.astype(np.float64) * np.kron(scale, np.ones(block))).T + bias
    projection = Projection(jnp.asarray(weight), jnp.asarray(scale), jnp.asarray(bias))
    np.testing.assert_allclose(linear(jnp.asarray(x), projection, kernels="xla"), expected, atol=1e-4)
