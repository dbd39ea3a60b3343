"""The layout of the cache, and of the tokens that read and write it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

KVPages = Float[Array, "pages kv_heads 2 page_size dim"]  # keys, then values


class Segments(NamedTuple):
    """A ragged batch, as equally wide runs of consecutive tokens.

    Decoding has one segment per sequence. Prefill cuts a chunk into as many segments as it needs.
    """

    page_table: Int[Array, "rows max_pages"]
    rows: Int[Array, "segments"]  # the row of the page table that each segment uses
    starts: Int[Array, "segments"]  # the position of its first token
    counts: Int[Array, "segments"]  # how many of its tokens are real; the rest are padding

    def positions(self, width: int) -> Int[Array, "segments width"]:
        return self.starts[:, None] + jnp.arange(width)

    def is_real(self, width: int) -> Bool[Array, "segments width"]:
        return jnp.arange(width) < self.counts[:, None]


def empty_pages(num_pages: int, kv_heads: int, page_size: int, dim: int, dtype: DTypeLike) -> KVPages:
    return jnp.zeros((num_pages, kv_heads, 2, page_size, dim), dtype)


def write_pages(
    pages: KVPages,
    k: Float[Array, "segments width kv_heads dim"],
    v: Float[Array, "segments width kv_heads dim"],
    segments: Segments,
) -> KVPages:
    """Stores the real tokens' keys and values; in place when `pages` is donated."""
    num_pages, kv_heads, _, page_size, dim = pages.shape
    width = k.shape[1]
    positions = segments.positions(width)
    page = segments.page_table.at[segments.rows[:, None], positions // page_size].get(mode="clip")
    page = jnp.where(segments.is_real(width), page, num_pages)
    # Scattering whole rows of a matrix keeps XLA from transposing the pool to suit the scatter.
    plane = page[..., None] * (2 * kv_heads) + jnp.arange(2 * kv_heads)
    row = plane * page_size + (positions % page_size)[..., None]
    updates = jnp.stack([k, v], axis=3).reshape(-1, dim)
    return pages.reshape(-1, dim).at[row.reshape(-1)].set(updates, mode="drop").reshape(pages.shape)
