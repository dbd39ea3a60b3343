"""A projection with its norm, SwiGLU and residual in one Mosaic GPU kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.linear.operands import Norm, Projection
from jaxspec_kernels.linear.stream import block_tokens, by_product, multiply
from jaxspec_kernels.linear.tiling import choose_tiling
from jaxspec_kernels.mosaic import ROWS, Ref


@mosaic.lowered_once
def linear(
    x: Float[Array, "tokens inputs"],
    projection: Projection,
    norm: Norm | None,
    residual: Float[Array, "tokens outputs"] | None,
    *,
    gated: bool,
    dtype: Any,
    skip: int,
    interpret: bool,
) -> Float[Array, "tokens outputs"]:
    runs = 2 if gated else 1
    outputs = len(projection.weight) // runs - skip
    widths = [n for n in range(16, 257, 8) if outputs % n == 0]
    extras = {"has_norm": norm is not None, "has_residual": residual is not None}
    tiling = choose_tiling(len(x), runs * outputs, projection.weight, runs, widths, **extras)

    def project_block(x_ref: Ref, projection: Projection, norm: Any, residual_ref: Ref, out_ref: Ref) -> None:
        first = lax.axis_index("features") * tiling.features
        block = block_tokens(tiling), pl.ds(first, tiling.features)
        staging = plgpu.SMEM((ROWS, tiling.features), dtype)

        def project(residual_smem: Ref = None, arrived: Ref = None) -> Array:
            def meanwhile() -> None:
                mosaic.start_next_kernel(interpret)
                if residual_ref is not None:
                    plgpu.copy_gmem_to_smem(residual_ref.at[block], residual_smem.at[: tiling.tokens], arrived)

            firsts = [skip + first + run * (skip + outputs) for run in range(runs)]
            (y, *up), _ = multiply(x_ref, projection, norm, tiling, firsts, interpret, meanwhile)
            y = y / (1 + jnp.exp(-y)) * up[0] if gated else y
            if residual_ref is not None:
                plgpu.barrier_wait(arrived)
                y += mosaic.load(residual_smem).astype(y.dtype)
            return y.astype(dtype)

        y = project() if residual_ref is None else pl.run_scoped(project, staging, plgpu.Barrier())

        @functools.partial(pl.run_scoped, out_smem=staging)  # in the pipeline's memory, which is free by now
        def _(out_smem: Ref) -> None:
            out_smem[...] = y
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(out_smem.at[: tiling.tokens], out_ref.at[block])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    grid = {"features": outputs // tiling.features, "tokens": len(x) // tiling.tokens}
    out_type = jax.ShapeDtypeStruct((len(x), outputs), dtype)
    project = mosaic.kernel(project_block, "linear", grid, interpret, out_type=out_type)
    return project(x, projection, by_product(norm, projection, tiling), residual)
