"""One suite for the fused projections, run interpreted, lowered for CUDA, and on a GPU."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.loading.placement import quantize
from jaxspec_kernels.linear import Norm, Projection, linear
from jaxspec_kernels.qkv import Rotation, project_and_write


class Case(NamedTuple):
    tokens: int
    inputs: int
    outputs: int
    options: str = ""
    dim: int = 0  # The head size. If it is set, the case tests the QKV kernel.


SMALL = {
    "plain": Case(1, 64, 32),
    "residual, with a refilled pipeline": Case(3, 2880, 32, "residual bias"),
    "gated": Case(16, 192, 64, "norm gated bias"),
    "logits": Case(72, 128, 32, "norm float32"),
    "two row tiles": Case(128, 128, 32, "norm residual"),
    "the last outputs": Case(8, 64, 96, "skip bias"),
    "fp8": Case(4, 256, 64, "norm gated fp8"),
    "fp8, with a refilled pipeline": Case(24, 1408, 64, "residual bias fp8"),
    "fp8 in two parts": Case(40, 2816, 64, "residual fp8"),
    "qkv": Case(8, 128, 3 * 128, "norm bias", dim=128),
    "qkv with head norms": Case(8, 128, 6 * 64, "norm head_norms fp8", dim=64),
}
LARGE = {
    "8B out": Case(4, 4096, 4096, "residual"),
    "8B gate": Case(32, 4096, 28672, "norm gated"),
    "8B down in fp8": Case(8, 14336, 4096, "residual fp8"),
    "8B out in fp8, prefill": Case(256, 4096, 4096, "residual fp8"),
    "8B gate in fp8": Case(8, 4096, 28672, "norm gated fp8"),
    "8B qkv in fp8": Case(8, 4096, 6144, "norm fp8", dim=128),
    "Qwen3 qkv in fp8, prefill": Case(192, 4096, 6144, "norm head_norms fp8", dim=128),
    "8B qkv, prefill": Case(512, 4096, 6144, "norm", dim=128),
    "Qwen3 qkv": Case(16, 4096, 6144, "norm head_norms", dim=128),
}


def make_call(case):
    """Returns the function under test and its operands. The function also needs the keyword `kernels`."""
    rng, options = np.random.default_rng(0), case.options.split()

    def normal(*shape, scale=1.0):
        return jnp.asarray((scale * rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16))

    weight = normal(case.outputs, case.inputs, scale=case.inputs**-0.5)
    weight, scale = quantize(weight) if "fp8" in options else (weight, None)
    operands = {
        "x": normal(case.tokens, case.inputs, scale=3 if "norm" in options else 1),
        "projection": Projection(weight, scale, normal(case.outputs) if "bias" in options else None),
        "norm": Norm(normal(case.inputs), 1.0) if "norm" in options else None,
    }
    if not case.dim:
        operands["residual"] = normal(case.tokens, case.outputs) if "residual" in options else None
        dtype = jnp.float32 if "float32" in options else None
        return functools.partial(linear, gated="gated" in options, dtype=dtype, skip=64 * ("skip" in options)), operands

    kv_heads, angles = max(1, case.outputs // case.dim // 6), rng.uniform(0, 7, (case.tokens, case.dim // 2))
    kv_heads += case.dim == 64
    pages = normal(case.tokens // 4, kv_heads, 2, 16, case.dim)
    page, offset = np.divmod(rng.permutation(len(pages) * 16)[: case.tokens], 16)
    page[1::5] = len(pages)  # These tokens are padding, so they point past the last page.
    return project_and_write, operands | {
        "head_norms": (Norm(normal(case.dim), 0.5), Norm(normal(case.dim), 0.5)) if "head_norms" in options else None,
        "rotation": Rotation(jnp.asarray(np.cos(angles)), jnp.asarray(np.sin(angles))),
        "pages": pages,
        "write_indices": jnp.asarray(page * kv_heads * 32 + offset),
    }


def check(case, kernels):
    function, operands = make_call(case)
    wide = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, operands)
    exact = jax.jit(functools.partial(function, kernels="xla"), compiler_options={"xla_gpu_autotune_level": 0})(**wide)
    ours = jax.jit(functools.partial(function, kernels=kernels))(**operands)
    for got, want in zip(jax.tree.leaves(ours), jax.tree.leaves(exact), strict=True):
        errors = np.linalg.norm(np.asarray(got, np.float32) - want, axis=-1) / np.linalg.norm(want, axis=-1)
        assert errors.max() < 2e-2


@pytest.mark.parametrize("name", SMALL)
def test_kernel_interpreted(name):
    check(SMALL[name], "interpret")


@pytest.mark.parametrize("name", SMALL)
def test_kernel_lowers_for_cuda(name):
    function, operands = make_call(SMALL[name])
    traced = jax.jit(functools.partial(function, kernels="invariant")).trace(**operands)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("name", "read_once"), [("gated", True), ("two row tiles", False)])
def test_weights_get_the_cache_hint_only_if_a_single_block_reads_them(name, read_once):
    function, operands = make_call(SMALL[name])
    traced = jax.jit(functools.partial(function, kernels="invariant")).trace(**operands)
    assert ("L2::evict_first" in traced.lower(lowering_platforms=("cuda",)).as_text()) == read_once


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL | LARGE)
def test_kernel_on_the_gpu(name):
    check((SMALL | LARGE)[name], "invariant")


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["norm", "norm fp8", "fp8"])
def test_a_token_gets_the_same_bits_in_any_batch(options):
    function, operands = make_call(Case(320, 4096, 4096, f"{options} float32"))
    run = jax.jit(functools.partial(function, kernels="invariant"))
    whole_batch = run(**operands)
    for tokens in (slice(3, 4), slice(100, 124)):
        np.testing.assert_array_equal(run(**operands | {"x": operands["x"][tokens]}), whole_batch[tokens])
