"""A bfloat16 projection of hundreds of tokens, with its gate and residual, in Mosaic GPU.

A *tile* is 128 tokens times up to 256 rows of the weight. Two groups take 64 of its tokens each and share its weights,
and a third only copies. A block goes through several tiles, so the next tile's copies overlap the last one's stores.

Every sum has the order that it has in `stream.py`, so the two kernels give a token the same bits.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.linear.gain import split_norm
from jaxspec_kernels.linear.gates import Gated, combine_in_kernel
from jaxspec_kernels.linear.operands import Norm, Projection
from jaxspec_kernels.linear.tiling import ALL_SHARED_BYTES, MAX_WIDTH, MULTIPROCESSORS
from jaxspec_kernels.mosaic import MIN_COLUMNS, ROWS, Ref
from jaxspec_kernels.mosaic.copier import GROUPS, run_with_copier
from jaxspec_kernels.mosaic.rows import load_rows

TILE_TOKENS, SLICE = GROUPS * ROWS, 64  # A stage holds a slice of this many inputs.
OUTPUT_STAGES, OUTPUT_ROW_BYTES = 2, 128  # A group's results leave through shared memory, in pieces this wide.
STAGED_BYTES = ALL_SHARED_BYTES - OUTPUT_STAGES * TILE_TOKENS * OUTPUT_ROW_BYTES
WIDTHS = range(MAX_WIDTH, 0, -32)
TOKENS_COST = 64  # A tile's tokens take about as long as this many more rows of the weight would.

Multiply = Callable[[], Float[Array, "64 width"]]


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
    """See `jaxspec_kernels.linear.linear`. The tokens and the weight must fill at least one tile."""
    runs = 2 if gated else 1
    width = choose_width(len(x), len(projection.weight))
    features = width // runs
    piece = math.gcd(features, OUTPUT_ROW_BYTES // dtype.itemsize)

    def project_tile(
        multiply: Multiply, token: Array, feature: Array, residual_ref: Ref, out_ref: Ref, smem: Ref
    ) -> None:
        tokens, rows = pl.ds(token, ROWS), mosaic.iota(MIN_COLUMNS, 0)
        added = None if residual is None else load_rows(residual_ref.at[tokens], rows, feature, features, interpret)
        total = multiply()
        for index, offset in enumerate(range(0, features, piece)):
            y, *up = (total[:, first : first + piece] for first in range(offset, width, features))
            y = combine_in_kernel(gated, y, *up) if gated else y
            y = y if added is None else y + added[:, offset : offset + piece].astype(y.dtype)
            staged = smem.at[lax.axis_index("group") * OUTPUT_STAGES + index % OUTPUT_STAGES]
            plgpu.wait_smem_to_gmem(OUTPUT_STAGES - 1 if index else 0, wait_read_only=True)
            staged[...] = y.astype(dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staged, out_ref.at[tokens, pl.ds(feature + offset, piece)])

    out_type = jax.ShapeDtypeStruct((len(x), len(projection.weight) // runs), dtype)
    smem = mosaic.swizzled((GROUPS * OUTPUT_STAGES, ROWS, piece), dtype)
    return for_each_tile(project_tile, x, projection, norm, residual, width, runs, out_type, [smem], interpret)


def for_each_tile(
    body: Callable[..., None],
    x: Float[Array, "tokens inputs"],
    projection: Projection,
    norm: Norm | None,
    operands: Any,
    width: int,
    runs: int,
    out_type: jax.ShapeDtypeStruct,
    scratch: list[Any],
    interpret: bool,
) -> Array:
    """Runs a kernel in which each group calls `body(multiply, token, feature, operands, output, *scratch)` for a tile.

    `token` and `feature` are the group's first, and `multiply()` returns its product, with the norm applied and the
    runs side by side. What `body` loads before that call arrives while the product runs.
    """
    (count, inputs), outputs, features = x.shape, len(projection.weight) // runs, width // runs
    token_tiles, slices = pl.cdiv(count, TILE_TOKENS), inputs // SLICE
    tiles = token_tiles * pl.cdiv(outputs, features)
    stages = STAGED_BYTES // ((TILE_TOKENS + width) * SLICE * x.dtype.itemsize)
    blocks = min(tiles, MULTIPROCESSORS)

    def run_block(x_ref: Ref, weight_ref: Ref, factors_ref: Ref, *refs: Any) -> None:
        *body_refs, x_smem, weight_smem, ready, used = refs
        turns = lax.div(tiles - lax.axis_index("block") + blocks - 1, blocks)
        mosaic.start_next_kernel(interpret)
        mosaic.await_inputs(interpret)

        def corner(turn: Array) -> tuple[Array, Array]:
            """The first token and feature of one of the block's tiles. Neighbouring blocks read the same weights."""
            tile = turn * blocks + lax.axis_index("block")
            token, feature = lax.rem(tile, token_tiles) * TILE_TOKENS, lax.div(tile, token_tiles) * features
            # A tile that would pass the end moves back, and writes some results a second time.
            return jnp.minimum(token, count - TILE_TOKENS), jnp.minimum(feature, outputs - features)

        def copy_slices() -> None:
            @pl.loop(0, turns * slices)
            def _(step: Array) -> None:
                (token, feature), stage = corner(lax.div(step, slices)), lax.rem(step, stages)
                columns = pl.ds(lax.rem(step, slices) * SLICE, SLICE)
                pl.when(step >= stages)(lambda: plgpu.barrier_wait(used.at[stage]))
                plgpu.copy_gmem_to_smem(x_ref.at[pl.ds(token, TILE_TOKENS), columns], x_smem.at[stage], ready.at[stage])
                for run in range(runs):
                    source = weight_ref.at[pl.ds(run * outputs + feature, features), columns]
                    destination = weight_smem.at[stage, pl.ds(run * features, features)]
                    plgpu.copy_gmem_to_smem(source, destination, ready.at[stage])

            @pl.loop(jnp.maximum(turns * slices - stages, 0), turns * slices)
            def await_last_uses(step: Array) -> None:
                plgpu.barrier_wait(used.at[lax.rem(step, stages)])

        def add_slices(group: Array, first_step: Array, total: Ref) -> Array:
            """Starts each slice's product before the previous one has ended."""

            @pl.loop(first_step, first_step + slices)
            def _(step: Array) -> None:
                stage = lax.rem(step, stages)
                plgpu.barrier_wait(ready.at[stage])
                plgpu.wgmma(total, x_smem.at[stage, pl.ds(group * ROWS, ROWS)], weight_smem.at[stage].transpose((1, 0)))
                plgpu.wgmma_wait(1)
                pl.when(step > first_step)(lambda: plgpu.barrier_arrive(used.at[lax.rem(step - 1, stages)]))

            result = total[...]
            plgpu.barrier_arrive(used.at[lax.rem(first_step + slices - 1, stages)])
            return result

        def run_tiles(group: Array) -> None:
            @pl.loop(0, turns)
            def _(turn: Array) -> None:
                token, feature = corner(turn)
                token += group * ROWS

                def multiply() -> Array:
                    tokens = token + mosaic.iota(MIN_COLUMNS, 0)
                    factors = None if norm is None else load_rows(factors_ref, tokens, 0, MIN_COLUMNS, interpret)
                    total = pl.run_scoped(functools.partial(add_slices, group, turn * slices), plgpu.ACC((ROWS, width)))
                    return total if factors is None else total * mosaic.broadcast_columns(factors.max(axis=1), width)

                body(multiply, token, feature, *body_refs)

            plgpu.wait_smem_to_gmem(0)

        run_with_copier(run_tiles, copy_slices, interpret)

    pipeline = [
        mosaic.swizzled((stages, TILE_TOKENS, SLICE), x.dtype),
        mosaic.swizzled((stages, width, SLICE), x.dtype),
        plgpu.Barrier(num_arrivals=1 + runs, num_barriers=stages),
        plgpu.Barrier(num_arrivals=GROUPS, num_barriers=stages),
    ]
    options: Any = {"out_type": out_type, "scratch_types": scratch + pipeline}
    x, factors = (x, None) if norm is None else split_norm(x, norm, interpret=interpret)
    run = mosaic.kernel(run_block, "tiled", {"block": blocks}, interpret, GROUPS + 1, **options)
    return run(x, projection.weight, factors, operands)


def choose_width(tokens: int, rows: int, widths: Iterable[int] = WIDTHS) -> int:
    """The number of weight rows in a tile with which the busiest block ends first."""
    return min(widths, key=functools.partial(_busiest_cost, tokens, rows))


def divides_evenly(tokens: int, rows: int) -> bool:
    """Whether the busiest block takes at most a tenth longer than an equal share of the widest tiles would."""
    share = tokens / TILE_TOKENS * rows / MAX_WIDTH / MULTIPROCESSORS
    return _busiest_cost(tokens, rows, choose_width(tokens, rows)) <= 1.1 * share * (MAX_WIDTH + TOKENS_COST)


def _busiest_cost(tokens: int, rows: int, width: int) -> int:
    tiles = pl.cdiv(tokens, TILE_TOKENS) * pl.cdiv(rows, width)
    return pl.cdiv(tiles, MULTIPROCESSORS) * (width + TOKENS_COST)
