"""One suite for the fused projections, run interpreted, lowered for CUDA, and on a GPU."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec_kernels.linear import Norm, Projection, linear, linear_pair
from jaxspec_kernels.linear.reference import dequantize, quantize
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
    "a grid of scales": Case(8, 512, 512, "norm adds_one gated grid"),
    "a grid of scales, in two parts": Case(8, 1280, 256, "residual grid"),
    "qkv with a grid of scales": Case(8, 256, 3 * 128, "norm grid", dim=128),
    "qkv with gates and partial RoPE": Case(8, 128, 6 * 256, "norm head_norms adds_one gate", dim=256),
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
    "27B gate": Case(4, 5120, 34816, "norm adds_one gated grid"),
    "27B down": Case(128, 17408, 5120, "residual grid"),
    "27B out": Case(4, 6144, 5120, "residual grid"),
    "27B down, drafting": Case(32, 17408, 5120, "residual grid"),
    "27B qkv": Case(72, 5120, 14336, "norm head_norms adds_one gate grid", dim=256),
    "a head in fp8": Case(8, 2048, 16384, "float32 fp8"),
    "gpt-oss qkv": Case(8, 2880, 5120, "norm bias", dim=128),
    "30B qkv": Case(8, 2048, 5120, "norm head_norms", dim=128),
    "Qwen3 qkv": Case(16, 4096, 6144, "norm head_norms", dim=128),
}
WIDE = {
    "one tile in many parts": Case(72, 1280, 256, "norm gated grid"),
    "tiles that end within a block": Case(131, 384, 448, "residual bias fp8"),
}


def make_call(case):
    """Returns the function under test and its operands. The function also needs the keyword `kernels`."""
    rng, options = np.random.default_rng(0), case.options.split()

    def normal(*shape, scale=1.0):
        return jnp.asarray((scale * rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16))

    weight = normal(case.outputs, case.inputs, scale=case.inputs**-0.5)
    weight, scale = quantize(weight) if "fp8" in options else (weight, None)
    if "grid" in options:  # Neighbouring scales differ widely, so that taking a wrong one shows.
        weight = normal(*weight.shape, scale=32).astype(jnp.float8_e4m3fn)
        scale = jnp.asarray(rng.uniform(0.2, 2, np.array(weight.shape) // 128) * case.inputs**-0.5 / 32, jnp.float32)

    def norm(size, eps):
        return Norm(normal(size), eps, "adds_one" in options)

    operands = {
        "x": normal(case.tokens, case.inputs, scale=3 if "norm" in options else 1),
        "projection": Projection(weight, scale, normal(case.outputs) if "bias" in options else None),
        "norm": norm(case.inputs, 1.0) if "norm" in options else None,
    }
    if not case.dim:
        operands["residual"] = normal(case.tokens, case.outputs) if "residual" in options else None
        dtype = jnp.float32 if "float32" in options else None
        return functools.partial(linear, gated="gated" in options, dtype=dtype, skip=64 * ("skip" in options)), operands

    has_gate = "gate" in options  # Such heads also have RoPE on only a quarter of their features.
    kv_heads = max(1, case.outputs // case.dim // 6)
    angles = rng.uniform(0, 7, (case.tokens, case.dim // (8 if has_gate else 2)))
    kv_heads += case.dim == 64
    pages = normal(case.tokens // 4, kv_heads, 2, 16, case.dim)
    page, offset = np.divmod(rng.permutation(len(pages) * 16)[: case.tokens], 16)
    page[1::5] = len(pages)  # These tokens are padding, so they point past the last page.
    return functools.partial(project_and_write, has_gate=has_gate), operands | {
        "head_norms": (norm(case.dim, 0.5), norm(case.dim, 0.5)) if "head_norms" in options else None,
        "rotation": Rotation(jnp.asarray(np.cos(angles)), jnp.asarray(np.sin(angles))),
        "pages": pages,
        "write_indices": jnp.asarray(page * kv_heads * 32 + offset),
    }


def check(case, kernels, make_call=make_call):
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


def interpret_what_is_not_invariant():
    from jaxspec_kernels.linear import hopper, tiling, wide

    def interpreted(kernel):
        return lambda *operands, **options: kernel(*operands, **options | {"interpret": True})

    def choose_and_record(*arguments, **options):
        chosen.append(tiling.choose_tiling(*arguments, **options))
        return chosen[-1]

    chosen, hopper.choose_tiling = [], choose_and_record
    wide.matmul, hopper.linear = interpreted(wide.matmul), interpreted(hopper.linear)
    wide.MULTIPROCESSORS = 3  # so that a block has enough steps to refill its stages
    for case in WIDE.values():
        check(case, "pallas")
    for tiling.MULTIPROCESSORS, case in [
        (3, Case(4, 4096, 128, "residual grid")),
        (6, Case(8, 512, 1664, "norm gated fp8")),
        (2, Case(8, 768, 256, "gated grid")),
    ]:
        check(case, "pallas")
    assert [(each.parts, each.features) for each in chosen] == [(4, 16), (1, 32), (1, 32)]


def test_the_wide_kernel_and_uneven_fp8_tilings_interpreted():
    """Each group that waits holds one of XLA's threads, and a process sets the number of those when it starts."""
    code, root = (
        "from tests.kernels.test_projections import *; interpret_what_is_not_invariant()",
        Path(__file__).parents[2],
    )
    subprocess.run(
        [sys.executable, "-c", code], cwd=root, env=os.environ | {"PJRT_NPROC": "16"}, check=True, timeout=300
    )


@pytest.mark.parametrize("name", WIDE)
def test_the_wide_kernel_lowers_for_cuda(name):
    function, operands = make_call(WIDE[name])
    traced = jax.jit(functools.partial(function, kernels="pallas")).trace(**operands)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*WIDE, "8B out in fp8, prefill", *(name for name in LARGE if "27B" in name)])
def test_what_is_not_invariant_on_the_gpu(name):
    check((WIDE | LARGE)[name], "pallas")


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


def with_fp8_pages(name):
    """Returns the function and operands of a qkv case, with values too large for FP8 among its results."""
    function, operands = make_call(SMALL[name])
    bias = jnp.zeros(len(operands["projection"].weight), jnp.bfloat16).at[-1].set(1000)
    changes = {
        "pages": operands["pages"].astype(jnp.float8_e4m3fn),
        "projection": operands["projection"]._replace(bias=bias),
    }
    return function, operands | changes


FP8_PAGES = ["qkv", "qkv with head norms", "qkv with gates and partial RoPE"]


@pytest.mark.parametrize("kernels", ["xla", "interpret", pytest.param("pallas", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", FP8_PAGES)
def test_fp8_pages_get_rounded_keys_and_values_that_saturate(name, kernels):
    function, operands = with_fp8_pages(name)
    exact = function(**operands | {"pages": operands["pages"].astype(jnp.bfloat16)}, kernels="xla")[-1]
    pages = np.float32(jax.jit(functools.partial(function, kernels=kernels))(**operands)[-1])
    assert pages.max() == 448
    np.testing.assert_allclose(pages, np.float32(exact).clip(max=448), rtol=2**-4, atol=0.1)


@pytest.mark.parametrize("name", FP8_PAGES)
def test_writing_fp8_pages_lowers_for_cuda(name):
    function, operands = with_fp8_pages(name)
    traced = jax.jit(functools.partial(function, kernels="invariant")).trace(**operands)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("kernels", ["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_fp8_inputs_are_rounded_token_by_token(kernels):
    _, operands = make_call(Case(256, 512, 128, "fp8"))
    x, projection = operands["x"] * 10 ** jnp.linspace(-4, 4, 256, dtype=jnp.bfloat16)[:, None], operands["projection"]
    x = x.at[0].set(0)
    want = np.float64(dequantize(*quantize(x))) @ np.float64(dequantize(*projection[:2])).T
    got = jax.jit(functools.partial(linear, kernels=kernels, fp8_input=True, dtype=jnp.float32))(x, projection)
    assert (np.linalg.norm(got - want, axis=1) <= 2e-3 * np.linalg.norm(want, axis=1)).all()


def make_pair(case, make_call=make_call):
    operands = make_call(case)[1]
    small = jnp.asarray(np.random.default_rng(1).standard_normal((64, case.inputs)), jnp.bfloat16)
    return linear_pair, {"x": operands["x"], "large": operands["projection"], "small": small, "norm": operands["norm"]}


@pytest.mark.parametrize("kernels", ["interpret", pytest.param("pallas", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", ["norm", "norm adds_one grid"])
def test_a_pair_gives_both_projections(options, kernels):
    check(Case(8, 1024, 256, options), kernels, make_pair)
