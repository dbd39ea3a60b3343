"""Paged attention for Hopper, in Mosaic GPU.

A block takes 64 query rows of one segment and one KV head, and streams the context past them in tiles of 64 keys.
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

from jaxspec_kernels.attention.pages import KVPages, Segments

TILE = 64  # wgmma's row count, and the keys in a tile
STAGES = 2  # two blocks then fit in a multiprocessor's shared memory
BLOCKS_TO_FILL_THE_GPU = 256
MAX_SPLITS = 16
NO_SCORE = -1e30  # finite, so that a row that has seen no key yet does not compute inf - inf


@functools.partial(jax.jit, static_argnames=("causal", "interpret", "splits"))
def paged_attention(
    q: Float[Array, "segments width heads dim"],
    pages: KVPages,
    segments: Segments,
    *,
    causal: bool = True,
    interpret: bool = False,
    splits: int | None = None,
) -> Float[Array, "segments width heads dim"]:
    num_segments, width, heads, dim = q.shape
    kv_heads = pages.shape[1]
    group = heads // kv_heads
    rows = width * group
    block_rows = min(TILE, pl.cdiv(rows, 8) * 8)  # copies move rows in eights
    row_blocks = pl.cdiv(rows, block_rows)
    if splits is None:
        splits = max(1, min(MAX_SPLITS, BLOCKS_TO_FILL_THE_GPU // (num_segments * kv_heads * row_blocks)))

    q = q.reshape(num_segments, width, kv_heads, group, dim).swapaxes(1, 2).reshape(num_segments, kv_heads, rows, dim)
    q = jnp.pad(q, [(0, 0), (0, 0), (0, row_blocks * block_rows - rows), (0, 0)])
    q = q.reshape(num_segments, kv_heads, row_blocks, block_rows, dim)

    grid = (*q.shape[:3], splits)
    out_dtype = q.dtype if splits == 1 else jnp.float32
    parts, log_totals = plgpu.kernel(
        functools.partial(_attend_block, group=group, splits=splits, causal=causal, interpret=interpret),
        out_type=(
            jax.ShapeDtypeStruct((*grid, block_rows, dim), out_dtype),
            jax.ShapeDtypeStruct((*grid, TILE), jnp.float32),
        ),
        scratch_types=dict(  # noqa: C408
            q_smem=_swizzled((TILE, dim), q.dtype),
            k_smem=_swizzled((STAGES, TILE, dim), q.dtype),
            v_smem=_swizzled((STAGES, TILE, dim), q.dtype),
            out_smem=_swizzled((TILE, dim), out_dtype),
            log_total_smem=plgpu.SMEM((TILE,), jnp.float32),
            q_ready=plgpu.Barrier(),
            kv_ready=plgpu.Barrier(num_arrivals=2 * pl.cdiv(TILE, pages.shape[3]), num_barriers=STAGES),
        ),
        grid=grid,
        grid_names=("segment", "head", "row_block", "split"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(q, pages, *segments)

    if splits > 1:
        parts = _join_splits(parts, log_totals[..., :block_rows, None]).astype(q.dtype)
    out = parts.reshape(num_segments, kv_heads, -1, dim)[:, :, :rows]
    return out.reshape(num_segments, kv_heads, width, group, dim).swapaxes(1, 2).reshape(-1, width, heads, dim)


def _join_splits(parts: Float[Array, "*blocks splits rows dim"], log_totals: Array) -> Float[Array, "*blocks rows dim"]:
    """A weighted mean, written out so that XLA makes it one kernel with a fixed order of summation."""
    logs = jnp.unstack(log_totals, axis=-3)
    top = functools.reduce(jnp.maximum, logs)
    shares = [jnp.exp2(log - top) for log in logs]
    weighted = [part * share for part, share in zip(jnp.unstack(parts, axis=-3), shares, strict=True)]
    return functools.reduce(jnp.add, weighted) / functools.reduce(jnp.add, shares)


def _attend_block(
    q_ref: Any,
    pages_ref: Any,
    table_ref: Any,
    rows_ref: Any,
    starts_ref: Any,
    counts_ref: Any,
    out_ref: Any,
    log_total_ref: Any,
    *,
    q_smem: Any,
    k_smem: Any,
    v_smem: Any,
    out_smem: Any,
    log_total_smem: Any,
    q_ready: Any,
    kv_ready: Any,
    group: int,
    splits: int,
    causal: bool,
    interpret: bool,
) -> None:
    segment, head, row_block, split = map(lax.axis_index, ("segment", "head", "row_block", "split"))
    block_rows, dim = q_ref.shape[-2:]
    page_size = pages_ref.shape[3]
    # wgmma also computes the rows past `block_rows`, from stale memory. Rows do not mix, and those are not stored.
    plgpu.copy_gmem_to_smem(q_ref.at[segment, head, row_block], q_smem.at[:block_rows], q_ready)

    table_row, start, count = rows_ref[segment], starts_ref[segment], counts_ref[segment]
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
                page = table_ref[table_row, lax.div(jnp.minimum(position, end - 1), page_size)]
                source = pl.ds(lax.rem(position, page_size), piece)
                for half, smem in enumerate((k_smem, v_smem)):
                    destination = smem.at[stage, pl.ds(offset, piece)]
                    plgpu.copy_gmem_to_smem(pages_ref.at[page, head, half, source], destination, kv_ready.at[stage])

    def attend_tile(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, top, total = carry
        stage = lax.rem(step, STAGES)
        written = end - first_key(step)
        plgpu.barrier_wait(kv_ready.at[stage])

        @pl.when(written < TILE)
        def _silence_the_tail() -> None:  # a weight of zero would not silence a NaN
            v = v_smem[stage]
            v_smem[stage] = jnp.where(_index(v.shape, 0) < written, v, jnp.zeros_like(v))
            plgpu.commit_smem()

        scores = _product(q_smem, k_smem.at[stage].transpose((1, 0))) * (math.log2(math.e) / math.sqrt(dim))
        row, key = _index(scores.shape, 0) + row_block * block_rows, _index(scores.shape, 1)
        # Row r belongs to the token r // group. Padding tokens see what the last real one sees.
        visible = (key + first_key(step) - start) * group <= jnp.minimum(row, count * group - 1)
        scores = jnp.where(visible if causal else key < written, scores, -jnp.inf)

        new_top = jnp.maximum(top, scores.max(axis=1))
        decay = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores - _across(new_top, TILE))
        out = _add_product(out * _across(decay, dim), weights.astype(v_smem.dtype), v_smem.at[stage], interpret)
        fetch(step + STAGES, stage)
        return out, new_top, total * decay + weights.sum(axis=1)

    for stage in range(STAGES):
        fetch(stage, stage)
    plgpu.barrier_wait(q_ready)
    zeros = plgpu.layout_cast(jnp.zeros((TILE, dim), jnp.float32), plgpu.Layout.WGMMA)
    out, top, total = lax.fori_loop(0, num_steps, attend_tile, (zeros, _per_row(NO_SCORE), _per_row(0.0)))

    total = jnp.maximum(total, 1.0)  # the top score alone contributes 1, so this only changes rows that saw no key
    out_smem[...] = (out / _across(total, dim)).astype(out_smem.dtype)
    log_total_smem[...] = top + jnp.log(total) * math.log2(math.e)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(out_smem.at[:block_rows], out_ref.at[segment, head, row_block, split])
    plgpu.copy_smem_to_gmem(log_total_smem, log_total_ref.at[segment, head, row_block, split])
    plgpu.wait_smem_to_gmem(0)


def _product(a_smem: Any, b_smem: Any) -> Array:
    def multiply(accumulator: Any) -> Array:
        plgpu.wgmma(accumulator, a_smem, b_smem)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE, b_smem.shape[1]), jnp.float32))


def _add_product(total: Array, a: Array, b_smem: Any, interpret: bool) -> Array:
    if interpret:  # the interpreter has no wgmma from registers
        return total + jnp.dot(a, b_smem[...], preferred_element_type=jnp.float32)
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, a, b_smem))(plgpu.ACC.init(total))


def _swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    tiling = (8, 128 // jnp.dtype(dtype).itemsize)
    transforms = plgpu.TilingTransform(tiling), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _index(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _per_row(value: float) -> Array:
    return plgpu.layout_cast(jnp.full((TILE,), value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))


def _across(per_row: Array, columns: int) -> Array:
    return lax.broadcast_in_dim(per_row, (TILE, columns), [0])
