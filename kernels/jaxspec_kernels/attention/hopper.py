"""Paged attention for Hopper, in Mosaic GPU.

A *query row* is one query head of one token. A block takes up to 64 query rows that belong to one segment and share one
KV head. It reads their context in *tiles* of 64 keys and values, and keeps a running softmax as FlashAttention does:
the highest score so far, the total of the weights, and the weighted sum of the values.

A small batch would leave most multiprocessors idle, so the context can be divided into *splits* with a block for each.
Split s takes the tiles whose index is s modulo the number of splits. The grid therefore does not depend on the length
of any context, and a key's split depends only on its position. `join.py` combines the results of the splits.

With a window, a split starts at the first of its tiles that the segment can see. A sink belongs to split 0.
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
from jaxspec_kernels.attention.softmax import score_factor
from jaxspec_kernels.attention.split import MAX_SMALL_HEAD, TILE, attend_split, sink_scores
from jaxspec_kernels.mosaic import MIN_COLUMNS, ROWS, Ref
from jaxspec_kernels.mosaic.rows import load_rows, store_rows

STAGES = 2  # With two stages, two blocks fit in one multiprocessor's shared memory, unless heads are large.
BLOCKS_TO_FILL_THE_GPU = 256  # This is about two for each multiprocessor.
# No more of a head's outputs fit in a block's registers. A wider head is divided into *parts* with a block for each,
# which reads whole keys and its own columns of the values. Shared memory then has room for only one stage.
MAX_PART = 256
MAX_SPLITS = 16


@mosaic.lowered_once
def paged_attention(
    q: Float[Array, "tokens heads dim"],
    pages: KVPages,
    segments: Segments,
    gate: Float[Array, "tokens heads dim"] | None = None,
    sinks: Float[Array, "heads"] | None = None,
    *,
    width: int,
    causal: bool,
    window: int | None = None,
    scale: float | None = None,
    splits: int | None,
    interpret: bool,
) -> Float[Array, "tokens heads dim"]:
    """See `jaxspec_kernels.attention.paged_attention`. If `splits` is None, enough are used to fill the GPU."""
    (_, heads, dim), (_, kv_heads, _, page_size, _) = q.shape, pages.shape
    group = heads // kv_heads  # This many query heads share a KV head.
    grid = {"segment": len(segments.rows), "head": kv_heads, "rows": pl.cdiv(width * group, ROWS)}
    is_large, part, stages = dim > MAX_SMALL_HEAD, min(dim, MAX_PART), STAGES if dim <= MAX_PART else 1
    grid |= {"part": dim // part} if part < dim else {}
    options: dict[str, Any] = {
        "group": group,
        "causal": causal,
        "window": window,
        "factor": score_factor(scale, dim),
        "interpret": interpret,
    }
    splits = splits or max(1, min(MAX_SPLITS, BLOCKS_TO_FILL_THE_GPU // (1 + is_large) // math.prod(grid.values())))

    def attend_block(
        q_ref: Ref, pages_ref: Ref, segments: Segments, gate_ref: Ref, sinks_ref: Ref, *out_refs: Ref
    ) -> None:
        segment, head, split = map(lax.axis_index, ("segment", "head", "split"))
        row = lax.axis_index("rows") * ROWS + mosaic.iota(MIN_COLUMNS, 0)
        token = lax.div(row, group)
        # This is each row's index in `q_ref`, whose shape is [tokens * heads, dim].
        query = (segment * width + token) * heads + head * group + row - token * group
        first_column = lax.axis_index("part") * part if part < dim else 0
        mosaic.start_next_kernel(interpret)
        sink = None if sinks_ref is None else sink_scores(sinks_ref, row - token * group, group)
        mosaic.await_inputs(interpret)
        q = load_rows(q_ref, query, 0, dim, interpret)
        out, log_total = pl.run_scoped(
            functools.partial(attend_split, q, pages_ref, segments, sink, first_column, splits=splits, **options),
            kv_smems=[mosaic.swizzled((stages, TILE, columns), pages.dtype) for columns in (dim, part)],
            widened_smems=[mosaic.swizzled((TILE, n), q.dtype) for n in (dim, part) if pages.dtype != q.dtype],
            kv_ready=plgpu.Barrier(num_arrivals=2 * pl.cdiv(TILE, page_size), num_barriers=stages),
            q_smem=mosaic.swizzled((ROWS, dim), q.dtype) if is_large else None,
        )
        if gate_ref is not None:  # The join is linear in the outputs, so each split can apply the gate.
            out /= 1 + jnp.exp(-load_rows(gate_ref, query, first_column, part, interpret).astype(out.dtype))
        # With a single split there is no output for the second result. Rows past the segment's width are not stored.
        for out_ref, result, first in zip(out_refs, (out, log_total), (first_column, 0), strict=False):
            rows = jnp.where(token < width, query + split * (out_ref.shape[0] // splits), out_ref.shape[0])
            store_rows(out_ref, rows, first, result, interpret)

    def launch(*outputs: tuple[int, Any], tokens: int) -> list[Array]:
        """Runs the kernel. Each output is described by its number of columns and its dtype."""
        out_type = [jax.ShapeDtypeStruct((splits * tokens * heads, columns), dtype) for columns, dtype in outputs]
        run = mosaic.kernel(attend_block, "attention", grid | {"split": splits}, interpret, out_type=out_type)
        results = run(q.reshape(-1, dim), pages, segments, None if gate is None else gate.reshape(-1, dim), sinks)
        return [out.reshape(splits, tokens * heads, -1) for out in results]

    if splits == 1:
        return launch((dim, q.dtype), tokens=len(q))[0].reshape(q.shape)
    # The join takes `LANES` values at a time. A head has at least 64, so one more token completes its last span.
    padded_tokens = len(q) + (q.size % LANES > 0)
    outputs, log_totals = launch((dim, jnp.float32), (MIN_COLUMNS, jnp.float32), tokens=padded_tokens)
    return join_splits(outputs, log_totals, q.dtype, interpret).reshape(-1, heads, dim)[: len(q)]
