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
from jaxspec_kernels.mosaic import ROWS, Ref, across

TILE = 64  # keys
STAGES = 2  # two blocks then fit in a multiprocessor's shared memory
BLOCKS_TO_FILL_THE_GPU = 256
MAX_SPLITS = 16
COPIES = 8  # of a row's total weight, since a matrix in registers has no fewer columns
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
    token_blocks = pl.cdiv(width, ROWS // group)
    block_tokens = pl.cdiv(width, token_blocks)
    grid = {"segment": len(segments.rows), "head": kv_heads, "tokens": token_blocks}
    splits = splits or max(1, min(MAX_SPLITS, BLOCKS_TO_FILL_THE_GPU // math.prod(grid.values())))

    def staging(columns: int, dtype: Any) -> Any:
        return plgpu.SMEM((pl.cdiv(ROWS, group), group, columns), dtype)

    def attend_block(q_ref: Ref, pages_ref: Ref, segments: Segments, *out_refs: Ref) -> None:
        segment, head, split = map(lax.axis_index, ("segment", "head", "split"))
        # The last block may overlap the one before it, and store the same values again.
        first_token = jnp.minimum(lax.axis_index("tokens") * block_tokens, width - block_tokens)
        block = pl.ds(segment * width + first_token, block_tokens), pl.ds(head * group, group)
        mosaic.start_next_kernel(interpret)
        mosaic.await_inputs(interpret)
        results = pl.run_scoped(
            functools.partial(
                _attend,
                q_ref.at[block],
                pages_ref,
                segments,
                first_token,
                splits=splits,
                causal=causal,
                interpret=interpret,
            ),
            q_smem=staging(dim, q.dtype),
            kv_smems=[mosaic.swizzled((STAGES, TILE, dim), q.dtype)] * 2,
            q_ready=plgpu.Barrier(),
            kv_ready=plgpu.Barrier(num_arrivals=2 * pl.cdiv(TILE, page_size), num_barriers=STAGES),
        )

        def store(*smems: Ref) -> None:
            for smem, result in zip(smems, results, strict=False):
                mosaic.store_flat(smem, result.astype(smem.dtype), interpret)
            plgpu.commit_smem()
            for smem, out_ref in zip(smems, out_refs, strict=True):
                plgpu.copy_smem_to_gmem(smem.at[:block_tokens], out_ref.at[split, *block])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        pl.run_scoped(store, *(staging(ref.shape[-1], ref.dtype) for ref in out_refs))

    def attend(*outputs: tuple[int, Any], tokens: int) -> list[Array]:
        out_type = [jax.ShapeDtypeStruct((splits, tokens, heads, columns), dtype) for columns, dtype in outputs]
        run = mosaic.kernel(attend_block, "attention", grid | {"split": splits}, interpret, out_type=out_type)
        return [out.reshape(splits, tokens * heads, -1) for out in run(q, pages, segments)]

    if splits == 1:
        return attend((dim, q.dtype), tokens=len(q))[0].reshape(q.shape)
    in_whole_blocks = len(q) + (q.size % LANES > 0)
    parts, log_totals = attend((dim, jnp.float32), (COPIES, jnp.float32), tokens=in_whole_blocks)
    return join_splits(parts, log_totals, q.dtype, interpret).reshape(-1, heads, dim)[: len(q)]


def _attend(
    q_ref: Ref,
    pages_ref: Ref,
    segments: Segments,
    first_token: Array,
    *,
    q_smem: Ref,
    kv_smems: list[Ref],
    q_ready: Ref,
    kv_ready: Ref,
    splits: int,
    causal: bool,
    interpret: bool,
) -> tuple[Array, Array]:
    """The rows' attention over one split, and the logarithm of its total weight."""
    segment, head, split = map(lax.axis_index, ("segment", "head", "split"))
    (tokens, group, dim), page_size = q_ref.shape, pages_ref.shape[3]
    # wgmma also computes the rows past the block's, from stale memory. Rows do not mix, and those are not stored.
    plgpu.copy_gmem_to_smem(q_ref, q_smem.at[:tokens], q_ready)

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
                    plgpu.copy_gmem_to_smem(pages_ref.at[page, head, half, source], destination, kv_ready.at[stage])

    def attend_tile(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, top, total = carry
        stage = lax.rem(step, STAGES)
        (k_smem, v_smem), written = (smem.at[stage] for smem in kv_smems), end - first_key(step)
        plgpu.barrier_wait(kv_ready.at[stage])

        @pl.when(written < TILE)
        def _silence_the_tail() -> None:  # a weight of zero would not silence a NaN
            v = v_smem[...]
            v_smem[...] = jnp.where(mosaic.index(dim, 0) < written, v, jnp.zeros_like(v))
            plgpu.commit_smem()

        [scores] = mosaic.add_products([mosaic.zeros(TILE)], [(0, q, k_smem.transpose((1, 0)))], interpret)
        scores *= math.log2(math.e) / math.sqrt(dim)
        scores = jnp.where((mosaic.index(TILE, 1) + first_key(step) - start) * group <= reach, scores, -jnp.inf)

        new_top = jnp.maximum(top, scores.max(axis=1))
        decay = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores - across(new_top, TILE))
        [out] = mosaic.add_products([out * across(decay, dim)], [(0, weights.astype(q.dtype), v_smem)], interpret)
        fetch(step + STAGES, stage)
        return out, new_top, total * decay + weights.sum(axis=1)

    # Row r belongs to the token r // group. Padding tokens see what the last real one sees.
    reach = jnp.minimum(mosaic.index(TILE, 0) + (first_token if causal else count) * group, count * group - 1)
    for stage in range(STAGES):
        fetch(stage, stage)
    plgpu.barrier_wait(q_ready)
    q = mosaic.load_flat(q_smem, interpret)
    nothing_yet = mosaic.zeros(dim), _per_row(NO_SCORE), _per_row(0.0)
    out, top, total = lax.fori_loop(0, num_steps, attend_tile, nothing_yet)

    total = jnp.maximum(total, 1.0)  # the top score alone contributes 1, so this only changes rows that saw no key
    return out / across(total, dim), across(top + jnp.log(total) * math.log2(math.e), COPIES)


def _per_row(value: float) -> Array:
    return plgpu.layout_cast(jnp.full((ROWS,), value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
