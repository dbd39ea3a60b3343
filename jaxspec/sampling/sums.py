"""Sums over the vocabulary whose results do not depend on the batch.

XLA chooses the order of a reduction from the array's shape, and the rounding of a float sum depends on that order. An
integer sum is exact in any order, so these functions add integers.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

# A large batch first sums each row in up to this many parts. XLA's default parts are half as long, so
# a GPU's threads exchange twice as many partial sums.
PARTS = 256
# Smaller batches are left to XLA. Their parts would be too few to occupy a GPU, and for a single row XLA would write
# the parts to memory.
MIN_ROWS_FOR_PARTS = 32


def fixed_point_sum(
    fractions: Float[Array, "*rows ids"], num_digits: int = 3, vocab: int | None = None
) -> Float[Array, "*rows 1"]:
    """Sums values from 0 to 1 along the last axis. The result is the same as if zeros made it `vocab` long.

    Each value is cut into `num_digits` fixed-point digits, and each digit position is summed as an integer. The base is
    small enough that a whole row of digits cannot overflow an int32.
    """
    base, total, rest = 2.0 ** (31 - (vocab or fractions.shape[-1]).bit_length()), jnp.float32(0), fractions
    for place in range(1, num_digits + 1):
        digits = jnp.floor(rest * base)
        rest = rest * base - digits
        total += digits.astype(jnp.int32).sum(axis=-1, keepdims=True).astype(jnp.float32) / base**place
    return total


def sums_where(masks: Sequence[Array | bool], weights: Array | int) -> list[Int[Array, "*rows 1"]]:
    """For each mask, sums the integer weights where it is true. All of the sums take one pass together."""
    terms = [jnp.where(mask, weights, 0).astype(jnp.int32) for mask in masks]
    *rows, vocab = terms[0].shape
    if math.prod(rows) >= MIN_ROWS_FOR_PARTS:
        terms = _sum_each([term.reshape(*rows, math.gcd(vocab, PARTS), -1) for term in terms])
    return [each[..., None] for each in _sum_each(terms)]


def _sum_each(terms: list[Array]) -> list[Array]:
    """Sums each array along its last axis, in a single reduction."""
    return lax.reduce(terms, [jnp.int32(0)] * len(terms), lambda a, b: list(map(lax.add, a, b)), [terms[0].ndim - 1])
