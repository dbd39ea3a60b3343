"""Random weights, for benchmarks and tests."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxspec.loading.placement import AS_STORED, Placement
from jaxspec.models.config import ModelConfig
from jaxspec.models.layers import Weights


def random_weights(config: ModelConfig, dtype: DTypeLike, seed: int, placement: Placement = AS_STORED) -> Weights:
    """Matrices keep the variance of their input, so activations and logits stay near 1. Norms are 1, biases 0."""
    shapes = config.weight_shapes()
    keys = np.random.default_rng(seed % 2**64).integers(2**32, size=(len(shapes), 2), dtype=np.uint32)
    weights: Weights = {}
    for key, (name, shape) in zip(keys, shapes.items(), strict=True):
        if len(shape) == 2:
            weight = _random_matrix(key, shape, jnp.dtype(dtype))
        else:
            weight = np.arange(*shape, dtype=np.int32) if name == "token_ids" else np.full(shape, "norm" in name, dtype)
        weights |= placement.place(config, name, weight)
    return weights


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _random_matrix(key_data: jax.Array, shape: tuple[int, int], dtype: np.dtype) -> jax.Array:
    rows, fan_in = shape

    def random_row(key: jax.Array) -> jax.Array:
        # Normals drawn in bfloat16 are coarse and off centre.
        return (jax.random.normal(key, (fan_in,), jnp.float32) * fan_in**-0.5).astype(dtype)

    # In blocks of rows: on a CPU the generator's temporaries are four times as large as its float32 result.
    keys = jax.random.split(jax.random.wrap_key_data(key_data, impl="threefry2x32"), rows)
    return jax.lax.map(random_row, keys, batch_size=math.gcd(rows, 1024))
