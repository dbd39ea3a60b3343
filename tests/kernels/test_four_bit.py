"""Packed 4-bit weights in the projections and the experts, run interpreted, lowered for CUDA, and on a GPU."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec_kernels.experts import Experts
from jaxspec_kernels.linear import Packing, Projection, linear, why_unsupported
from jaxspec_kernels.linear.packed import SCALE_TYPES, encode_scales, pack, unpack
from jaxspec_kernels.linear.reference import dequantize
from tests.kernels import test_projections as plain
from tests.kernels.test_experts import mix_with_padding, random_inputs
from tests.kernels.test_projections import Case, check

# The options end with the kind of the weight and the size of its groups.
SMALL = {
    "one span a group": Case(3, 64, 64, "bias symmetric 32"),
    "a refilled pipeline": Case(8, 1600, 64, "residual mxfp4 32"),
    "gated": Case(16, 512, 128, "norm adds_one gated asymmetric 128"),
    "groups that straddle stages": Case(24, 768, 128, "skip asymmetric 96"),
    "a scale for each row": Case(72, 512, 64, "norm float32 symmetric 512"),
    "qkv": Case(8, 256, 3 * 128, "norm head_norms asymmetric 64", dim=128),
}
SEVERAL_GROUPS = {
    "split inputs": Case(4, 2048, 128, "residual bias asymmetric 128"),
    "own features": Case(16, 256, 896, "norm gated symmetric 128"),
    "five groups": Case(4, 768, 896, "norm gated asymmetric 128"),
}
LARGE = {
    "27B gate": Case(4, 5120, 34816, "norm adds_one gated symmetric 128"),
    "27B down": Case(4, 17408, 5120, "residual symmetric 128"),
    "27B in": Case(4, 5120, 16384, "norm adds_one asymmetric 128"),
    "27B out": Case(16, 6144, 5120, "residual asymmetric 32"),
    "27B down, a batch": Case(128, 17408, 5120, "residual asymmetric 128"),
    "8B qkv": Case(8, 4096, 6144, "norm asymmetric 128", dim=128),
}
# The tokens, the experts, the hidden size, the width, and the packing.
EXPERTS = {
    "small": (2, 3, 192, 64, Packing("mxfp4", 32)),
    "20B, one token": (1, 8, 2880, 2880, Packing("mxfp4", 32)),
    "20B, prefill": (256, 8, 2880, 2880, Packing("mxfp4", 32)),
    "30B, a batch": (32, 128, 2048, 768, Packing("asymmetric", 128)),
}
CASES = SMALL | SEVERAL_GROUPS | LARGE


def random_packed(outputs, inputs, packing):
    """Neighbouring scales and zero points differ widely, so that taking a wrong one shows."""
    random, groups = np.random.default_rng(0), (outputs, inputs // packing.group_size)
    scales = random.uniform(0.2, 2, groups) * inputs**-0.5 / 5
    words = random.integers(2**16, size=(outputs, inputs // 4), dtype=np.uint16)
    return jnp.asarray(words), jnp.asarray(encode_scales(packing.kind, scales, random.integers(16, size=groups)))


def make_call(case):
    *_, kind, group_size = case.options.split()
    function, operands = plain.make_call(case)
    arrays = random_packed(case.outputs, case.inputs, Packing(kind, int(group_size)))
    return function, operands | {"projection": Projection(*arrays, operands["projection"].bias)}


@pytest.mark.parametrize("kernels", ["interpret", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_a_packed_projection_runs_beside_a_plain_one(kernels):
    check(
        Case(8, 1280, 256, "norm adds_one symmetric 128"),
        kernels,
        functools.partial(plain.make_pair, make_call=make_call),
    )


def lowers_to_a_kernel(function, *arguments, **operands):
    text = jax.jit(function).trace(*arguments, **operands).lower(lowering_platforms=("cuda",)).as_text()
    return "mosaic_gpu" in text and "dot_general" not in text


def slow_unless_small(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * ("B" in name)) for name in names]


@pytest.mark.parametrize("kind", SCALE_TYPES)
def test_the_kernels_assembly_gives_each_code_its_value(kind):
    """The interpreter cannot run the assembly, so this does, for every possible word in each half of a register."""
    from jaxspec_kernels.mosaic.four_bit import FLOAT_EXPONENTS, INTEGER_EXPONENTS, pair_ptx

    operations = {"shr.b32": np.right_shift, "and.b32": np.bitwise_and, "mul.lo.u32": np.multiply}
    words = np.stack([np.arange(2**16), np.random.default_rng(0).permutation(2**16)], 1).astype(np.uint16)
    expected = np.asarray(unpack(kind, jnp.asarray(words.reshape(-1, 8)))).reshape(-1, 4, 8)
    for place in range(4):
        registers = {"$1": words.view(np.uint32)}
        for name, source, constant in re.findall(r"(\S+) bits, (\S+), (\w+);", pair_ptx(place, kind == "mxfp4")):
            registers["bits"] = operations[name](registers[source], np.uint32(int(constant, 0)))
        halves = registers["bits"].view(np.uint16).astype(np.int64).reshape(-1, 8)
        sign, exponent, mantissa = halves >> 15, halves >> 7 & 255, halves & 127
        moved = (-1.0) ** sign * (mantissa + 128 * (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 134)
        unit = 2.0 ** (FLOAT_EXPONENTS if kind == "mxfp4" else INTEGER_EXPONENTS)[place % 2]
        np.testing.assert_array_equal(moved / unit, expected[:, place])


@pytest.mark.parametrize("name", SMALL)
def test_kernel_interpreted(name):
    check(SMALL[name], "interpret", make_call)


def interpret_several_groups():
    from jaxspec_kernels.linear import hopper, tiling

    def choose_and_record(*arguments, **options):
        chosen.append(tiling.choose_tiling(*arguments, **options))
        return chosen[-1]

    chosen, kernel, hopper.choose_tiling, tiling.MULTIPROCESSORS = [], hopper.linear, choose_and_record, 3
    hopper.linear = lambda *operands, **options: kernel(*operands, **options | {"interpret": True})
    for case in SEVERAL_GROUPS.values():
        check(case, "pallas", make_call)
    assert [(each.groups, each.splits_inputs) for each in chosen] == [(4, True), (3, False), (5, False)]


def test_several_groups_interpreted():
    """Each group that waits holds one of XLA's threads, and a process sets the number of those when it starts."""
    command = [sys.executable, "-c", "from tests.kernels.test_four_bit import *; interpret_several_groups()"]
    subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | {"PJRT_NPROC": "16"}, check=True, timeout=300
    )


@pytest.mark.parametrize("name", slow_unless_small(CASES))
def test_kernel_lowers_for_cuda(name):
    function, operands = make_call(CASES[name])
    assert lowers_to_a_kernel(functools.partial(function, kernels="pallas"), **operands)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_kernel_on_the_gpu(name):
    check(CASES[name], "pallas", make_call)


@pytest.mark.parametrize("kernels", ["interpret", pytest.param("pallas", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["symmetric", "mxfp4"])
def test_every_weight_is_widened_exactly(kind, kernels):
    projection = Projection(*random_packed(64, 64, Packing(kind, 32)))
    got = jax.jit(functools.partial(linear, kernels=kernels))(jnp.eye(64, dtype=jnp.bfloat16), projection)
    np.testing.assert_array_equal(got.T, dequantize(*projection[:2]).astype(jnp.bfloat16))


@pytest.mark.gpu
def test_a_token_gets_the_same_bits_in_any_batch():
    function, operands = make_call(Case(320, 4096, 4096, "float32 asymmetric 128"))
    run = jax.jit(functools.partial(function, kernels="invariant"))
    np.testing.assert_array_equal(run(**operands | {"x": operands["x"][3:4]}), run(**operands)[3:4])


def experts_operands(name):
    tokens, count, hidden, width, packing = EXPERTS[name]
    x, logits = random_inputs(tokens, count, hidden)
    shapes = (count * 2 * width, hidden), (count * hidden, width)
    biases = [jnp.asarray(np.random.default_rng(0).normal(0, 0.1, shape[0]), jnp.bfloat16) for shape in shapes]
    projections = (
        Projection(*random_packed(*shape, packing), bias) for shape, bias in zip(shapes, biases, strict=True)
    )
    return x.astype(jnp.bfloat16), logits, Experts(*projections)


@pytest.mark.parametrize(
    ("name", "kernels"), [("small", "interpret"), *(pytest.param(x, "pallas", marks=pytest.mark.gpu) for x in EXPERTS)]
)
def test_experts(name, kernels):
    (x, logits, experts), run = experts_operands(name), jax.jit(mix_with_padding, static_argnums=0)
    exact, ours = run("xla", x.astype(jnp.float32), logits, experts), run(kernels, x, logits, experts)
    errors = np.linalg.norm(np.asarray(ours, np.float32) - exact, axis=-1)
    assert (errors <= 2e-2 * np.linalg.norm(exact, axis=-1)).all()


@pytest.mark.parametrize("name", slow_unless_small(EXPERTS))
def test_experts_lower_for_cuda(name):
    assert lowers_to_a_kernel(functools.partial(mix_with_padding, "pallas"), *experts_operands(name))


def test_groups_smaller_than_a_span_and_fp8_inputs_use_xla():
    codes = np.random.default_rng(0).integers(16, size=(64, 64), dtype=np.uint8)
    projection = Projection(jnp.asarray(pack(codes)), jnp.asarray(encode_scales("symmetric", np.ones((64, 4)))))
    assert "multiple of 32, not 16" in why_unsupported(projection.shape, projection.packing)
    got = jax.jit(functools.partial(linear, kernels="pallas", fp8_input=True))(jnp.eye(72, 64) * 1.01, projection)
    np.testing.assert_allclose(got[:64].T, 1.01 * (codes - 8.0), rtol=1e-5)
