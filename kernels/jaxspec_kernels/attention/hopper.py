"""Paged attention for Hopper, in Mosaic GPU.

A *query row* is one query head of one token. A block takes up to 64 query rows that belong to one segment and share one
KV head. It reads their context in *tiles* of 64 keys and values, and keeps a running softmax as FlashAttention does:
the highest score so far, the total of the weights, and the weighted sum of the values.

A small batch would leave most multiprocessors idle, so the context can be divided into *splits* with a block for each.
Split s takes the tiles whose index is s modulo the number of splits. The grid therefore does not depend on the length
of any context, and a key's split depends only on its position. `join.py` combines the results of the splits.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.attention.join import LANES, join_splits
from jaxspec_kernels.attention.pages import KVPages, Segments
from jaxspec_kernels.mosaic import MIN_COLUMNS, ROWS, Ref, broadcast_columns
from jaxspec_kernels.mosaic.copies import copy_evict_first
from jaxspec_kernels.mosaic.fp8 import widen
from jaxspec_kernels.mosaic.rows import load_rows, store_rows

TILE = 64  # The number of keys in a tile.
STAGES = 2  # With two stages, two blocks fit in one multiprocessor's shared memory, unless heads are large.
BLOCKS_TO_FILL_THE_GPU = 256  # This is about two for each multiprocessor.
# A larger head's outputs take half of a block's registers. Its queries then stay in shared memory, and anything else
# of its size is handled in slices of this many columns.
MAX_SMALL_HEAD = 128
MAX_SPLITS = 16
INITIAL_MAX_SCORE = -1e30  # It is finite so that a row which has seen no key does not compute inf - inf.


@mosaic.lowered_once
def paged_attention(
    q: Float[Array, "tokens heads dim"],
    pages: KVPages,
    segments: Segments,
    gate: Float[Array, "tokens heads dim"] | None = None,
    *,
    width: int,
    causal: bool,
    splits: int | None,
    interpret: bool,
) -> Float[Array, "tokens heads dim"]:
    """See `jaxspec_kernels.attention.paged_attention`. If `splits` is None, enough are used to fill the GPU."""
    (_, heads, dim), (_, kv_heads, _, page_size, _) = q.shape, pages.shape
    group = heads // kv_heads  # This many query heads share a KV head.
    grid = {"segment": len(segments.rows), "head": kv_heads, "rows": pl.cdiv(width * group, ROWS)}
    is_large = dim > MAX_SMALL_HEAD
    splits = splits or max(1, min(MAX_SPLITS, BLOCKS_TO_FILL_THE_GPU // (1 + is_large) // math.prod(grid.values())))

    def attend_block(q_ref: Ref, pages_ref: Ref, segments: Segments, gate_ref: Ref, *out_refs: Ref) -> None:
        segment, head, split = map(lax.axis_index, ("segment", "head", "split"))
        row = lax.axis_index("rows") * ROWS + mosaic.iota(MIN_COLUMNS, 0)
        token = lax.div(row, group)
        # This is each row's index in `q_ref`, whose shape is [tokens * heads, dim].
        query = (segment * width + token) * heads + head * group + row - token * group
        mosaic.start_next_kernel(interpret)
        mosaic.await_inputs(interpret)
        q = load_rows(q_ref, query, 0, dim, interpret)
        out, log_total = pl.run_scoped(
            functools.partial(
                _attend_split, q, pages_ref, segments, group=group, splits=splits, causal=causal, interpret=interpret
            ),
            kv_smems=[mosaic.swizzled((STAGES, TILE, dim), pages.dtype)] * 2,
            widened_smems=[mosaic.swizzled((TILE, dim), q.dtype)] * 2 if pages.dtype != q.dtype else [],
            kv_ready=plgpu.Barrier(num_arrivals=2 * pl.cdiv(TILE, page_size), num_barriers=STAGES),
            q_smem=mosaic.swizzled((ROWS, dim), q.dtype) if is_large else None,
        )
        if gate_ref is not None:  # The join is linear in the outputs, so each split can apply the gate.
            out /= 1 + jnp.exp(-load_rows(gate_ref, query, 0, dim, interpret).astype(out.dtype))
        # With a single split there is no output for the second result. Rows past the segment's width are not stored.
        for out_ref, result in zip(out_refs, (out, log_total), strict=False):
            rows = jnp.where(token < width, query + split * (out_ref.shape[0] // splits), out_ref.shape[0])
            store_rows(out_ref, rows, 0, result, interpret)

    def launch(*outputs: tuple[int, Any], tokens: int) -> list[Array]:
        """Runs the kernel. Each output is described by its number of columns and its dtype."""
        out_type = [jax.ShapeDtypeStruct((splits * tokens * heads, columns), dtype) for columns, dtype in outputs]
        run = mosaic.kernel(attend_block, "attention", grid | {"split": splits}, interpret, out_type=out_type)
        results = run(q.reshape(-1, dim), pages, segments, None if gate is None else gate.reshape(-1, dim))
        return [out.reshape(splits, tokens * heads, -1) for out in results]

    if splits == 1:
        return launch((dim, q.dtype), tokens=len(q))[0].reshape(q.shape)
    # The join takes `LANES` values at a time. A head has at least 64, so one more token completes its last block.
    padded_tokens = len(q) + (q.size % LANES > 0)
    outputs, log_totals = launch((dim, jnp.float32), (MIN_COLUMNS, jnp.float32), tokens=padded_tokens)
    return join_splits(outputs, log_totals, q.dtype, interpret).reshape(-1, heads, dim)[: len(q)]


def _attend_split(
    q: Array,
    pages_ref: Ref,
    segments: Segments,
    *,
    kv_smems: list[Ref],
    widened_smems: list[Ref],
    kv_ready: Ref,
    q_smem: Ref,
    group: int,
    splits: int,
    causal: bool,
    interpret: bool,
) -> tuple[Array, Array]:
    """Returns each query row's attention over this block's split, and the log2 of its softmax denominator."""
    segment, head, split = map(lax.axis_index, ("segment", "head", "split"))
    dim, page_size = q.shape[1], pages_ref.shape[3]
    slices = [pl.ds(first, min(dim, MAX_SMALL_HEAD)) for first in range(0, dim, MAX_SMALL_HEAD)]
    table_row, start, count = segments.rows[segment], segments.starts[segment], segments.counts[segment]
    end = jnp.where(count > 0, start + count, 0)
    num_steps = lax.div(lax.div(end + TILE - 1, TILE) - split + splits - 1, splits)

    def first_key(step: Any) -> Array:
        return (step * splits + split) * TILE

    def fetch(step: Any, stage: Any) -> None:
        @pl.when(step < num_steps)
        def _() -> None:
            # A tile can span several small pages. Positions past the end read the last page, and are masked later.
            piece = min(TILE, page_size)
            for offset in range(0, TILE, piece):
                position = first_key(step) + offset
                page = segments.page_table[table_row, lax.div(jnp.minimum(position, end - 1), page_size)]
                in_page = pl.ds(lax.rem(position, page_size), piece)
                for key_or_value, smem in enumerate(kv_smems):
                    destination = smem.at[stage, pl.ds(offset, piece)]
                    source = pages_ref.at[page, head, key_or_value, in_page]
                    copy_evict_first(source, destination, kv_ready.at[stage], interpret)

    def attend_tile(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, max_score, total = carry
        stage = lax.rem(step, STAGES)
        k_smem, v_smem = (smem.at[stage] for smem in kv_smems)
        plgpu.barrier_wait(kv_ready.at[stage])
        if widened_smems:  # FP8 tiles are converted to bfloat16 first, so their stage can be refilled at once.
            for source, destination in zip((k_smem, v_smem), widened_smems, strict=True):
                for columns in slices:
                    destination[:, columns] = widen(source.at[:, columns], None, interpret)
            plgpu.commit_smem()
            fetch(step + STAGES, stage)
            k_smem, v_smem = widened_smems

        @pl.when(first_key(step) + TILE > start + 1)
        def zero_unsafe_values() -> None:
            """A masked position has a weight of zero, but zero times NaN is NaN.

            So this zeroes the values past the segment's end, and any NaN in the values of its tokens after the first.
            A draft token with NaNs then cannot affect earlier queries. Later ones still get NaN from its key.
            """
            position = mosaic.iota(min(dim, MAX_SMALL_HEAD), 0) + first_key(step)
            for piece in (v_smem.at[:, columns] for columns in slices):
                v = piece[...]
                piece[...] = jnp.where((position <= start) | ((position < end) & (v == v)), v, jnp.zeros_like(v))
            plgpu.commit_smem()

        scores = mosaic.add_products(
            mosaic.zeros(TILE), [(q if q_smem is None else q_smem, k_smem.transpose((1, 0)))], interpret
        )
        scores *= math.log2(math.e) / math.sqrt(dim)  # Scores are in base 2, because the GPU computes exp2 directly.
        key_offset = mosaic.iota(TILE, 1) + first_key(step) - start
        scores = jnp.where(key_offset * group <= row_limit, scores, -jnp.inf)

        new_max = jnp.maximum(max_score, scores.max(axis=1))
        rescale = jnp.exp2(max_score - new_max)
        weights = jnp.exp2(scores - broadcast_columns(new_max, TILE))
        out *= broadcast_columns(rescale, dim)
        out = mosaic.add_products(out, [(weights.astype(q.dtype), v_smem)], interpret)
        if not widened_smems:
            fetch(step + STAGES, stage)
        return out, new_max, total * rescale + weights.sum(axis=1)

    # Row r belongs to the segment's token r // group, so it sees the key at offset k if k * group <= r. The limit is
    # capped at the last real row, which makes padding see what the last real token sees. Without `causal`, every row
    # is given that cap.
    row_limit = jnp.minimum(
        mosaic.iota(TILE, 0) + (lax.axis_index("rows") * ROWS if causal else count * group), count * group - 1
    )
    for stage in range(STAGES):
        fetch(stage, stage)
    if q_smem is not None:
        q_smem[...] = q
        plgpu.commit_smem()
    initial = mosaic.zeros(dim), _constant_per_row(INITIAL_MAX_SCORE), _constant_per_row(0.0)
    out, max_score, total = lax.fori_loop(0, num_steps, attend_tile, initial)

    # Avoid dividing by zero in rows that saw no key. In all other rows, the highest score alone contributes 1.
    total = jnp.maximum(total, 1.0)
    out /= broadcast_columns(total, dim)
    return out, broadcast_columns(max_score + jnp.log(total) * math.log2(math.e), MIN_COLUMNS)


def _constant_per_row(value: float) -> Array:
    return plgpu.layout_cast(jnp.full((ROWS,), value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
