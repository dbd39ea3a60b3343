"""Converts FP8 weights to bfloat16 in registers."""

from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array

from jaxspec_kernels.mosaic import Ref, load

# Each of two bytes is sign-extended to 16 bits, then shifted and masked into a bfloat16's sign, exponent and mantissa.
PAIR = "cvt.u32.u16 $0, $1; prmt.b32 $0, $0, 0, 0x9180; shl.b32 $0, $0, 4; and.b32 $0, $0, 0x87f087f0;"
BIAS_GAP = 127 - 7  # between the two formats' exponents


def widen(fp8_smem: Ref, interpret: bool) -> Array:
    """By moving bits. Hopper's own conversion takes three steps, and cannot keep up with memory."""
    if interpret:
        return fp8_smem[...].astype(jnp.bfloat16)
    layout = plgpu.Layout.WGMMA

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(fp8_smem.shape, jnp.bfloat16, layout))
    def move_bits(_: Any, narrow: Any) -> Any:
        registers = narrow.registers.copy()
        registers.flat = [_widen_pair(register) for register in narrow.registers.flat]
        return mgpu.FragmentedArray(_registers=registers, _layout=narrow.layout, _is_signed=None)

    return move_bits(load(fp8_smem)) * 2.0**BIAS_GAP


def _widen_pair(pair: Any) -> Any:
    integer = ir.IntegerType.get_signless
    bits = llvm.inline_asm(integer(32), [mgpu.utils.bitcast(pair, integer(16))], PAIR, "=r,h")
    return mgpu.utils.bitcast(bits, ir.VectorType.get((2,), ir.BF16Type.get()))
