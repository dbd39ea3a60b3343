"""An FP8 weight times tens or hundreds of tokens, in Mosaic GPU.

At this size the products and the reads from L2 take longer than reading the weight. So a block is four groups,
which share the tokens in shared memory. Each group widens and multiplies 64 rows of the weight.

A *tile* is those 256 rows times up to 128 tokens, and a *step* multiplies one slice of a tile's inputs. A weight has
too few tiles to divide evenly among the multiprocessors, so the steps of all tiles are laid end to end, and each block
takes an equal range of them. A tile that several blocks share gets a partial sum from each, and XLA adds those up. A
token's result therefore depends on the batch.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.linear.fp8 import INPUTS_PER_WIDENING as SLICE
from jaxspec_kernels.linear.fp8 import spread_over_rows
from jaxspec_kernels.linear.operands import Projection
from jaxspec_kernels.linear.tiling import MULTIPROCESSORS
from jaxspec_kernels.mosaic import ROWS, Ref
from jaxspec_kernels.mosaic.fp8 import widen

GROUPS, MAX_TILE_TOKENS = 4, 128
WEIGHT_STAGES, TOKEN_STAGES = 3, 4
MAX_SHARED_TILES = 4 * MULTIPROCESSORS  # With more tiles than this, each block takes one whole tile.


@mosaic.lowered_once
def matmul(
    x: Float[Array, "tokens inputs"], projection: Projection, *, dtype: Any, interpret: bool
) -> Float[Array, "tokens outputs"]:
    """Returns `x @ weight.T` in float32, from partial sums in `dtype`. Of the scales it applies only a grid."""
    (count, inputs), outputs = x.shape, len(projection.weight)
    token_tiles, row_tiles, slices = pl.cdiv(count, MAX_TILE_TOKENS), pl.cdiv(outputs, GROUPS * ROWS), inputs // SLICE
    tokens, tiles = 8 * pl.cdiv(count, 8 * token_tiles), row_tiles * token_tiles
    block_steps = slices if tiles > MAX_SHARED_TILES else pl.cdiv(tiles * slices, MULTIPROCESSORS)

    def multiply_block(x_ref: Ref, projection: Any, out_ref: Ref, *scratch: Ref) -> None:
        x_smem, x_ready, x_used, weight_smems, weight_ready = scratch
        block, group = lax.axis_index("block"), lax.axis_index("group")
        begin = block * block_steps
        end = jnp.minimum(begin + block_steps, tiles * slices)

        def position(step: Array) -> tuple[Array, Array, Array]:
            """The first row, token and input. A group past the weight's end repeats its last rows."""
            tile = lax.div(step, slices)
            row = jnp.minimum((lax.div(tile, token_tiles) * GROUPS + group) * ROWS, outputs - ROWS)
            return row, lax.rem(tile, token_tiles) * tokens, lax.rem(step, slices) * SLICE

        def weight_stage(step: Array) -> Array:
            return group * WEIGHT_STAGES + lax.rem(step, WEIGHT_STAGES)

        def fetch_weights(step: Array) -> None:
            @pl.when(step < end)
            def _() -> None:
                (row, _, column), stage = position(step), weight_stage(step)
                source = projection.weight.at[pl.ds(row, ROWS), pl.ds(column, SLICE)]
                plgpu.copy_gmem_to_smem(source, weight_smems.at[stage], weight_ready.at[stage])

        def fetch_tokens(step: Array) -> None:
            @pl.when((step < end) & (group == 0))
            def _() -> None:
                (_, token, column), stage = position(step), lax.rem(step, TOKEN_STAGES)
                source = x_ref.at[pl.ds(token, tokens), pl.ds(column, SLICE)]
                plgpu.copy_gmem_to_smem(source, x_smem.at[stage], x_ready.at[stage])

        def reuse_token_stage(step: Array) -> None:
            @pl.when((step >= begin) & (group == 0))
            def _() -> None:
                plgpu.barrier_wait(x_used.at[lax.rem(step, TOKEN_STAGES)])
                fetch_tokens(step + TOKEN_STAGES)

        def add_step(step: Array, total: Array) -> Array:
            (row, _, column), stage, scales = position(step), lax.rem(step, TOKEN_STAGES), None
            if (covered := projection.scale_block) is not None:
                scales = spread_over_rows(
                    [projection.scale[lax.div(row, covered[0]), lax.div(column, covered[1])]], ROWS
                )
            plgpu.barrier_wait(weight_ready.at[weight_stage(step)])
            weights = widen(weight_smems.at[weight_stage(step)], scales, interpret)
            plgpu.barrier_wait(x_ready.at[stage])
            total = mosaic.add_products(total, [(weights, x_smem.at[stage].transpose((1, 0)))], interpret)
            plgpu.barrier_arrive(x_used.at[stage])
            fetch_weights(step + WEIGHT_STAGES)
            reuse_token_stage(step - 1)  # The other groups may still need this step's stage.
            return total

        for ahead in range(WEIGHT_STAGES):
            fetch_weights(begin + ahead)
        for ahead in range(TOKEN_STAGES):
            fetch_tokens(begin + ahead)

        @pl.loop(lax.div(begin, slices), lax.div(end - 1, slices) + 1)
        def add_tile(tile: Array) -> None:
            first, last = jnp.maximum(begin, tile * slices), jnp.minimum(end, (tile + 1) * slices)
            total = lax.fori_loop(first, last, add_step, mosaic.zeros(tokens))
            (row, token, _), part = position(first), block - lax.div(tile * slices, block_steps)
            mosaic.store_transposed(out_ref.at[part, pl.ds(token, tokens), pl.ds(row, ROWS)], total, interpret)

        reuse_token_stage(end - 1)

    first_steps = np.arange(tiles).reshape(row_tiles, token_tiles) * slices
    parts = (first_steps + slices - 1) // block_steps - first_steps // block_steps + 1  # the partial sums of each tile
    scratch = [
        mosaic.swizzled((TOKEN_STAGES, tokens, SLICE), x.dtype),
        plgpu.Barrier(num_barriers=TOKEN_STAGES),
        plgpu.Barrier(num_arrivals=GROUPS, num_barriers=TOKEN_STAGES),
        mosaic.swizzled((GROUPS * WEIGHT_STAGES, ROWS, SLICE), projection.weight.dtype),
        plgpu.Barrier(num_barriers=GROUPS * WEIGHT_STAGES),
    ]
    out_type = jax.ShapeDtypeStruct((parts.max(), token_tiles * tokens, outputs), dtype)
    options: Any = {"out_type": out_type, "scratch_types": scratch, "groups": GROUPS}
    run = mosaic.kernel(multiply_block, "wide", {"block": pl.cdiv(tiles * slices, block_steps)}, interpret, **options)
    sums = run(jnp.pad(x, [(0, token_tiles * tokens - count), (0, 0)]), projection._replace(bias=None))
    written = jnp.repeat(jnp.repeat(parts, GROUPS * ROWS, axis=0)[:outputs], tokens, axis=1).T
    first, *others = sums.astype(jnp.float32)
    return sum((jnp.where(written > i, other, 0) for i, other in enumerate(others, start=1)), first)[:count]
