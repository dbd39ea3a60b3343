"""A large and a small projection of the same normed tokens, in one Mosaic GPU kernel.

By itself the small one would keep a few multiprocessors busy for half as long as the large one keeps all of them.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.linear.operands import Norm, Projection
from jaxspec_kernels.linear.stream import block_tokens, multiply
from jaxspec_kernels.linear.tiling import Tiling, choose_tiling
from jaxspec_kernels.mosaic import Ref
from jaxspec_kernels.mosaic.rows import store_rows

SMALL_FEATURES, SMALL_STAGES = 32, 3


@mosaic.lowered_once
def linear_pair(
    x: Float[Array, "tokens inputs"], large: Projection, small: Projection, norm: Norm, *, interpret: bool
) -> tuple[Float[Array, "tokens large"], Float[Array, "tokens small"]]:
    """The small projection's outputs are float32."""
    widths = [n for n in range(16, 257, 8) if len(large.weight) % n == 0]
    large_tiling = choose_tiling(len(x), len(large.weight), large, 1, widths, has_norm=True, is_invariant=True)
    # Every block gets the shared memory of the greedier kind, so the small one's stages must not be the larger.
    stage_inputs = math.gcd(large_tiling.stage_inputs, 256)
    stages = min(SMALL_STAGES, x.shape[1] // stage_inputs)
    small_tiling = Tiling(large_tiling.tokens, SMALL_FEATURES, stage_inputs, stages, parts=1, groups=1)
    small_blocks = len(small.weight) // SMALL_FEATURES

    def project_block(x_ref: Ref, large: Projection, small: Projection, norm: Norm, *out_refs: Ref) -> None:
        def project(projection: Projection, tiling: Tiling, index: Array, out_ref: Ref) -> None:
            first, start_next = index * tiling.features, functools.partial(mosaic.start_next_kernel, interpret)
            (y,), _ = multiply(x_ref, projection, norm, tiling, [first], interpret, start_next)
            store_rows(out_ref, block_tokens(tiling), first, y, interpret)

        block = lax.axis_index("features")
        pl.when(block >= small_blocks)(lambda: project(large, large_tiling, block - small_blocks, out_refs[0]))
        pl.when(block < small_blocks)(lambda: project(small, small_tiling, block, out_refs[1]))

    blocks = small_blocks + len(large.weight) // large_tiling.features
    grid = {"features": blocks, "tokens": len(x) // large_tiling.tokens}
    out_type = [
        jax.ShapeDtypeStruct((len(x), len(projection.weight)), dtype)
        for projection, dtype in [(large, x.dtype), (small, jnp.float32)]
    ]
    return tuple(mosaic.kernel(project_block, "pair", grid, interpret, out_type=out_type)(x, large, small, norm))
