"""Copies to shared memory that ask the L2 cache to evict their data first.

Weights and KV pages are read once in a step. Without the hint they would push everything else out of L2 in every
layer, including the activations that the next kernel needs. Blocks that read the same page at about the same time, as
in prefill, still find it in L2.

Pallas has no option for the hint, so it is added by editing the MLIR that Pallas has just emitted. That MLIR is not a
stable interface. The hint only affects speed, so if the edit fails, the plain copy stays and a warning is logged.
"""

import contextlib
import functools
import logging
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, nvvm

from jaxspec_kernels.mosaic import Ref

logger = logging.getLogger("jaxspec")

COPY_OP_CLASS = "CpAsyncBulkTensorGlobalToSharedClusterOp"  # The TMA copy in MLIR's nvvm dialect.
EVICT_FIRST_PTX = "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;"


def copy_evict_first(source: Ref, destination: Ref, barrier: Ref, interpret: bool) -> None:
    """`plgpu.copy_gmem_to_smem` with the cache hint.

    `destination` must be swizzled, because Pallas may use another instruction to copy into plain memory.
    """

    @plgpu.inline_mgpu()
    def add_hint(_: Any) -> None:
        try:
            _add_hint_to_last_copy()
        except Exception as error:  # A new JAX can break the edit in any way.
            _warn_once(f"{type(error).__name__}: {error}")

    plgpu.copy_gmem_to_smem(source, destination, barrier)
    if not interpret:
        add_hint()


def _add_hint_to_last_copy() -> None:
    """Replaces the copy that was just emitted by one with the hint. If this raises, the MLIR is unchanged."""
    copy_class = getattr(nvvm, COPY_OP_CLASS)
    copies = [op for op in ir.InsertionPoint.current.block if isinstance(op, copy_class)]
    if not copies:
        raise LookupError(f"Pallas emitted no {COPY_OP_CLASS}")
    plain = copies[-1]
    with ir.InsertionPoint(plain), contextlib.ExitStack() as undo:
        policy = llvm.inline_asm(ir.IntegerType.get_signless(64), [], EVICT_FIRST_PTX, "=l")
        undo.callback(policy.owner.erase)
        operands = plain.dstMem, plain.tmaDescriptor, list(plain.coordinates), plain.mbar
        hinted = copy_class(*operands, im2colOffsets=[], l2CacheHint=policy, predicate=plain.predicate)
        undo.callback(hinted.erase)
        if len(hinted.operands) != len(plain.operands) + 1 or _attributes(hinted) != _attributes(plain):
            raise ValueError("the copy has operands or attributes that its replacement would lose")
        undo.pop_all()
    plain.erase()


def _attributes(op: Any) -> dict[str, Any]:
    """An operation's attributes, apart from the one that counts its operands."""
    return {name: op.attributes[name] for name in op.attributes if name != "operandSegmentSizes"}


@functools.cache
def _warn_once(cause: str) -> None:
    logger.warning("The GPU kernels cannot set their L2 cache hint under this JAX, so they may be slower (%s).", cause)
