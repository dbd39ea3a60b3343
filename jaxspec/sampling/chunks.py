"""Searches the vocabulary in two passes: first within each chunk of 128 ids, and then among the chunks.

On a GPU, XLA searches a whole row with a single block of threads, which leaves most of the device idle. Chunks are
searched in parallel.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

CHUNK = 128


def in_chunks(
    values: Float[Array, "*tokens ids"], at_least: int = 1, size: int = CHUNK
) -> Float[Array, "*tokens chunks chunk"]:
    """Cuts the last axis into `at_least` or more chunks, padded with -inf."""
    *tokens, ids = values.shape
    padding = max(-ids % size, at_least * size - ids)
    padded = jnp.pad(values, [(0, 0)] * len(tokens) + [(0, padding)], constant_values=-jnp.inf)
    return padded.reshape(*tokens, -1, size)


def top_k(
    values: Float[Array, "*tokens ids"], k: int, sizes: tuple[int, ...] = (CHUNK,)
) -> tuple[Float[Array, "*tokens k"], Int[Array, "*tokens k"]]:
    """The k highest values in descending order, and their ids. Only the k chunks with the highest maxima can hold them.

    Those chunks are cut and searched again for each further entry of `sizes`, so that little is left to sort.
    """
    if not sizes:
        top, index = lax.top_k(values, k)
        return top, index
    chunks = in_chunks(values, size=sizes[0])
    _, best = lax.top_k(chunks.max(axis=-1), min(k, chunks.shape[-2]))
    kept = jnp.take_along_axis(chunks, best[..., None], axis=-2, mode="clip")
    top, index = top_k(kept.reshape(*values.shape[:-1], -1), k, sizes[1:])
    which, offset = lax.div(index, jnp.int32(sizes[0])), lax.rem(index, jnp.int32(sizes[0]))
    return top, jnp.take_along_axis(best, which, axis=-1, mode="clip") * sizes[0] + offset


@jax.jit  # Several branches call this, and jit lets them share one trace.
def argmax(values: Float[Array, "*tokens ids"]) -> Int[Array, "*tokens"]:
    """Equals `values.argmax(axis=-1)`, except that a row with several NaNs may return the index of any of them."""
    chunks = in_chunks(values)
    ids = jnp.arange(chunks.shape[-2] * CHUNK).reshape(-1, CHUNK)
    return max_with_id(*max_with_id(chunks, jnp.broadcast_to(ids, chunks.shape)))[1]


def max_with_id(values: Array, ids: Array) -> tuple[Array, Array]:
    """The maximum along the last axis and its id. NaN counts as the highest value, and ties go to the lowest id."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (x, i), (y, j) = a, b
        wins = (x > y) | jnp.isnan(x) | ((x == y) & (i < j))
        return jnp.where(wins, x, y), jnp.where(wins, i, j)

    identity = jnp.array(-jnp.inf, values.dtype), jnp.array(jnp.iinfo(ids.dtype).max, ids.dtype)
    return lax.reduce((values, ids), identity, better, [values.ndim - 1])
