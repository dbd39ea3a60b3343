"""The parts of a projection's main loop that only FP8 weights need.

The weights are widened to bfloat16 in registers, and wgmma takes only its left operand from registers. So the loop
computes `weight @ x.T`, and the result must be transposed afterwards.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxspec_kernels.mosaic import ROWS, Ref, load, store_transposed, swizzled, with_scratch

INPUTS_PER_WIDENING = 128  # A stage's weights are widened and multiplied in slices of this many inputs.


def spread_over_rows(scales: Sequence[Array], rows_each: int) -> Array:
    """A vector with a number for each weight row of a stage, in which each scalar covers `rows_each` rows in turn."""
    rows, layout = len(scales) * rows_each, plgpu.Layout.WGMMA.reduce(1)
    row = plgpu.broadcasted_iota(jnp.int32, (rows,), 0, layout=layout)
    spread = plgpu.layout_cast(jnp.full(rows, scales[0]), layout)
    for i in range(1, len(scales)):
        spread = jnp.where(row < i * rows_each, spread, scales[i])
    return spread


def to_token_rows(products: Array, parts: int, groups: int, interpret: bool) -> Array:
    """Turns the loop's result, `[parts * features, parts * tokens]`, into `[64, features]` with a row for each token.

    The result pairs every part of the weight with every part of the tokens. Only the submatrices on its diagonal pair
    matching inputs, so those are added up and the others are ignored.
    """
    features, tokens = (size // parts for size in products.shape)

    def transpose_and_sum(smem: Ref) -> Array:
        store_transposed(smem.at[: parts * tokens], products, interpret)
        diagonal = [load(smem.at[pl.ds(i * tokens, ROWS), pl.ds(i * features, features)]) for i in range(parts)]
        return sum(diagonal[1:], diagonal[0])

    shape = (parts - 1) * tokens + ROWS, parts * features
    return with_scratch(transpose_and_sum, groups, smem=swizzled(shape, products.dtype, slice_columns=features))
