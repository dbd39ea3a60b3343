"""The gated delta rule in plain XLA, a chunk of tokens at a time.

Each token adds the outer product of a *change* and its key to the matrix, and its change depends on those before it.
Within a chunk that is a triangular system of equations, so matrix products give all the changes at once.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxspec_kernels.attention import Segments
from jaxspec_kernels.delta.reference import Updates, read_slots

_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def by_segment(
    updates: Updates, matrix: Float[Array, "slots heads value key"], segments: Segments
) -> tuple[Float[Array, "segments width heads value"], Float[Array, "slots heads value key"]]:
    """Each segment is one chunk."""

    def add_segment(matrix: Array, segment: tuple[Updates, Array, Array, Array]) -> tuple[Array, Array]:
        chunk, slot, start, count = segment
        new, outputs = jax.vmap(add_chunk, (0, 1), (0, 1))(read_slots(matrix, slot, start), chunk)
        return matrix.at[jnp.where(count > 0, slot, len(matrix))].set(new, mode="drop"), outputs

    matrix, outputs = lax.scan(add_segment, matrix, (updates, segments.rows, segments.starts, segments.counts))
    return outputs, matrix


def add_chunk(matrix: Float[Array, "value key"], chunk: tuple) -> tuple[Array, Float[Array, "tokens value"]]:
    """Takes one head's part of `Updates`, and returns its new matrix and its outputs."""
    q, k, v, log_decay, strength = chunk
    row, column = jnp.indices((len(q), len(q)))
    since_start = jnp.cumsum(log_decay)[:, None]
    # The mask comes before `exp`, which would overflow above the diagonal.
    between = jnp.exp(jnp.where(column <= row, since_start - since_start.T, -jnp.inf))
    overlaps = strength[:, None] * between * _matmul(k, k.T)
    unexplained = strength[:, None] * (v - jnp.exp(since_start) * _matmul(k, matrix.T))
    changes = _matmul(invert_unit_lower(overlaps, row, column, _matmul), unexplained)
    outputs = jnp.exp(since_start) * _matmul(q, matrix.T) + _matmul(between * _matmul(q, k.T), changes)
    return jnp.exp(since_start[-1]) * matrix + _matmul((changes * jnp.exp(since_start[-1] - since_start)).T, k), outputs


def invert_unit_lower(
    lower: Float[Array, "n n"], row: Int[Array, "n n"], column: Int[Array, "n n"], matmul: Callable
) -> Float[Array, "n n"]:
    """The inverse of the matrix that has ones on its diagonal and the values of `lower` below it.

    It inverts diagonal blocks of size 2, then 4, and so on. A power series would need as few products, but its terms
    grow far beyond the result when keys are alike.
    """

    def joining(size: int) -> Array:
        """The values that lie in a diagonal block of twice this size, and in none of this size."""
        distance = row ^ column
        return jnp.where((column < row) & (distance >= size) & (distance < 2 * size), lower, 0.0)

    inverse = jnp.where(row == column, 1.0, -joining(1))
    for level in range(1, (len(lower) - 1).bit_length()):
        inverse -= matmul(matmul(inverse, joining(2**level)), inverse)
    return inverse
