"""The parts of a projection's main loop that only FP8 weights need.

The weights are widened to bfloat16 in registers, and wgmma takes only its left operand from registers. So the loop
computes `weight @ x.T`, and the result must be transposed afterwards.
"""

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxspec_kernels.mosaic import ROWS, Ref, load, swizzled

INPUTS_PER_WIDENING = 128  # A stage's weights are widened and multiplied in slices of this many inputs.


def to_token_rows(products: Array, parts: int, interpret: bool) -> Array:
    """Turns the loop's result, `[parts * features, parts * tokens]`, into `[64, features]` with a row for each token.

    The result pairs every part of the weight with every part of the tokens. Only the submatrices on its diagonal pair
    matching inputs, so those are added up and the others are ignored.
    """
    features, tokens = (size // parts for size in products.shape)

    def transpose_and_sum(smem: Ref) -> Array:
        if interpret:
            smem[: parts * tokens] = products.T
        else:
            smem.at[: parts * tokens].transpose((1, 0))[...] = plgpu.layout_cast(
                products, plgpu.Layout.WGMMA_TRANSPOSED
            )
        diagonal = [load(smem.at[pl.ds(i * tokens, ROWS), pl.ds(i * features, features)]) for i in range(parts)]
        return sum(diagonal[1:], diagonal[0])

    return pl.run_scoped(transpose_and_sum, swizzled(((parts - 1) * tokens + ROWS, parts * features), products.dtype))
