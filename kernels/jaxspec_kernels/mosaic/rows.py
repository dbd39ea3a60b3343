"""Moves a matrix between registers and scattered rows of an array. Pallas has no such access on Hopper.

A short kernel saves most of a microsecond over going through shared memory.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array, Int

from jaxspec_kernels import mosaic
from jaxspec_kernels.mosaic import NARROWEST, ROWS, Ref

RowNumbers = Int[Array, "64 8"]  # the array's row for each of the matrix's, repeated across the narrowest matrix

_MATRIX = plgpu.Layout.WGMMA


def load_rows(ref: Ref, rows: RowNumbers, first: Any, columns: int, interpret: bool) -> Array:
    """`ref[rows, first : first + columns]`. Rows past the end repeat the last."""
    rows = jnp.minimum(rows, ref.shape[0] - 1)
    if interpret:
        return ref[:, pl.ds(first, columns)][rows[:, 0]]

    result = plgpu.ShapeDtypeStruct((ROWS, columns), ref.dtype, _MATRIX)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _MATRIX, _MATRIX), return_type=result)
    def gather(_: Any, memref: Any, rows: Any, firsts: Any) -> Any:
        element = memref.type.element_type
        signed = mgpu.utils.is_signed(ref.dtype)
        matrix = mgpu.FragmentedArray.splat(mgpu.c(0, element), result.shape, rows.layout, is_signed=signed)
        for register, indices in _places(rows, firsts, columns):
            matrix.registers.flat[register] = vector.load(ir.VectorType.get((2,), element), memref, indices)
        return matrix

    return gather(ref, rows, mosaic.index(NARROWEST, 1) + first)


def store_rows(ref: Ref, rows: RowNumbers, first: Any, matrix: Array, interpret: bool) -> None:
    """Undoes `load_rows`. Rows past the end are dropped."""
    matrix, columns = matrix.astype(ref.dtype), matrix.shape[1]
    if interpret:
        span = pl.ds(first, columns)
        ref[:, span] = ref[:, span].at[rows[:, 0]].set(matrix, mode="drop")
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _MATRIX, _MATRIX, _MATRIX))
    def scatter(_: Any, memref: Any, rows: Any, firsts: Any, matrix: Any) -> None:
        for register, (row, column) in _places(rows, firsts, columns):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, row, mgpu.c(ref.shape[0], row.type))):
                vector.store(matrix.registers.flat[register], memref, [row, column])

    scatter(ref, rows, mosaic.index(NARROWEST, 1) + first, matrix)


def _places(rows: Any, firsts: Any, columns: int) -> Iterator[tuple[int, list[Any]]]:
    """Each of a thread's registers, with its row and column. They hold pairs, and alternate between two rows."""
    index = ir.IndexType.get()
    for half in range(2):
        row, first = (arith.index_cast(index, vector.extract(x.registers.flat[half], [], [0])) for x in (rows, firsts))
        for group in range(columns // NARROWEST):
            yield 2 * group + half, [row, arith.addi(first, mgpu.c(group * NARROWEST, index))]
