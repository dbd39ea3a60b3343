"""What FP8 weights add to a projection's loop. They are widened in registers, where wgmma takes only its rows."""

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxspec_kernels.mosaic import ROWS, Ref, load, swizzled

FP8_RUN = 128  # inputs that are widened at a time


def by_token(products: Array, parts: int, interpret: bool) -> Array:
    """From `[parts * features, parts * tokens]` to `[64, features]`: the sum of the diagonal's blocks, transposed."""
    features, tokens = (size // parts for size in products.shape)

    def through(smem: Ref) -> Array:
        if interpret:
            smem[: parts * tokens] = products.T
        else:
            smem.at[: parts * tokens].transpose((1, 0))[...] = plgpu.layout_cast(
                products, plgpu.Layout.WGMMA_TRANSPOSED
            )
        blocks = [load(smem.at[pl.ds(i * tokens, ROWS), pl.ds(i * features, features)]) for i in range(parts)]
        return sum(blocks[1:], blocks[0])

    return pl.run_scoped(through, swizzled(((parts - 1) * tokens + ROWS, parts * features), products.dtype))
