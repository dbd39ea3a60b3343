"""RMSNorm inside a projection's main loop.

The root mean square of a token is only known once the loop has seen all of its inputs. It is one number for each token,
so the division can follow the matrix product. The loop multiplies each stage's inputs by the gain and sums their
squares, and the product is divided at the end.
"""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.linear.operands import Norm
from jaxspec_kernels.mosaic import ROWS, Ref

# Each token has this many partial sums of squares, and input i is added to sum i % 64. The order of the additions
# therefore does not depend on the size of a stage.
PARTIAL_SUMS = 64
Squares = Float[Array, "tokens partial_sums"]

# This layout divides as few as eight tokens among all 128 threads. In wgmma's layout, eight tokens would fill only
# an eighth of the matrix, and the rest of the work would be wasted.
_DENSE_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((8, PARTIAL_SUMS), (2, PARTIAL_SUMS), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def zero_squares(tokens: int) -> Squares:
    return plgpu.layout_cast(jnp.zeros((tokens, PARTIAL_SUMS), jnp.float32), _DENSE_LAYOUT)


def apply_gain(x_smem: Ref, gain_smem: Ref, adds_one: bool, squares: Squares) -> Squares:
    """`times_gain` for a stage's tokens, in place."""
    squares = times_gain(x_smem, gain_smem, x_smem, adds_one, squares)
    plgpu.commit_smem()  # This makes the write visible to wgmma.
    return squares


def times_gain(x_ref: Ref, gain_ref: Ref, out_ref: Ref, adds_one: bool, squares: Squares) -> Squares:
    """Writes the tokens times the gain to `out_ref`. Returns `squares` plus the squares of the tokens."""
    x = plgpu.load(x_ref, layout=_DENSE_LAYOUT, optimized=False)
    gain = plgpu.load(gain_ref, layout=_DENSE_LAYOUT.reduce(0), optimized=False)
    gain = 1 + gain.astype(jnp.float32) if adds_one else gain
    gains = plgpu.layout_cast(lax.broadcast_in_dim(gain, x.shape, [1]), _DENSE_LAYOUT)
    out_ref[...] = (x.astype(gains.dtype) * gains).astype(x.dtype)
    for first in range(0, x.shape[1], PARTIAL_SUMS):
        piece = x[:, first : first + PARTIAL_SUMS].astype(jnp.float32)
        squares += piece * piece
    return squares


def load_gain(norm: Norm, first: int, columns: int) -> Float[Array, "64 columns"]:
    """Some of the factors that a norm multiplies by, in float32, as every row of a matrix."""
    gain = mosaic.load_vector(norm.gain.at[pl.ds(first, columns)]).astype(jnp.float32)
    return 1 + gain if norm.adds_one else gain


def divide_by_rms(total: Float[Array, "64 width"], squares: Squares, inputs: int, eps: float, groups: int) -> Array:
    """Divides each token's row of the product by the root mean square of that token's inputs."""

    def to_wgmma_layout(smem: Ref) -> Array:
        smem[: len(squares)] = squares
        return mosaic.load(smem)

    sums = mosaic.with_scratch(to_wgmma_layout, groups, smem=mosaic.swizzled((ROWS, PARTIAL_SUMS), squares.dtype)).sum(
        axis=1
    )
    return total * mosaic.broadcast_columns(lax.rsqrt(sums / inputs + eps), total.shape[1])
