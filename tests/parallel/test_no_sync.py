"""No program makes the host wait when it is spread over several devices."""

import re
from unittest import mock

import pytest
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_equal

from jaxspec.engine.device.programs import Shape
from tests.parallel.family import runner_of
from tests.step.test_no_sync import check_no_sync, primitives
from tests.tiny import write_hybrid

COLLECTIVES = {"psum", "all_gather"}
DECODE = Shape("decode", 4, 4, depth=3)
PACKED = {"disable_padded_drafter_batch": True}
PROGRAMS = {
    "plain": (None, {}, Shape("decode", 4, 4)),
    "ngram": ("ngram", {}, DECODE),
    "draft model": ("target", {}, DECODE),
    "rejection sampling": ("target", {"rejection_sample_method": "standard"}, DECODE),
    "eagle": ("eagle", {}, DECODE),
    "eagle3": ("eagle3", {}, DECODE),
    "eagle3, with grammars": ("eagle3", {}, DECODE._replace(has_grammars=True)),
    "eagle3, packed": ("eagle3", PACKED, DECODE),
    "dflash, packed": ("dflash", PACKED, DECODE),
    "dspark": ("dspark", {}, DECODE),
    "prefill": ("target", {}, Shape("prefill", 2, 4)),
    "drafter's prefill": ("target", {}, Shape("prefill_drafter", 2, 4)),
    "eagle3's prefill": ("eagle3", {}, Shape("prefill_drafter", 2, 4)),
}


def make_runner(family, name, kernels, shards):
    drafter, options, shape = PROGRAMS[name]
    speculative = drafter and {"model": drafter if drafter == "ngram" else family / drafter} | options
    with mock.patch("jaxspec.engine.build.choose_kernels", return_value=kernels):
        return runner_of(family / "target", shards, speculative, dtype="bfloat16"), shape


def in_branches(jaxpr):
    """The names of all operations that sit inside a `cond`."""
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from primitives(inner) if equation.primitive.name == "cond" else in_branches(inner)


def check_spread(runner, shape):
    traced = runner.programs.trace(shape)
    names = list(primitives(traced.jaxpr.jaxpr))
    assert_equal((names.count("shard_map"), "psum" in names), (1, True))
    assert not COLLECTIVES & set(in_branches(traced.jaxpr.jaxpr)), "a collective in a cond"
    return check_no_sync(traced, runner.state)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("kernels", ["xla", "pallas"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_program_syncs(family, name, kernels, shards):
    text = check_spread(*make_runner(family, name, kernels, shards))
    assert_equal("mosaic_gpu" in text, kernels == "pallas")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [DECODE, Shape("prefill", 2, 4)], ids=["decode", "prefill"])
def test_a_hybrid_lowers_with_its_drafts_fp8_lm_head_split(shape, tmp_path):
    sizes = {"vocab_size": 384, "hidden_size": 128, "intermediate_size": 128, "head_dim": 256}
    folder = write_hybrid(tmp_path, linear_key_head_dim=128, linear_value_head_dim=128, **sizes)
    with mock.patch("jaxspec.engine.build.choose_kernels", return_value="pallas"):
        runner = runner_of(folder, 2, {"method": "mtp"}, dtype="bfloat16")
    head, scale = (runner.weights.drafter[name].addressable_shards[0].data for name in ("head.weight", "head.scale"))
    assert_equal((head.dtype.name, head.shape, scale.shape), ("float8_e4m3fn", (192, 128), (192,)))
    assert "mosaic_gpu" in check_spread(runner, shape)


def test_the_kernels_lower_under_shard_map(family):
    assert "mosaic_gpu" in check_spread(*make_runner(family, "plain", "pallas", 4))


@pytest.mark.slow
def test_the_check_fails_on_a_split_head_in_a_cond(family):
    with mock.patch("jaxspec.engine.build.splits_drafter", return_value=True):
        runner, shape = make_runner(family, "eagle3, packed", "xla", 2)
    with pytest.raises(AssertionError, match="a collective in a cond"):
        check_spread(runner, shape)


@pytest.mark.slow
def test_a_compiled_step_knows_its_loop_counts_and_gathers_only_logits(family):
    """The host runs a loop with collectives, and would wait for the predicate of one whose count it did not know."""
    runner, shape = make_runner(family, "draft model", "xla", 4)
    text = runner.programs[shape].as_text()
    assert_equal({"known_trip_count" in line for line in text.splitlines() if " while(" in line}, {True})
    gathered = re.findall(r"= (\w+)\[[\d,]*\]\S* all-gather\(", text)
    assert_equal(gathered, ["f32"] * 3)  # the first draft, the loop, and the target
    assert runner.programs[shape].memory_analysis().alias_size_in_bytes >= runner.state.caches[0].nbytes


@pytest.mark.slow
def test_one_device_has_no_collectives(family):
    runner, shape = make_runner(family, "eagle3", "pallas", 1)
    traced = runner.programs.trace(shape)
    assert_equal({"shard_map", *COLLECTIVES} & set(primitives(traced.jaxpr.jaxpr)), set())
    check_no_sync(traced, runner.state)
