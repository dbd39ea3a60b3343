"""Sums over the vocabulary that do not depend on the batch.

XLA picks a reduction's order by its shape, and floats feel the order. Integers do not.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int


def fixed_point_sum(fractions: Float[Array, "*rows vocab"], places: int = 3) -> Float[Array, "*rows 1"]:
    """Of values from 0 to 1. Each is cut into digits so small that a whole row of them cannot overflow."""
    base, total, rest = 2.0 ** (31 - fractions.shape[-1].bit_length()), jnp.float32(0), fractions
    for place in range(1, places + 1):
        digits = jnp.floor(rest * base)
        rest = rest * base - digits
        total += digits.astype(jnp.int32).sum(axis=-1, keepdims=True).astype(jnp.float32) / base**place
    return total


def sums_where(masks: Sequence[Array | bool], weights: Array | int) -> list[Int[Array, "*rows 1"]]:
    """The total weight under each mask, all in one pass."""
    terms = [jnp.where(mask, weights, 0).astype(jnp.int32) for mask in masks]
    sums = lax.reduce(terms, [jnp.int32(0)] * len(terms), lambda a, b: list(map(jnp.add, a, b)), [terms[0].ndim - 1])
    return [each[..., None] for each in sums]
