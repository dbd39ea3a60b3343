"""Copies that tell L2 not to keep their data for long. Pallas has no such option.

Weights and pages would otherwise push all else out of L2 in every layer. Blocks that read a page at about the same
time, as in prefill, lose nothing by it.
"""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxlib.mlir.dialects.nvvm import CpAsyncBulkTensorGlobalToSharedClusterOp as TileCopy

from jaxspec_kernels.mosaic import Ref

EVICT_FIRST = "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;"


def copy_once(source: Ref, destination: Ref, ready: Ref, interpret: bool) -> None:
    """`copy_gmem_to_smem` of a tile that L2 should evict before anything else. `destination` must be swizzled."""

    @plgpu.inline_mgpu()
    def add_policy_to_last_copy(_: Any) -> None:
        *_, copy = (op for op in ir.InsertionPoint.current.block if isinstance(op, TileCopy))
        with ir.InsertionPoint(copy):
            policy = llvm.inline_asm(ir.IntegerType.get_signless(64), [], EVICT_FIRST, "=l")
            operands = copy.dstMem, copy.tmaDescriptor, list(copy.coordinates), copy.mbar
            TileCopy(*operands, im2colOffsets=[], l2CacheHint=policy, predicate=copy.predicate)
        copy.erase()

    plgpu.copy_gmem_to_smem(source, destination, ready)
    if not interpret:
        add_policy_to_last_copy()
