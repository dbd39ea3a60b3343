"""The main loop of every projection on Hopper: a block streams a few rows of the weight past a few tokens.

The tokens are wgmma's rows. They seldom fill its 64, but that leaves the weight's tile free to be narrow, so even a
small matrix occupies every multiprocessor without splitting a sum. Each output is thus summed in the order of its
inputs whatever the tiling, which makes a token's result independent of the others.

In FP8 the weight is wgmma's rows instead. To keep its tile narrow, the two halves of its inputs can share the 64 rows.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxspec_kernels import mosaic
from jaxspec_kernels.linear.fp8 import FP8_RUN, by_token
from jaxspec_kernels.linear.norm import apply_gain, divide_by_rms, no_squares
from jaxspec_kernels.linear.operands import Norm, Projection
from jaxspec_kernels.linear.tiling import Tiling
from jaxspec_kernels.mosaic import NARROWEST, ROWS, Ref
from jaxspec_kernels.mosaic.copies import copy_evict_first
from jaxspec_kernels.mosaic.fp8 import widen
from jaxspec_kernels.mosaic.rows import RowNumbers


def block_tokens(tiling: Tiling) -> RowNumbers:
    """The token in each row of the block's results. The rows without one get a number past the last token."""
    row = mosaic.index(NARROWEST, 0)
    return row + jnp.where(row < tiling.tokens, lax.axis_index("tokens"), lax.axis_size("tokens")) * tiling.tokens


def multiply(
    x_ref: Ref,
    projection: Projection,
    norm: Norm | None,
    tiling: Tiling,
    firsts: Sequence[Any],
    interpret: bool,
    meanwhile: Callable[[], Any],
) -> tuple[list[Array], Any]:
    """The block's tokens times the runs of weight rows that begin at `firsts`, in float32, and `meanwhile()`.

    That is called as the loop begins, to hide the latency of what the caller needs after it. The results have 64
    rows; those past the block's tokens come from stale memory.
    """
    tokens, features, depth, stages, parts = tiling
    steps, width, is_fp8 = x_ref.shape[1] // (parts * depth), len(firsts) * features, projection.scale is not None
    token_rows, weight_rows = parts * tokens, parts * width  # in a stage
    rows_read = token_rows if is_fp8 else ROWS
    weight_ref: Ref = projection.weight
    runs = [pl.ds(first, features) for first in firsts]
    own_tokens = pl.ds(lax.axis_index("tokens") * tokens, tokens)
    has_all_tokens = x_ref.shape[0] == tokens  # so no other block reads its weights
    copy_weights = (
        functools.partial(copy_evict_first, interpret=interpret) if has_all_tokens else plgpu.copy_gmem_to_smem
    )

    def inputs_of(step: Any) -> list[Any]:
        return [pl.ds((part * steps + step) * depth, depth) for part in range(parts)]

    def pipeline(tiles: Ref, ready: Ref, gain_smem: Ref = None, gain_ready: Ref = None, fp8_smem: Ref = None) -> Any:
        def weight_tile(stage: Any) -> Ref:
            return fp8_smem.at[stage] if is_fp8 else tiles.at[pl.ds(stages * tokens + stage * width, width)]

        def fetch_weights(step: Any) -> None:
            stage = lax.rem(step, stages)
            for i, (inputs, run) in enumerate(itertools.product(inputs_of(step), runs)):
                place = weight_tile(stage).at[pl.ds(i * features, features)]
                copy_weights(weight_ref.at[run, inputs], place, ready.at[stage])

        def fetch_tokens(step: Any) -> None:
            stage = lax.rem(step, stages)
            for i, inputs in enumerate(inputs_of(step)):
                place = tiles.at[pl.ds(stage * token_rows + i * tokens, tokens)]
                plgpu.copy_gmem_to_smem(x_ref.at[own_tokens, inputs], place, ready.at[stage])

        def products(stage: Array) -> Iterator[mosaic.Product]:
            x, w = tiles.at[pl.ds(stage * token_rows, rows_read)], weight_tile(stage)
            if is_fp8:
                for first in range(0, depth, FP8_RUN):
                    inputs = pl.ds(first, FP8_RUN)
                    yield widen(w.at[:, inputs], interpret), x.at[:, inputs].transpose((1, 0))
            else:
                yield x, w.transpose((1, 0))

        def accumulate(step: Array, sums: tuple[Array, Any]) -> tuple[Array, Any]:
            (total, squares), stage = sums, lax.rem(step, stages)
            plgpu.barrier_wait(ready.at[stage])
            if norm is not None:
                squares = apply_gain(tiles.at[pl.ds(stage * tokens, tokens)], gain_smem.at[*inputs_of(step)], squares)
            total = mosaic.add_products(total, products(stage), interpret)

            @pl.when(step + stages < steps)
            def _() -> None:
                fetch_weights(step + stages)
                fetch_tokens(step + stages)

            return total, squares

        def first_weights() -> None:
            if norm is not None:
                plgpu.copy_gmem_to_smem(norm.gain, gain_smem, gain_ready, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
            pl.loop(0, stages)(fetch_weights)

        def first_tokens() -> None:
            mosaic.await_inputs(interpret)
            pl.loop(0, stages)(fetch_tokens)

        # Copies are served in order. The weights must not wait for the tokens, nor ready tokens for all the weights.
        mosaic.side_by_side([first_weights, first_tokens], interpret)
        mosaic.await_inputs(interpret)
        extra = meanwhile()
        if norm is not None:
            plgpu.barrier_wait(gain_ready)
        nothing_yet = mosaic.zeros(token_rows, weight_rows) if is_fp8 else mosaic.zeros(width)
        return lax.fori_loop(0, steps, accumulate, (nothing_yet, norm and no_squares(tokens))), extra

    # Each stage's tokens, then each stage's weights. The rows that wgmma reads past the tokens thus cost no memory.
    tile_rows = stages * token_rows + (0 if is_fp8 else max(width * stages, ROWS - tokens))
    scratch = {
        "tiles": mosaic.swizzled((tile_rows, depth), x_ref.dtype),
        "ready": plgpu.Barrier(num_arrivals=parts * (len(runs) + 1), num_barriers=stages),
    }
    if norm is not None:
        scratch |= {"gain_smem": plgpu.SMEM(norm.gain.shape, norm.gain.dtype), "gain_ready": plgpu.Barrier()}
    if is_fp8:
        scratch |= {"fp8_smem": mosaic.swizzled((stages, weight_rows, depth), projection.weight.dtype)}
    (total, squares), extra = pl.run_scoped(pipeline, **scratch)
    if is_fp8:
        total = by_token(total, parts, interpret)
    if norm is not None:
        total = divide_by_rms(total, squares, x_ref.shape[1], norm.eps)

    def finish(i: int) -> Array:
        y = total[:, i * features : (i + 1) * features]
        if projection.scale is not None:
            y *= mosaic.load_row(projection.scale.at[runs[i]])
        if projection.bias is not None:
            y += mosaic.load_row(projection.bias.at[runs[i]]).astype(y.dtype)
        return y

    return [finish(i) for i in range(len(runs))], extra
