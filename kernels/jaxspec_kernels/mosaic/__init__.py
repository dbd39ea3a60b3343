"""Helpers for writing Hopper kernels in Mosaic GPU, the Pallas backend for NVIDIA GPUs.

This is the only package that touches MLIR, the compiler's intermediate code. It also works round the primitives that
Pallas's CPU interpreter lacks, which is why many functions take `interpret`.

The kernels use these terms:

- A *multiprocessor* is one of the GPU's cores. An H100 or H200 has 132.
- A *block* is one instance of a kernel's body. It runs on one multiprocessor, usually as a single group.
- A *group* is 128 threads, in four *warps* of 32.
- *Global memory* (`gmem`) holds ordinary JAX arrays. All multiprocessors read it through the *L2* cache.
- *Shared memory* (`smem`) is a multiprocessor's fast scratch space. Its blocks divide 227 KiB between them.
- Arrays inside a kernel live in *registers*. An array's *layout* says which thread holds which element.
- *TMA* is the hardware unit that copies from global to shared memory while the threads do other work. A block waits
  on a *barrier* to learn that its copies have arrived.
- A *stage* is one of several buffers in shared memory that a loop uses in rotation. While the block computes on one
  stage, TMA fills the others.
- *wgmma* is Hopper's matrix multiplication instruction. Its left operand has 64 rows and is in registers or shared
  memory. Its right operand must be in shared memory. It adds the product to a float32 matrix in registers.
- A *swizzle* permutes the bytes of a buffer in shared memory, so that threads which read it at the same time use
  different memory banks. Indexing is not affected.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

Ref = Any  # A Pallas reference to an array in global or shared memory, or to a barrier.
Product = tuple[Array | Ref, Ref]  # The left and right operands of one wgmma.
ROWS = 64  # The number of rows that one wgmma computes, and so the height of a matrix in registers.
MIN_COLUMNS = 8  # The smallest number of columns that a matrix in registers can have.


def lowered_once(function: Callable) -> Callable:
    """Lowers `function` once for each set of shapes, and reuses the result in every program that calls it.

    JAX would otherwise lower a kernel again for each program, which takes a few tenths of a second. Positional
    arguments are pytrees of arrays. Keyword arguments are static, and must include `interpret`.
    """

    @functools.cache
    def exported(tree: Any, types: tuple, **static: Any) -> Callable:
        flat = jax.jit(lambda *leaves: function(*tree.unflatten(leaves), **static))
        return jax.export.export(flat, platforms=["cuda"])(*types).call

    @functools.wraps(function)
    @jax.enable_x64(False)  # The kernels compute their indices in 32 bits.
    def call(*arrays: Any, **static: Any) -> Any:
        arrays = jax.tree.map(lambda x: x.astype(jnp.int32) if x.dtype == jnp.int64 else x, arrays)
        if static["interpret"]:
            return jax.jit(functools.partial(function, **static))(*arrays)
        leaves, tree = jax.tree.flatten(arrays)
        return exported(tree, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves), **static)(*leaves)

    return call


def kernel(
    body: Callable[..., None], name: str, grid: dict[str, int], interpret: bool, groups: int = 1, **options: Any
) -> Any:
    """Makes a kernel that runs `body` once for each group. `grid` maps each axis's name to its number of blocks."""
    options |= {"num_threads": groups, "thread_name": "group"} if groups > 1 else {}
    return plgpu.kernel(
        body,
        kernel_name=name,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        # Lane semantics use the layouts as written. The default searches for them, which takes over 10 s for attention.
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        **options,
    )


def group_index(groups: int) -> Any:
    return lax.axis_index("group") if groups > 1 else 0


def with_scratch(body: Callable, groups: int, **scratch: Any) -> Any:
    """Calls `body` with shared memory and barriers. Each group gets its own memory, and all get the same barriers."""
    if groups == 1:
        return pl.run_scoped(body, **scratch)
    memories = {name: spec for name, spec in scratch.items() if not isinstance(spec, plgpu.Barrier)}
    stacked = {name: plgpu.SMEM((groups, *x.shape), x.dtype, transforms=x.transforms) for name, x in memories.items()}

    def with_own_memory(**refs: Ref) -> Any:
        return body(**refs | {name: refs[name].at[group_index(groups)] for name in memories})

    return pl.run_scoped(with_own_memory, collective_axes="group", **scratch | stacked)


def await_inputs(interpret: bool) -> None:
    """Waits until the previous kernel has finished and its writes are visible.

    A kernel can start while the previous one still runs. Until this returns it may only read weights, because no kernel
    writes those.
    """
    if not interpret:
        plgpu.griddepcontrol_wait()


def start_next_kernel(interpret: bool) -> None:
    """Allows the next kernel to start before this one ends. CUDA calls this programmatic dependent launch.

    A short kernel calls this before `await_inputs`, so that the next kernel can load weights while this one waits and
    runs.
    """
    if not interpret:
        plgpu.griddepcontrol_launch_dependents()


def run_on_separate_warps(tasks: Sequence[Callable[[], None]], interpret: bool) -> None:
    """Runs the tasks concurrently, one on each warp.

    A task may only start copies and wait, because arithmetic on arrays needs all four warps.
    """
    if interpret:
        for task in tasks:
            task()
        return

    @plgpu.warp_map
    def _(warp: Array) -> None:
        for number, task in enumerate(tasks):
            pl.when(warp == number)(task)


def add_products(total: Array, products: Iterable[Product], interpret: bool) -> Array:
    """Returns `total` plus the matrix product of each pair.

    wgmma is asynchronous. If `products` is a generator, it prepares the next pair while the last one is multiplied.
    """
    if interpret:  # The interpreter has no wgmma with an operand in registers.
        return sum((jnp.dot(a[...], b[...], preferred_element_type=jnp.float32) for a, b in products), total)

    def multiply(accumulator: Ref) -> None:
        for a, b in products:
            plgpu.wgmma(accumulator, a, b)

    return pl.run_state(multiply)(plgpu.ACC.init(total))


def swizzled(shape: tuple[int, ...], dtype: Any, slice_columns: int | None = None) -> Any:
    """Describes a buffer in shared memory with the tiling and swizzle that wgmma needs of its operands."""
    item_bytes = jnp.dtype(dtype).itemsize
    swizzle = min(128, (slice_columns or shape[-1]) * item_bytes)
    transforms = plgpu.TilingTransform((8, swizzle // item_bytes)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def zeros(columns: int, rows: int = ROWS) -> Array:
    return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), plgpu.Layout.WGMMA)


def iota(columns: int, axis: int) -> Array:
    """A matrix in which each element is its own row number (axis 0) or column number (axis 1)."""
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, columns), axis, layout=plgpu.Layout.WGMMA)


def broadcast_columns(per_row: Array, columns: int) -> Array:
    """Makes a matrix by repeating each row's value in every column."""
    return lax.broadcast_in_dim(per_row, (ROWS, columns), [0])


def select(condition: Array, a: Array, b: Array) -> Array:
    """Chooses one of two arrays by a scalar condition."""
    return jnp.where(jnp.broadcast_to(condition, a.shape), a, b)


def load(ref: Ref) -> Array:
    """Loads a matrix into registers, even from memory whose layout does not allow the fastest kind of load."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)


def store_transposed(ref: Ref, matrix: Array, interpret: bool) -> None:
    if interpret:
        ref[...] = matrix.astype(ref.dtype).T
    else:
        ref.transpose((1, 0))[...] = plgpu.layout_cast(matrix.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)


def load_vector(ref: Ref) -> Array:
    """Loads a vector and repeats it as every row of a matrix."""
    row = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return lax.broadcast_in_dim(row, (ROWS, len(row)), [1])
