"""The main loop of every projection on Hopper: a block streams a few rows of the weight past a few tokens.

The tokens are wgmma's rows. They seldom fill its 64, but that leaves the weight's tile free to be narrow, so even a
small matrix occupies every multiprocessor without splitting a sum. Each output is thus summed in the order of its
inputs whatever the tiling, which makes a token's result independent of the others.

In FP8 the weight is wgmma's rows instead. To keep its tile narrow, the two halves of its inputs can share the 64 rows.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxspec_kernels import mosaic
from jaxspec_kernels.linear.fp8 import FP8_RUN, by_token, widen
from jaxspec_kernels.linear.operands import Norm, Projection
from jaxspec_kernels.linear.tiling import Tiling
from jaxspec_kernels.mosaic import ROWS, Ref


def block_tokens(tiling: Tiling) -> Any:
    return pl.ds(lax.axis_index("tokens") * tiling.tokens, tiling.tokens)


def by_product(norm: Norm | None, projection: Projection, tiling: Tiling) -> Norm | None:
    """As `multiply` takes it, since one copy moves at most 256 values along an axis."""
    return norm and Norm(norm.gain.reshape(-1, tiling.inputs if projection.scale is None else FP8_RUN), norm.eps)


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
    rows_read = token_rows if is_fp8 and norm is None else ROWS
    weight_ref: Ref = projection.weight
    runs = [pl.ds(first, features) for first in firsts]

    def inputs_of(step: Any) -> list[Any]:
        return [pl.ds((part * steps + step) * depth, depth) for part in range(parts)]

    def pipeline(tiles: Ref, ready: Ref, gain_smem: Ref = None, gain_ready: Ref = None, fp8_smem: Ref = None) -> Any:
        def weight_tile(stage: Any) -> Ref:
            return fp8_smem.at[stage] if is_fp8 else tiles.at[pl.ds(stages * tokens + stage * width, width)]

        def fetch_weights(step: Any) -> None:
            stage = lax.rem(step, stages)
            for i, (inputs, run) in enumerate(itertools.product(inputs_of(step), runs)):
                place = weight_tile(stage).at[pl.ds(i * features, features)]
                plgpu.copy_gmem_to_smem(weight_ref.at[run, inputs], place, ready.at[stage])

        def fetch_tokens(step: Any) -> None:
            stage = lax.rem(step, stages)
            for i, inputs in enumerate(inputs_of(step)):
                place = tiles.at[pl.ds(stage * token_rows + i * tokens, tokens)]
                plgpu.copy_gmem_to_smem(x_ref.at[block_tokens(tiling), inputs], place, ready.at[stage])

        def products(step: Array, stage: Array) -> Iterator[mosaic.Product]:
            x, w = tiles.at[pl.ds(stage * token_rows, rows_read)], weight_tile(stage)
            if is_fp8:
                for i in range(depth // FP8_RUN):
                    inputs = pl.ds(i * FP8_RUN, FP8_RUN)
                    wide = widen(w.at[:, inputs], interpret)
                    if norm is not None:
                        wide *= mosaic.load_row(gain_smem.at[step * (depth // FP8_RUN) + i], width)
                    yield 0, wide, x.at[:token_rows, inputs].transpose((1, 0))
            elif norm is None:
                yield 0, x, w.transpose((1, 0))
            else:
                gained = plgpu.load(x, layout=plgpu.Layout.WGMMA) * mosaic.load_row(gain_smem.at[step])
                yield 0, gained, w.transpose((1, 0))
            if norm is not None:  # its divisor is on the diagonal of x times its transpose, and is applied at the end
                yield 1, x, x.at[:tokens].transpose((1, 0))

        def accumulate(step: Array, totals: list[Array]) -> list[Array]:
            stage = lax.rem(step, stages)
            plgpu.barrier_wait(ready.at[stage])
            totals = mosaic.add_products(totals, products(step, stage), interpret)

            @pl.when(step + stages < steps)
            def _() -> None:
                fetch_weights(step + stages)
                fetch_tokens(step + stages)

            return totals

        if norm is not None:
            plgpu.copy_gmem_to_smem(norm.gain, gain_smem, gain_ready)
        pl.loop(0, stages)(fetch_weights)
        mosaic.await_inputs(interpret)
        pl.loop(0, stages)(fetch_tokens)
        extra = meanwhile()
        if norm is not None:
            plgpu.barrier_wait(gain_ready)
        zeros = [mosaic.zeros(token_rows, weight_rows) if is_fp8 else mosaic.zeros(width)]
        zeros += [] if norm is None else [mosaic.zeros(tokens)]
        return lax.fori_loop(0, steps, accumulate, zeros), extra

    # Each stage's tokens, then each stage's weights. The rows that wgmma reads past the tokens thus cost no memory.
    tile_rows = stages * token_rows + max(0 if is_fp8 else width * stages, rows_read - token_rows)
    scratch = {
        "tiles": mosaic.swizzled((tile_rows, depth), x_ref.dtype),
        "ready": plgpu.Barrier(num_arrivals=parts * (len(runs) + 1), num_barriers=stages),
    }
    if norm is not None:
        scratch |= {"gain_smem": plgpu.SMEM(norm.gain.shape, norm.gain.dtype), "gain_ready": plgpu.Barrier()}
    if is_fp8:
        scratch |= {"fp8_smem": mosaic.swizzled((stages, weight_rows, depth), projection.weight.dtype)}
    (total, *gram), extra = pl.run_scoped(pipeline, **scratch)
    if is_fp8:
        total = by_token(total, parts, interpret)
    if norm is not None:
        squares = jnp.where(mosaic.index(tokens, 0) == mosaic.index(tokens, 1), gram[0], 0).sum(axis=1)
        total *= mosaic.across(lax.rsqrt(squares / x_ref.shape[1] + norm.eps), width)

    def finish(i: int) -> Array:
        y = total[:, i * features : (i + 1) * features]
        if projection.scale is not None:
            y *= mosaic.load_row(projection.scale.at[runs[i]])
        if projection.bias is not None:
            y += mosaic.load_row(projection.bias.at[runs[i]]).astype(y.dtype)
        return y

    return [finish(i) for i in range(len(runs))], extra
