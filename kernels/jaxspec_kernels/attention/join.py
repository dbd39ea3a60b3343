"""Joins the splits of the context, as a mean weighted by each split's share of the attention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.mosaic import Ref

LANES = 128  # a block takes one value for each


def join_splits(
    parts: Float[Array, "splits rows dim"], log_totals: Float[Array, "splits rows copies"], dtype: Any, interpret: bool
) -> Float[Array, "rows dim"]:
    splits, rows, dim = parts.shape

    def join_block(parts_ref: Ref, log_totals_ref: Ref, out_ref: Ref) -> None:
        block = lax.axis_index("block")
        span, first_row = pl.ds(block * LANES, LANES), block * (LANES // dim)

        def log_total(split: int) -> Array:
            first, *second = (jnp.full(LANES, log_totals_ref[split, first_row + i, 0]) for i in range(LANES // dim))
            lane = plgpu.broadcasted_iota(jnp.int32, (LANES,), 0, layout=plgpu.Layout.WG_STRIDED((LANES,), 1))
            return jnp.where(lane < dim, first, *second) if second else first

        mosaic.start_next_kernel(interpret)
        mosaic.await_inputs(interpret)
        logs, values = (
            [log_total(split) for split in range(splits)],
            [parts_ref[split, span] for split in range(splits)],
        )
        top = functools.reduce(jnp.maximum, logs)
        shares = [jnp.exp2(log - top) for log in logs]
        weighted = functools.reduce(jnp.add, map(jnp.multiply, values, shares))
        out_ref[span] = (weighted / functools.reduce(jnp.add, shares)).astype(dtype)

    out_type = jax.ShapeDtypeStruct((rows * dim,), dtype)
    join = mosaic.kernel(join_block, "join", {"block": rows * dim // LANES}, interpret, out_type=out_type)
    return join(parts.reshape(splits, -1), log_totals).reshape(rows, dim)
