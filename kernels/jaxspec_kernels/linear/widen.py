"""From FP8 to bfloat16 by moving bits. Hopper's own conversion takes three steps, and cannot keep up with memory."""

from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array

from jaxspec_kernels.mosaic import Ref

# Each of two bytes is sign-extended to 16 bits, then shifted and masked into a bfloat16's sign, exponent and mantissa.
PAIR = "prmt.b32 ${0}, ${1}, 0, {2}; shl.b32 ${0}, ${0}, 4; and.b32 ${0}, ${0}, 0x87f087f0;"
BIAS_GAP = 127 - 7  # between the two formats' exponents


def widen(fp8_smem: Ref, interpret: bool) -> Array:
    if interpret:
        return fp8_smem[...].astype(jnp.bfloat16)
    layout = plgpu.Layout.SMEM_GMEM_COPY(fp8_smem.shape, jnp.bfloat16, 128)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(fp8_smem.shape, jnp.bfloat16, layout))
    def move_bits(_: Any, narrow: Any) -> Any:
        registers = narrow.registers.copy()
        registers.flat = [_widen_eight(register) for register in narrow.registers.flat]
        return mgpu.FragmentedArray(_registers=registers, _layout=narrow.layout, _is_signed=None)

    return move_bits(plgpu.load(fp8_smem, layout=layout)) * 2.0**BIAS_GAP


def _widen_eight(vector: Any) -> Any:
    word, pair = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), ir.BF16Type.get())
    words = [mgpu.utils.bitcast(mgpu.utils.vector_slice(vector, slice(i, i + 4)), word) for i in (0, 4)]
    pairs = [llvm.inline_asm(word, [w], PAIR.format(0, 1, bytes), "=r,r") for w in words for bytes in (0x9180, 0xB3A2)]
    return mgpu.utils.vector_concat([mgpu.utils.bitcast(bits, pair) for bits in pairs])
