"""The layout of the cache, and of the tokens that read and write it."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

KVPages = Float[Array, "pages kv_heads 2 page_size dim"]  # keys, then values
Cached = Float[Array, "kv_heads positions dim"]  # the keys or the values of one sequence


class Singles(NamedTuple):
    """Decoding sequences in a prefill. The nth takes the place of the batch's nth token, whose segment is empty."""

    rows: Int[Array, "singles"]
    starts: Int[Array, "singles"]
    is_real: Bool[Array, "singles"]  # if not, that token stays with its segment

    def replace_first(self, per_token: Array, own: Array) -> Array:
        """`per_token` with the entries of `own` in the places of the real singles."""
        is_real = self.is_real.reshape(-1, *[1] * (own.ndim - 1))
        return per_token.at[: len(own)].set(jnp.where(is_real, own, per_token[: len(own)]))


class Segments(NamedTuple):
    """A ragged batch, as equally wide runs of consecutive tokens.

    Decoding has one segment per sequence. Prefill cuts a chunk into as many segments as it needs.
    """

    page_table: Int[Array, "rows max_pages"]
    rows: Int[Array, "segments"]  # the row of the page table that each segment uses
    starts: Int[Array, "segments"]  # the position of its first token
    counts: Int[Array, "segments"]  # how many of its tokens are real; the rest are padding
    singles: Singles | None = None

    def owners(self, width: int) -> Int[Array, "segments width"]:
        """The row of the page table that each token uses."""
        return self._with_singles(jnp.repeat(self.rows[:, None], width, axis=1), lambda singles: singles.rows)

    def positions(self, width: int) -> Int[Array, "segments width"]:
        return self._with_singles(self.starts[:, None] + jnp.arange(width), lambda singles: singles.starts)

    def is_real(self, width: int) -> Bool[Array, "segments width"]:
        return self._with_singles(jnp.arange(width) < self.counts[:, None], lambda singles: singles.is_real)

    def write_indices(self, width: int, pages: KVPages) -> Int[Array, "segments width"]:
        """The row of `pages.reshape(-1, dim)` for each token's key in KV head 0. Out of range for padding."""
        num_pages, kv_heads, _, page_size, _ = pages.shape
        index, offset = jnp.divmod(self.positions(width), page_size)
        page = self.page_table.at[self.owners(width), index].get(mode="clip")
        return jnp.where(self.is_real(width), page, num_pages) * (2 * kv_heads * page_size) + offset

    def _with_singles(self, per_token: Array, own: Callable[[Singles], Array]) -> Array:
        if self.singles is None:
            return per_token
        return self.singles.replace_first(per_token.reshape(-1), own(self.singles)).reshape(per_token.shape)


def saturate(x: Array, dtype: DTypeLike) -> Array:
    """Converts to the type of the pages. FP8 has no scale here, and a number past its range would become NaN."""
    largest = float(jnp.finfo(dtype).max)
    return (jnp.clip(x.astype(jnp.float32), -largest, largest) if jnp.dtype(dtype).itemsize == 1 else x).astype(dtype)


def write_pages(
    pages: KVPages,
    k: Float[Array, "*tokens kv_heads dim"],
    v: Float[Array, "*tokens kv_heads dim"],
    write_indices: Int[Array, "*tokens"],
) -> KVPages:
    """Stores the real tokens' keys and values; in place when `pages` is donated."""
    _, kv_heads, _, page_size, dim = pages.shape
    # Scattering whole rows of a matrix keeps XLA from transposing the pool to suit the scatter.
    rows = write_indices.reshape(-1, 1) + page_size * jnp.arange(2 * kv_heads)
    updates = saturate(jnp.stack([k, v], axis=-2).reshape(-1, dim), pages.dtype)
    return pages.reshape(-1, dim).at[rows.reshape(-1)].set(updates, mode="drop").reshape(pages.shape)


def read_pages(pages: KVPages, ids: Int[Array, "count"], dtype: DTypeLike) -> tuple[Cached, Cached]:
    """The keys and the values in these pages."""
    _, kv_heads, _, _, dim = pages.shape
    gathered = jnp.take(pages, ids, axis=0, mode="clip").astype(dtype)
    k, v = (gathered[:, :, i].swapaxes(0, 1).reshape(kv_heads, -1, dim) for i in range(2))
    return k, v


def oldest_visible(position: Int[Array, "*shape"], window: int) -> Int[Array, "*shape"]:
    return jnp.maximum(position - window + 1, 0)


def without_stray_nans(
    v: Cached, positions: Int[Array, "positions"], start: Int[Array, ""], end: Int[Array, ""], window: int | None = None
) -> Cached:
    """Zeroes the values from `end` on and before the window, and any NaN after the first query, which is at `start`.

    A masked position has a weight of zero, but zero times NaN is NaN. This way a draft token with NaNs cannot affect
    earlier queries. Later ones still get NaN from its key.
    """
    if window is not None:
        v = jnp.where((positions > start - window)[:, None], v, 0)
    return jnp.where((positions < end)[:, None] & ~(jnp.isnan(v) & (positions > start)[:, None]), v, 0)
