"""Sums over the vocabulary that do not depend on the batch.

XLA picks a reduction's order by its shape, and floats feel the order. Integers do not.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

PARTS = 256  # of a row. XLA's own are half as long, so a GPU's threads exchange twice as many sums
MANY_ROWS = 32  # a few rows need more blocks than the parts give, and for a lone one XLA would write them to memory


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
    *rows, vocab = terms[0].shape
    if math.prod(rows) >= MANY_ROWS:
        terms = _sum_each([term.reshape(*rows, math.gcd(vocab, PARTS), -1) for term in terms])
    return [each[..., None] for each in _sum_each(terms)]


def _sum_each(terms: list[Array]) -> list[Array]:
    return lax.reduce(terms, [jnp.int32(0)] * len(terms), lambda a, b: list(map(jnp.add, a, b)), [terms[0].ndim - 1])
