"""What the Hopper kernels share. The interpreter lacks a few primitives, so the branches for it are here."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

Ref = Any
Product = tuple[Array | Ref, Ref]
ROWS = 64  # of a wgmma, and so of every matrix in registers
NARROWEST = 8  # columns of such a matrix


def lowered_once(function: Callable) -> Callable:
    """JAX would lower a kernel anew for every program, at a few tenths of a second each. Keywords are static."""

    @functools.cache
    def exported(tree: Any, types: tuple, **static: Any) -> Callable:
        flat = jax.jit(lambda *leaves: function(*tree.unflatten(leaves), **static))
        return jax.export.export(flat, platforms=["cuda"])(*types).call

    @functools.wraps(function)
    @jax.enable_x64(False)  # the kernels' indices have 32 bits
    def call(*arrays: Any, **static: Any) -> Any:
        arrays = jax.tree.map(lambda x: x.astype(jnp.int32) if x.dtype == jnp.int64 else x, arrays)
        if static["interpret"]:
            return jax.jit(functools.partial(function, **static))(*arrays)
        leaves, tree = jax.tree.flatten(arrays)
        return exported(tree, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves), **static)(*leaves)

    return call


def kernel(body: Callable[..., None], name: str, grid: dict[str, int], interpret: bool, **options: Any) -> Any:
    return plgpu.kernel(
        body,
        kernel_name=name,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        # The default semantics infer layouts by a search, which takes over ten seconds for attention.
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        **options,
    )


def await_inputs(interpret: bool) -> None:
    """A kernel may start while the one before it runs. Until this returns, it may touch nothing but weights."""
    if not interpret:
        plgpu.griddepcontrol_wait()


def start_next_kernel(interpret: bool) -> None:
    """A brief kernel calls this before it awaits its inputs, so that weights stream while it waits and runs."""
    if not interpret:
        plgpu.griddepcontrol_launch_dependents()


def side_by_side(tasks: Sequence[Callable[[], None]], interpret: bool) -> None:
    """Gives each task a warp of its own. Tasks may only start copies and wait."""
    if interpret:
        for task in tasks:
            task()
        return

    @plgpu.warp_map
    def _(warp: Array) -> None:
        for number, task in enumerate(tasks):
            pl.when(warp == number)(task)


def add_products(total: Array, products: Iterable[Product], interpret: bool) -> Array:
    """The tensor cores work on one product while an iterator makes the next."""
    if interpret:  # it has no wgmma from registers
        return sum((jnp.dot(a[...], b[...], preferred_element_type=jnp.float32) for a, b in products), total)

    def multiply(accumulator: Ref) -> None:
        for a, b in products:
            plgpu.wgmma(accumulator, a, b)

    return pl.run_state(multiply)(plgpu.ACC.init(total))


def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    tiling = (8, 128 // jnp.dtype(dtype).itemsize)
    transforms = plgpu.TilingTransform(tiling), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def zeros(columns: int, rows: int = ROWS) -> Array:
    return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), plgpu.Layout.WGMMA)


def index(columns: int, axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, columns), axis, layout=plgpu.Layout.WGMMA)


def across(per_row: Array, columns: int) -> Array:
    return lax.broadcast_in_dim(per_row, (ROWS, columns), [0])


def load(ref: Ref) -> Array:
    """A matrix, from memory of any layout."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)


def load_row(ref: Ref) -> Array:
    """A vector, as every row of a matrix."""
    row = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return lax.broadcast_in_dim(row, (ROWS, len(row)), [1])
