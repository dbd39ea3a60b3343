"""Paged attention for Hopper, in Mosaic GPU.

A block takes up to 64 query rows of one segment and one KV head, and streams the context past them in tiles of 64 keys.
The rows are the segment's tokens times the query heads that share the KV head.

When that leaves multiprocessors idle, several blocks share the context: split s takes the tiles whose index is s
modulo the number of splits. So the grid does not depend on any length, and a key's split depends only on its position.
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
from jaxspec_kernels.mosaic import NARROWEST, ROWS, Ref, across
from jaxspec_kernels.mosaic.copies import copy_evict_first
from jaxspec_kernels.mosaic.rows import load_rows, store_rows

TILE = 64  # keys
STAGES = 2  # two blocks then fit in a multiprocessor's shared memory
BLOCKS_TO_FILL_THE_GPU = 256
MAX_SPLITS = 16
NO_SCORE = -1e30  # finite, so that a row that has seen no key yet does not compute inf - inf


@mosaic.lowered_once
def paged_attention(
    q: Float[Array, "tokens heads dim"],
    pages: KVPages,
    segments: Segments,
    *,
    width: int,
    causal: bool,
    splits: int | None,
    interpret: bool,
) -> Float[Array, "tokens heads dim"]:
    (_, heads, dim), (_, kv_heads, _, page_size, _) = q.shape, pages.shape
    group = heads // kv_heads
    grid = {"segment": len(segments.rows), "head": kv_heads, "rows": pl.cdiv(width * group, ROWS)}
    splits = splits or max(1, min(MAX_SPLITS, BLOCKS_TO_FILL_THE_GPU // math.prod(grid.values())))

    def attend_block(q_ref: Ref, pages_ref: Ref, segments: Segments, *out_refs: Ref) -> None:
        segment, head, split = map(lax.axis_index, ("segment", "head", "split"))
        row = lax.axis_index("rows") * ROWS + mosaic.index(NARROWEST, 0)
        token = lax.div(row, group)
        query = (segment * width + token) * heads + head * group + row - token * group
        mosaic.start_next_kernel(interpret)
        mosaic.await_inputs(interpret)
        q = load_rows(q_ref, query, 0, dim, interpret)
        results = pl.run_scoped(
            functools.partial(
                _attend, q, pages_ref, segments, group=group, splits=splits, causal=causal, interpret=interpret
            ),
            kv_smems=[mosaic.swizzled((STAGES, TILE, dim), q.dtype)] * 2,
            kv_ready=plgpu.Barrier(num_arrivals=2 * pl.cdiv(TILE, page_size), num_barriers=STAGES),
        )
        for out_ref, result in zip(out_refs, results, strict=False):
            rows = jnp.where(token < width, query + split * (out_ref.shape[0] // splits), out_ref.shape[0])
            store_rows(out_ref, rows, 0, result, interpret)

    def attend(*outputs: tuple[int, Any], tokens: int) -> list[Array]:
        out_type = [jax.ShapeDtypeStruct((splits * tokens * heads, columns), dtype) for columns, dtype in outputs]
        run = mosaic.kernel(attend_block, "attention", grid | {"split": splits}, interpret, out_type=out_type)
        return [out.reshape(splits, tokens * heads, -1) for out in run(q.reshape(-1, dim), pages, segments)]

    if splits == 1:
        return attend((dim, q.dtype), tokens=len(q))[0].reshape(q.shape)
    in_whole_blocks = len(q) + (q.size % LANES > 0)
    parts, log_totals = attend((dim, jnp.float32), (NARROWEST, jnp.float32), tokens=in_whole_blocks)
    return join_splits(parts, log_totals, q.dtype, interpret).reshape(-1, heads, dim)[: len(q)]


def _attend(
    q: Array,
    pages_ref: Ref,
    segments: Segments,
    *,
    kv_smems: list[Ref],
    kv_ready: Ref,
    group: int,
    splits: int,
    causal: bool,
    interpret: bool,
) -> tuple[Array, Array]:
    """The rows' attention over one split, and the logarithm of its total weight."""
    segment, head, split = map(lax.axis_index, ("segment", "head", "split"))
    dim, page_size = q.shape[1], pages_ref.shape[3]
    table_row, start, count = segments.rows[segment], segments.starts[segment], segments.counts[segment]
    end = jnp.where(count > 0, start + count, 0)
    num_steps = lax.div(lax.div(end + TILE - 1, TILE) - split + splits - 1, splits)

    def first_key(step: Any) -> Array:
        return (step * splits + split) * TILE

    def fetch(step: Any, stage: Any) -> None:
        @pl.when(step < num_steps)
        def _() -> None:
            piece = min(TILE, page_size)
            for offset in range(0, TILE, piece):
                position = first_key(step) + offset
                page = segments.page_table[table_row, lax.div(jnp.minimum(position, end - 1), page_size)]
                source = pl.ds(lax.rem(position, page_size), piece)
                for half, smem in enumerate(kv_smems):
                    destination = smem.at[stage, pl.ds(offset, piece)]
                    copy_evict_first(pages_ref.at[page, head, half, source], destination, kv_ready.at[stage], interpret)

    def attend_tile(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, top, total = carry
        stage = lax.rem(step, STAGES)
        k_smem, v_smem = (smem.at[stage] for smem in kv_smems)
        plgpu.barrier_wait(kv_ready.at[stage])

        @pl.when(first_key(step) + TILE > start + 1)
        def _silence_hidden_values() -> None:
            """A weight of zero would not silence a NaN. One in a draft still reaches later queries through its key."""
            v, position = v_smem[...], mosaic.index(dim, 0) + first_key(step)
            v_smem[...] = jnp.where((position <= start) | ((position < end) & (v == v)), v, jnp.zeros_like(v))
            plgpu.commit_smem()

        scores = mosaic.add_products(mosaic.zeros(TILE), [(q, k_smem.transpose((1, 0)))], interpret)
        scores *= math.log2(math.e) / math.sqrt(dim)
        scores = jnp.where((mosaic.index(TILE, 1) + first_key(step) - start) * group <= reach, scores, -jnp.inf)

        new_top = jnp.maximum(top, scores.max(axis=1))
        decay = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores - across(new_top, TILE))
        out = mosaic.add_products(out * across(decay, dim), [(weights.astype(q.dtype), v_smem)], interpret)
        fetch(step + STAGES, stage)
        return out, new_top, total * decay + weights.sum(axis=1)

    # Row r belongs to the token r // group. Padding tokens see what the last real one sees.
    reach = jnp.minimum(
        mosaic.index(TILE, 0) + (lax.axis_index("rows") * ROWS if causal else count * group), count * group - 1
    )
    for stage in range(STAGES):
        fetch(stage, stage)
    nothing_yet = mosaic.zeros(dim), _per_row(NO_SCORE), _per_row(0.0)
    out, top, total = lax.fori_loop(0, num_steps, attend_tile, nothing_yet)

    total = jnp.maximum(total, 1.0)  # the top score alone contributes 1, so this only changes rows that saw no key
    return out / across(total, dim), across(top + jnp.log(total) * math.log2(math.e), NARROWEST)


def _per_row(value: float) -> Array:
    return plgpu.layout_cast(jnp.full((ROWS,), value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
