"""A projection with its norm, SwiGLU and residual in one Mosaic GPU kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.linear.operands import Norm, Projection
from jaxspec_kernels.linear.stream import block_tokens, multiply
from jaxspec_kernels.linear.tiling import choose_tiling
from jaxspec_kernels.mosaic import Ref
from jaxspec_kernels.mosaic.rows import load_rows, store_rows


@mosaic.lowered_once
def linear(
    x: Float[Array, "tokens inputs"],
    projection: Projection,
    norm: Norm | None,
    residual: Float[Array, "count outputs"] | None,
    *,
    count: int,
    gated: bool,
    dtype: Any,
    skip: int,
    interpret: bool,
) -> Float[Array, "count outputs"]:
    """Only the first `count` tokens are real."""
    runs = 2 if gated else 1
    outputs = len(projection.weight) // runs - skip
    widths = [n for n in range(16, 257, 8) if outputs % n == 0]
    tiling = choose_tiling(len(x), runs * outputs, projection.weight, runs, widths, has_norm=norm is not None)

    def project_block(x_ref: Ref, projection: Projection, norm: Any, residual_ref: Ref, out_ref: Ref) -> None:
        tokens, first = block_tokens(tiling), lax.axis_index("features") * tiling.features

        def meanwhile() -> Array | None:
            mosaic.start_next_kernel(interpret)
            return None if residual is None else load_rows(residual_ref, tokens, first, tiling.features, interpret)

        firsts = [skip + first + run * (skip + outputs) for run in range(runs)]
        (y, *up), added = multiply(x_ref, projection, norm, tiling, firsts, interpret, meanwhile)
        y = y / (1 + jnp.exp(-y)) * up[0] if gated else y
        store_rows(out_ref, tokens, first, y if added is None else y + added.astype(y.dtype), interpret)

    grid = {"features": outputs // tiling.features, "tokens": len(x) // tiling.tokens}
    out_type = jax.ShapeDtypeStruct((count, outputs), dtype)
    return mosaic.kernel(project_block, "linear", grid, interpret, out_type=out_type)(x, projection, norm, residual)
