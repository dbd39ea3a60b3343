"""Converts FP8 weights to bfloat16 in registers."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array

from jaxspec_kernels.mosaic import Ref, load

# This GPU assembly (PTX) converts two FP8 values. It sign-extends each byte to 16 bits, then shifts and masks it so
# that its sign, exponent and mantissa land in the same fields of a bfloat16.
WIDEN_PAIR_PTX = "cvt.u32.u16 $0, $1; prmt.b32 $0, $0, 0, 0x9180; shl.b32 $0, $0, 4; and.b32 $0, $0, 0x87f087f0;"
# bfloat16 biases its exponent by 127 and FP8 (E4M3) by 7, so the moved bits are too small by this power of two.
EXPONENT_BIAS_DIFFERENCE = 127 - 7


def widen(fp8_smem: Ref, row_scales: Array | None, interpret: bool) -> Array:
    """Loads a matrix of FP8 weights as bfloat16, and multiplies each row by its scale, which must be under 256.

    It shifts and masks the bits, because Hopper's conversion takes three steps and is slower than reading the weights.
    """
    layout = plgpu.Layout.WGMMA
    factor: Any = 1.0 if interpret else 2.0**EXPONENT_BIAS_DIFFERENCE
    if row_scales is not None:  # The moved bits need a multiplication anyway, so the scale costs nothing.
        factors = (row_scales * factor).astype(jnp.bfloat16)
        factor = plgpu.layout_cast(lax.broadcast_in_dim(factors, fp8_smem.shape, [0]), layout)
    if interpret:
        return fp8_smem[...].astype(jnp.bfloat16) * factor

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(fp8_smem.shape, jnp.bfloat16, layout))
    def move_bits(_: Any, fp8: Any) -> Any:
        registers = fp8.registers.copy()
        registers.flat = [_widen_pair(register) for register in fp8.registers.flat]
        return mgpu.FragmentedArray(_registers=registers, _layout=fp8.layout, _is_signed=None)

    return move_bits(load(fp8_smem)) * factor


def _widen_pair(pair: Any) -> Any:
    integer = ir.IntegerType.get_signless
    bits = llvm.inline_asm(integer(32), [mgpu.utils.bitcast(pair, integer(16))], WIDEN_PAIR_PTX, "=r,h")
    return mgpu.utils.bitcast(bits, ir.VectorType.get((2,), ir.BF16Type.get()))
