"""The L2 cache hint edits MLIR that a JAX release may change. These tests lower a one-copy kernel for CUDA."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import nvvm

from jaxspec_kernels import mosaic
from jaxspec_kernels.mosaic import copies

TILE = jax.ShapeDtypeStruct((64, 64), jnp.bfloat16)
COPY_CLASS = nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp


@pytest.fixture(autouse=True)
def forget_earlier_warnings():
    copies._warn_once.cache_clear()


def lower_kernel():
    """Returns whether each copy in the kernel has a cache hint, and the lowered program's text."""
    has_hint = []

    @plgpu.inline_mgpu()
    def record_copies(_):
        block = ir.InsertionPoint.current.block
        has_hint.extend(op.l2CacheHint is not None for op in block if isinstance(op, COPY_CLASS))

    def body(x_ref, out_ref, smem, barrier):
        copies.copy_evict_first(x_ref, smem, barrier, interpret=False)
        record_copies()
        plgpu.barrier_wait(barrier)
        out_ref[...] = mosaic.load(smem)

    scratch = [mosaic.swizzled(TILE.shape, TILE.dtype), plgpu.Barrier()]
    kernel = mosaic.kernel(body, "copy", {"block": 1}, interpret=False, out_type=TILE, scratch_types=scratch)
    return has_hint, jax.jit(kernel).trace(TILE).lower(lowering_platforms=("cuda",)).as_text()


def test_the_copy_has_the_hint_under_the_installed_jax(caplog):
    has_hint, text = lower_kernel()
    assert has_hint == [True]
    assert "L2::evict_first" in text
    assert "cache hint" not in caplog.text


def remove_the_class(monkeypatch):
    monkeypatch.delattr(nvvm, copies.COPY_OP_CLASS)


def look_for_another_operation(monkeypatch):
    monkeypatch.setattr(copies, "COPY_OP_CLASS", "CpAsyncBulkTensorPrefetchOp")


def remove_an_accessor(monkeypatch):
    monkeypatch.delattr(COPY_CLASS, "mbar")


def add_an_operand(monkeypatch):
    def emit(*operands, predicate, **_):
        COPY_CLASS(*operands, predicate=predicate, multicastMask=mgpu.c(1, ir.IntegerType.get_signless(16)))

    monkeypatch.setattr(nvvm, "cp_async_bulk_tensor_shared_cluster_global", emit)


def add_an_attribute(monkeypatch):
    def emit(*operands, predicate, **_):
        COPY_CLASS(*operands, predicate=predicate).attributes["new_option"] = ir.UnitAttr.get()

    monkeypatch.setattr(nvvm, "cp_async_bulk_tensor_shared_cluster_global", emit)


@pytest.mark.parametrize(
    ("change_jax", "cause"),
    [
        (remove_the_class, f"no attribute '{copies.COPY_OP_CLASS}'"),
        (look_for_another_operation, "Pallas emitted no"),
        (remove_an_accessor, "no attribute 'mbar'"),
        (add_an_operand, "would lose"),
        (add_an_attribute, "would lose"),
    ],
)
def test_unexpected_mlir_keeps_the_plain_copy_and_warns_once(change_jax, cause, monkeypatch, caplog):
    change_jax(monkeypatch)
    for _ in range(2):
        has_hint, text = lower_kernel()
        assert has_hint == [False]
        assert "L2::evict_first" not in text
    (warning,) = (message for message in caplog.messages if "cache hint" in message)
    assert cause in warning
