"""What FP8 weights add to a projection's loop. They are widened in registers, where wgmma takes only its rows."""

from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array

from jaxspec_kernels.mosaic import ROWS, Ref, load, swizzled

FP8_RUN = 128  # inputs that are widened at a time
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


def by_token(products: Array, parts: int, interpret: bool) -> Array:
    """From `[parts * features, parts * tokens]` to `[64, features]`: the sum of the diagonal's blocks, transposed."""
    features, tokens = (size // parts for size in products.shape)

    def through(smem: Ref) -> Array:
        if interpret:
            smem[: parts * tokens] = products.T
        else:
            smem.at[: parts * tokens].transpose((1, 0))[...] = plgpu.layout_cast(
                products, plgpu.Layout.WGMMA_TRANSPOSED
            )
        blocks = [load(smem.at[pl.ds(i * tokens, ROWS), pl.ds(i * features, features)]) for i in range(parts)]
        return sum(blocks[1:], blocks[0])

    return pl.run_scoped(through, swizzled(((parts - 1) * tokens + ROWS, parts * features), products.dtype))


def _widen_pair(pair: Any) -> Any:
    integer = ir.IntegerType.get_signless
    bits = llvm.inline_asm(integer(32), [mgpu.utils.bitcast(pair, integer(16))], PAIR, "=r,h")
    return mgpu.utils.bitcast(bits, ir.VectorType.get((2,), ir.BF16Type.get()))
