"""A bfloat16 projection of hundreds of tokens, with its norm, gate and residual, in one Mosaic GPU kernel.

A *tile* is 128 tokens times up to 256 rows of the weight. Two groups take 64 of its tokens each and share its weights,
and a third only copies. A block goes through several tiles, so the next tile's copies overlap the last one's stores.

Every sum has the order that it has in `stream.py`, so the two kernels give a token the same bits.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.linear import TILE
from jaxspec_kernels.linear.gates import Gated, combine_in_kernel
from jaxspec_kernels.linear.norm import PARTIAL_SUMS as SLICE
from jaxspec_kernels.linear.operands import Norm, Projection
from jaxspec_kernels.linear.tiling import MAX_WIDTH, MULTIPROCESSORS
from jaxspec_kernels.mosaic import MIN_COLUMNS, ROWS, Ref
from jaxspec_kernels.mosaic.copier import GROUPS, run_with_copier
from jaxspec_kernels.mosaic.rows import load_rows, store_rows

TILE_TOKENS, STAGES = GROUPS * ROWS, 4
assert TILE == (TILE_TOKENS, MAX_WIDTH)  # The package chooses this kernel by `TILE`, without importing it.
STORED_COLUMNS = 128  # More of the residual would not fit in registers beside the product.


@mosaic.lowered_once
def linear(
    x: Float[Array, "tokens inputs"],
    projection: Projection,
    norm: Norm | None,
    residual: Float[Array, "tokens outputs"] | None,
    *,
    gated: Gated,
    dtype: Any,
    interpret: bool,
) -> Float[Array, "tokens outputs"]:
    """See `jaxspec_kernels.linear.linear`. The tokens must fill whole tiles, and the weight's rows too."""
    (count, inputs), runs, token_tiles = x.shape, 2 if gated else 1, len(x) // TILE_TOKENS
    width = MAX_WIDTH if token_tiles * len(projection.weight) > MULTIPROCESSORS * MAX_WIDTH // 2 else MAX_WIDTH // 2
    outputs, features, slices = len(projection.weight) // runs, width // runs, inputs // SLICE
    tiles = token_tiles * (outputs // features)
    blocks = min(tiles, MULTIPROCESSORS)

    def project_block(x_ref: Ref, projection: Any, norm: Any, residual_ref: Ref, out_ref: Ref, *scratch: Ref) -> None:
        x_smem, weight_smem, ready, used, *gain = scratch
        turns = lax.div(tiles - lax.axis_index("block") + blocks - 1, blocks)
        mosaic.start_next_kernel(interpret)
        mosaic.await_inputs(interpret)

        def corner(turn: Array) -> tuple[Array, Array]:
            """The first token and feature of one of the block's tiles. Neighbouring blocks read the same weights."""
            tile = turn * blocks + lax.axis_index("block")
            return lax.rem(tile, token_tiles) * TILE_TOKENS, lax.div(tile, token_tiles) * features

        def copy_slices() -> None:
            if norm is not None:
                plgpu.copy_gmem_to_smem(norm.gain, *gain, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

            @pl.loop(0, turns * slices)
            def _(step: Array) -> None:
                (token, feature), stage = corner(lax.div(step, slices)), lax.rem(step, STAGES)
                columns = pl.ds(lax.rem(step, slices) * SLICE, SLICE)
                pl.when(step >= STAGES)(lambda: plgpu.barrier_wait(used.at[stage]))
                plgpu.copy_gmem_to_smem(x_ref.at[pl.ds(token, TILE_TOKENS), columns], x_smem.at[stage], ready.at[stage])
                for run in range(runs):
                    source = projection.weight.at[pl.ds(run * outputs + feature, features), columns]
                    destination = weight_smem.at[stage, pl.ds(run * features, features)]
                    plgpu.copy_gmem_to_smem(source, destination, ready.at[stage])

            @pl.loop(jnp.maximum(turns * slices - STAGES, 0), turns * slices)
            def await_last_uses(step: Array) -> None:
                plgpu.barrier_wait(used.at[lax.rem(step, STAGES)])

        def add_slice(group: Array, turn: Array, index: Array, sums: tuple[Array, Any]) -> tuple[Array, Any]:
            (total, squares), stage = sums, lax.rem(turn * slices + index, STAGES)
            plgpu.barrier_wait(ready.at[stage])
            x = x_smem.at[stage, pl.ds(group * ROWS, ROWS)]
            if norm is not None:
                x, gains = x[...], mosaic.load_vector(gain[0].at[pl.ds(index * SLICE, SLICE)])
                squares += x.astype(jnp.float32) * x.astype(jnp.float32)
                gains = 1 + gains.astype(jnp.float32) if norm.adds_one else gains
                x = (x.astype(gains.dtype) * gains).astype(x.dtype)
            total = mosaic.add_products(total, [(x, weight_smem.at[stage].transpose((1, 0)))], interpret)
            plgpu.barrier_arrive(used.at[stage])
            return total, squares

        def multiply_tile(group: Array, turn: Array) -> None:
            zeros = mosaic.zeros(width), norm and mosaic.zeros(SLICE)
            total, squares = lax.fori_loop(0, slices, functools.partial(add_slice, group, turn), zeros)
            if norm is not None:
                total *= mosaic.broadcast_columns(lax.rsqrt(squares.sum(axis=1) / inputs + norm.eps), width)
            (token, feature), size = corner(turn), min(features, STORED_COLUMNS)
            own_rows, rows = pl.ds(token + group * ROWS, ROWS), mosaic.iota(MIN_COLUMNS, 0)
            for offset in range(0, features, size):
                y, *up = (total[:, first : first + size] for first in range(offset, width, features))
                y = combine_in_kernel(gated, y, *up) if gated else y
                if residual_ref is not None:
                    y += load_rows(residual_ref.at[own_rows], rows, feature + offset, size, interpret).astype(y.dtype)
                store_rows(out_ref.at[own_rows], rows, feature + offset, y, interpret)

        def multiply_tiles(group: Array) -> None:
            if norm is not None:
                plgpu.barrier_wait(gain[1])
            pl.loop(0, turns)(functools.partial(multiply_tile, group))

        run_with_copier(multiply_tiles, copy_slices, interpret)

    scratch = [
        mosaic.swizzled((STAGES, TILE_TOKENS, SLICE), x.dtype),
        mosaic.swizzled((STAGES, width, SLICE), x.dtype),
        plgpu.Barrier(num_arrivals=1 + runs, num_barriers=STAGES),
        plgpu.Barrier(num_arrivals=GROUPS, num_barriers=STAGES),
        *([] if norm is None else [plgpu.SMEM(norm.gain.shape, norm.gain.dtype), plgpu.Barrier()]),
    ]
    options: Any = {"out_type": jax.ShapeDtypeStruct((count, outputs), dtype), "scratch_types": scratch}
    run = mosaic.kernel(project_block, "tiled", {"block": blocks}, interpret, GROUPS + 1, **options)
    return run(x, projection, norm, residual)
