"""The part of an RMSNorm that comes before `tiled.py`'s product, as a Mosaic GPU kernel of its own.

Many blocks of that product read each token, and would each repeat this work. The arithmetic is that of `norm.py`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.linear.norm import divide_by_rms, times_gain, zero_squares
from jaxspec_kernels.linear.operands import Norm
from jaxspec_kernels.mosaic import MIN_COLUMNS, Ref
from jaxspec_kernels.mosaic.rows import store_rows

BLOCK_TOKENS, MAX_SLICE = 8, 2048


@mosaic.lowered_once
def split_norm(
    x: Float[Array, "tokens inputs"], norm: Norm, *, interpret: bool
) -> tuple[Float[Array, "tokens inputs"], Float[Array, "tokens copies"]]:
    """Returns the tokens times the gain, and the inverse of each one's root mean square."""
    count, inputs = x.shape
    size = math.gcd(inputs, MAX_SLICE)

    def norm_block(x_ref: Ref, norm: Any, gained_ref: Ref, factors_ref: Ref) -> None:
        tokens = pl.ds(lax.axis_index("tokens") * BLOCK_TOKENS, BLOCK_TOKENS)
        mosaic.start_next_kernel(interpret)
        mosaic.await_inputs(interpret)

        def add_slice(index: Array, squares: Array) -> Array:
            columns = pl.ds(index * size, size)
            return times_gain(
                x_ref.at[tokens, columns], norm.gain.at[columns], gained_ref.at[tokens, columns], norm.adds_one, squares
            )

        squares = lax.fori_loop(0, inputs // size, add_slice, zero_squares(BLOCK_TOKENS))
        factors = divide_by_rms(mosaic.zeros(MIN_COLUMNS) + 1, squares, inputs, norm.eps, groups=1)
        store_rows(factors_ref.at[tokens], mosaic.iota(MIN_COLUMNS, 0), 0, factors, interpret)

    out_type = jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct((count, MIN_COLUMNS), jnp.float32)
    return mosaic.kernel(norm_block, "gain", {"tokens": count // BLOCK_TOKENS}, interpret, out_type=out_type)(x, norm)
