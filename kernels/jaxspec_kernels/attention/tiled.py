"""Causal attention of wide segments, such as a prefill's, on a CPU.

A CPU multiplies small matrices slowly, but its loops cost little. So consecutive segments of one sequence are joined
into a tile of queries, which reads its keys a block at a time and stops after its last position.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxspec_kernels.attention.pages import KVPages, Segments, oldest_visible, read_pages, without_stray_nans

TILE_SEGMENTS = 8
BLOCK_KEYS = 128
MASKED = float(jnp.finfo(jnp.float32).min)


def paged_attention(
    q: Float[Array, "segments width heads dim"],
    pages: KVPages,
    segments: Segments,
    window: int | None,
    scale: float,
    sinks: Float[Array, "heads"] | None,
) -> Float[Array, "segments width heads dim"]:
    num_segments, width = q.shape[:2]
    run = jnp.cumsum(segments.rows != jnp.roll(segments.rows, 1))  # equal for consecutive segments of one sequence
    run_ends = (run <= run[:, None]).sum(axis=1, dtype=jnp.int32)  # the index after the last segment of each run

    def attend_tile(size: int, first: Array, out: Array) -> tuple[Array, Array]:
        # The last tile moves back to stay inside the array, so it may begin with segments that are already done.
        offset, after = jnp.minimum(first, num_segments - size), jnp.minimum(run_ends[first], first + size)
        per_segment = q, segments.starts, segments.counts, out
        tile, starts, counts, old = (lax.dynamic_slice_in_dim(x, offset, size) for x in per_segment)
        is_joined = (offset + jnp.arange(size) >= first) & (offset + jnp.arange(size) < after)
        end = jnp.where(is_joined & (counts > 0), starts + counts, 0).max()
        positions = jnp.minimum(starts[:, None] + jnp.arange(width), end - 1)
        page_ids = segments.page_table[segments.rows[first]]
        # An empty segment's start is arbitrary, so it must not decide where a window begins.
        start = segments.starts[first] if window is None else jnp.where(is_joined & (counts > 0), starts, end).min()
        new = _attend(tile, positions, pages, page_ids, start, end, window, scale, sinks)
        return after, lax.dynamic_update_slice_in_dim(
            out, jnp.where(is_joined[:, None, None, None], new, old), offset, 0
        )

    def attend_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        alone, joined = (functools.partial(attend_tile, size) for size in (1, min(TILE_SEGMENTS, num_segments)))
        return lax.cond(run_ends[carry[0]] == carry[0] + 1, alone, joined, *carry)

    return lax.while_loop(lambda carry: carry[0] < num_segments, attend_next, (jnp.int32(0), jnp.zeros_like(q)))[1]


def _attend(
    q: Float[Array, "segments width heads dim"],
    positions: Int[Array, "segments width"],
    pages: KVPages,
    page_ids: Int[Array, "max_pages"],
    start: Int[Array, ""],
    end: Int[Array, ""],
    window: int | None,
    scale: float,
    sinks: Float[Array, "heads"] | None,
) -> Float[Array, "segments width heads dim"]:
    """Attends to the sequence's first `end` positions with an online softmax."""
    (_, kv_heads, _, page_size, dim), tokens = pages.shape, positions.size
    queries = q.reshape(tokens, kv_heads, -1, dim).swapaxes(0, 1).reshape(kv_heads, -1, dim)
    last_visible = jnp.repeat(positions, queries.shape[1] // tokens)[:, None]
    block_pages = -(-BLOCK_KEYS // page_size)
    block_keys = block_pages * page_size

    def add_block(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        highest, total, out = carry
        ids = jnp.take(page_ids, index * block_pages + jnp.arange(block_pages), mode="clip")
        k, v = read_pages(pages, ids, q.dtype)
        key_positions = index * block_keys + jnp.arange(block_keys)
        v = without_stray_nans(v, key_positions, start, end, window)
        scores = jnp.einsum("hqd,hkd->hqk", queries, k, preferred_element_type=jnp.float32)
        visible = key_positions <= last_visible
        if window is not None:
            visible &= key_positions > jnp.maximum(last_visible, start) - window
        scores = jnp.where(visible, scores * scale, MASKED)
        new_highest = jnp.maximum(highest, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_highest), jnp.exp(highest - new_highest)
        added = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return new_highest, total * decay + weights.sum(axis=-1, keepdims=True), out * decay + added

    zeros = jnp.zeros(queries.shape, jnp.float32)
    highest, total = zeros[..., :1] + MASKED, zeros[..., :1]
    if sinks is not None:
        highest, total = jnp.tile(sinks.astype(jnp.float32).reshape(kv_heads, -1, 1), (1, tokens, 1)), total + 1
    first_block = 0 if window is None else oldest_visible(start, window) // block_keys
    _, total, out = lax.fori_loop(first_block, -(-end // block_keys), add_block, (highest, total, zeros))
    out /= jnp.maximum(total, 1)  # The total is at least 1, except for an empty segment.
    return out.astype(q.dtype).reshape(kv_heads, tokens, -1).swapaxes(0, 1).reshape(q.shape)
