"""Searches the vocabulary in two passes: first within each chunk of 128 ids, and then among the chunks.

On a GPU, XLA searches a whole row with a single block of threads, which leaves most of the device idle. Chunks are
searched in parallel.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

CHUNK = 128


def in_chunks(values: Float[Array, "*tokens ids"], at_least: int = 1) -> Float[Array, "*tokens chunks chunk"]:
    """Cuts the last axis into `at_least` or more chunks, padded with -inf."""
    *tokens, ids = values.shape
    padding = max(-ids % CHUNK, at_least * CHUNK - ids)
    padded = jnp.pad(values, [(0, 0)] * len(tokens) + [(0, padding)], constant_values=-jnp.inf)
    return padded.reshape(*tokens, -1, CHUNK)


def argmax(values: Float[Array, "*tokens ids"]) -> Int[Array, "*tokens"]:
    """Equals `values.argmax(axis=-1)`, except that a row with several NaNs may return the index of any of them."""
    chunks = in_chunks(values)
    ids = jnp.arange(chunks.shape[-2] * CHUNK).reshape(-1, CHUNK)
    return _max_with_id(*_max_with_id(chunks, jnp.broadcast_to(ids, chunks.shape)))[1]


def _max_with_id(values: Array, ids: Array) -> tuple[Array, Array]:
    """The maximum along the last axis and its id. NaN counts as the highest value, and ties go to the lowest id."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (x, i), (y, j) = a, b
        wins = (x > y) | jnp.isnan(x) | ((x == y) & (i < j))
        return jnp.where(wins, x, y), jnp.where(wins, i, j)

    identity = jnp.array(-jnp.inf, values.dtype), jnp.array(jnp.iinfo(ids.dtype).max, ids.dtype)
    return lax.reduce((values, ids), identity, better, [values.ndim - 1])
