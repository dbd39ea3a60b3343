"""The kernel that combines attention over the splits of a context (see `hopper.py`).

Each split has computed a softmax over its own keys. The result over all keys is the mean of the splits' outputs,
weighted by their softmax denominators.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.attention.softmax import INITIAL_MAX_SCORE, Softmax, add_split
from jaxspec_kernels.mosaic import Ref

LANES = 128  # A block has this many threads, or lanes, and each computes one value of a *span* of the output.
# Starting thousands of blocks takes longer than their work, so a block then takes several spans.
MIN_BLOCKS, MAX_LOADS = 512, 16


def join_splits(
    outputs: Float[Array, "splits rows dim"],
    log_totals: Float[Array, "splits rows copies"],
    dtype: Any,
    interpret: bool,
) -> Float[Array, "rows dim"]:
    """`log_totals` holds the log2 of each split's softmax denominator, repeated along its last axis."""
    splits, rows, dim = outputs.shape
    spans = rows * dim // LANES
    block_spans = math.gcd(spans, max(1, min(MAX_LOADS // splits, spans // MIN_BLOCKS)))

    def join_span(outputs_ref: Ref, log_totals_ref: Ref, first_value: Array) -> Array:
        first_row = lax.div(first_value, dim)

        def log_total(split: int) -> Array:
            """Gives each lane its row's value. A span covers two rows of 64 values, or else lies within one."""
            covered = range(pl.cdiv(LANES, dim))
            first, *second = (jnp.full(LANES, log_totals_ref[split, first_row + i, 0]) for i in covered)
            lane = plgpu.broadcasted_iota(jnp.int32, (LANES,), 0, layout=plgpu.Layout.WG_STRIDED((LANES,), 1))
            return jnp.where(lane < dim, first, *second) if second else first

        logs = [log_total(split) for split in range(splits)]
        values = [outputs_ref[split, pl.ds(first_value, LANES)] for split in range(splits)]
        joined = Softmax(*(jnp.full(LANES, value, jnp.float32) for value in (0, INITIAL_MAX_SCORE, 0)))
        for value, log in zip(values, logs, strict=True):
            joined = add_split(joined, value, log, spread=lambda x: x)
        return (joined.out * (1 / joined.total)).astype(dtype)

    def join_block(outputs_ref: Ref, log_totals_ref: Ref, out_ref: Ref) -> None:
        firsts = [(lax.axis_index("block") * block_spans + i) * LANES for i in range(block_spans)]
        mosaic.start_next_kernel(interpret)
        mosaic.await_inputs(interpret)
        results = [join_span(outputs_ref, log_totals_ref, first) for first in firsts]  # No load waits behind a store.
        for first, result in zip(firsts, results, strict=True):
            out_ref[pl.ds(first, LANES)] = result

    out_type = jax.ShapeDtypeStruct((rows * dim,), dtype)
    join = mosaic.kernel(join_block, "join", {"block": spans // block_spans}, interpret, out_type=out_type)
    return join(outputs.reshape(splits, -1), log_totals).reshape(rows, dim)
