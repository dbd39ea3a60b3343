"""What each device holds, and what is refused."""

import json
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_equal

from jaxspec.config import EngineConfig
from jaxspec.engine.device.memory import GIB, DrafterMemory, plan_limits
from jaxspec.engine.device.sharding import choose_mesh
from jaxspec.loading.native.checkpoint import _to_json
from jaxspec.loading.placement import Placement
from jaxspec.models.llama import Llama
from jaxspec.specs.caches import arrays_of
from jaxspec.specs.weights import shapes_of
from tests.drafters.layouts import random_tensors
from tests.parallel.family import TARGET, runner_of


def pieces(array):
    """Into how many an array is cut, by what the devices really hold."""
    (size,) = {shard.data.size for shard in array.addressable_shards}
    return array.size // size


@pytest.mark.parametrize(
    ("drafter", "draft_shards", "expected"), [("eagle", 4, 4), ("target", 1, 1), ("odd draft", None, 1)]
)
def test_no_device_holds_a_whole_projection_or_cache(family, drafter, draft_shards, expected):
    runner = runner_of(family / "target", 4, {"model": family / drafter, "draft_tensor_parallel_size": draft_shards})
    models = [(runner.weights.target, runner.state.caches, 4), (runner.weights.drafter, runner.state.drafter, expected)]
    for weights, state, shards in models:
        arrays = [x for name, x in weights.items() if x.ndim == 2 and name.startswith(("layers.", "head."))]
        arrays += [x for x in jax.tree.leaves(state) if x.ndim == 5]
        assert_equal([pieces(x) for x in arrays], [shards] * (4 * 2 + 1 + 2))


@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_planned_size_is_what_a_device_holds(fp8):
    config, placement = replace(TARGET, tie_embeddings=True), Placement(fp8, choose_mesh(4, TARGET))
    placed = [placement.place(spec, np.ones(spec.shape, np.float32)) for spec in config.weights()]
    assert_equal(
        placement.size(config.weights(), "float32"),
        sum(x.addressable_shards[3].data.nbytes for x in jax.tree.leaves(placed)),
    )


def test_fp8_rounds_a_split_row_as_it_does_a_whole_one():
    name = "layers.0.mlp.down.weight"
    weight = random_tensors(shapes_of(TARGET.weights()))[name]
    (spec,) = (spec for spec in TARGET.weights() if spec.name == name)
    split, whole = (Placement(True, choose_mesh(n, TARGET)).place(spec, weight) for n in (4, 1))
    assert_equal(pieces(split[name]), 4)
    assert_equal(*jax.tree.map(lambda x: np.asarray(x).tobytes(), (split, whole)))


def test_the_pool_is_sized_by_the_fullest_device():
    large = Llama(128256, 8192, 28672, 80, num_heads=64, num_kv_heads=8, head_dim=128, max_positions=8192)

    def pages(shards, free_gib, draft=None, splits=True):
        placement = Placement(mesh=choose_mesh(shards, large))
        with mock.patch("jaxspec.engine.device.memory.available_bytes", lambda device, _: free_gib[device.id] * GIB):
            return plan_limits(
                EngineConfig(model="any", tensor_parallel_size=shards),
                large,
                "bfloat16",
                max_depth=0,
                adapts_depth=False,
                uses_xla_attention=False,
                device=SimpleNamespace(platform="gpu", id=0),
                placement=placement,
                drafter=draft
                and DrafterMemory(draft.weights(), arrays_of(draft.caches(), 64), replace(placement, splits=splits)),
            ).num_pages

    # A quarter of the weights, with the whole embedding, is 34.3 GiB. A page has two KV heads on each device.
    pool = pages(4, [72, 72, 60, 72]) * 64 * 80 * 2 * 2 * 128 * 2 / GIB
    assert 60 - 34.3 - 2 < pool < 60 - 34.3, pool
    draft = replace(large, num_layers=4)
    assert pages(4, [72] * 4, draft, splits=False) < 0.8 * pages(4, [72] * 4, draft)
    with pytest.raises(ValueError, match="not enough memory on each device"):
        pages(2, [64, 64])


@pytest.mark.parametrize(
    ("change", "shards", "options", "message"),
    [
        ({"num_kv_heads": 8}, 8, {}, "tensor_parallel_size=8 needs as many devices, and JAX finds 4"),
        ({}, 3, {}, "tensor_parallel_size=3 does not divide.*attention heads is 8"),
        ({"num_kv_heads": 2}, 4, {}, "KV heads is 2"),
        ({"intermediate_size": 50}, 4, {}, "MLP width is 50"),
        ({}, 2, {"batch_invariant": True}, "batch_invariant=True needs tensor_parallel_size=1"),
        ({}, 4, {"drafter": {"method": "ngram", "draft_tensor_parallel_size": 2}}, "draft_tensor_parallel_size.*1 or"),
        ({}, 0, {}, "tensor_parallel_size"),
        ({}, "2", {}, "tensor_parallel_size"),
    ],
)
def test_what_cannot_be_split_is_refused_before_any_weights_load(tmp_path, change, shards, options, message):
    config = _to_json(replace(TARGET, **change))
    (tmp_path / "jaxspec.json").write_text(json.dumps({"format_version": 1, "config": config, "end_token_ids": []}))
    with pytest.raises(ValueError, match=message):  # the folder has no weights
        runner_of(tmp_path, shards, **options)


def test_a_batch_job_resumes_on_another_number_of_devices():
    def settings(shards, **draft):
        speculative = {"method": "ngram", "rejection_sample_method": "standard"} | draft
        config = EngineConfig.from_options(model="any", tensor_parallel_size=shards, speculative_config=speculative)
        return config.result_settings()

    assert_equal(settings(2, draft_tensor_parallel_size=1), settings(1))
