"""Sizing the pool, for an 8B model on a pretend GPU."""

import math
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from jaxspec.config import EngineConfig
from jaxspec.engine.device.memory import GIB, DrafterMemory, plan_limits, warn_of_reductions
from jaxspec.models.llama import Llama
from jaxspec.specs.caches import ArraySpec, arrays_of
from jaxspec.specs.weights import shapes_of
from tests.models.running_sum import RunningSum, RunningSumModel

TARGET = Llama(128256, 4096, 14336, 32, num_heads=32, num_kv_heads=8, head_dim=128, max_positions=131072)
DRAFT = replace(TARGET, hidden_size=2048, intermediate_size=8192, num_layers=16, head_dim=64)


@pytest.fixture(autouse=True)
def no_real_card(monkeypatch):
    monkeypatch.setattr("jaxspec.engine.device.memory._card_bytes", lambda device: 0)


def plan(models=(TARGET,), depth=0, gib=80, used=0, loaded=0, platform="gpu", **options):
    stats = {"bytes_limit": gib * GIB, "bytes_in_use": (used + loaded) * GIB}
    device = SimpleNamespace(platform=platform, memory_stats=lambda: stats)
    config = EngineConfig(model="any", **options)
    target, *drafts = models
    drafter = DrafterMemory(drafts[0].weights(), arrays_of(drafts[0].caches(), 64)) if drafts else None
    options = {"max_depth": depth, "adapts_depth": False, "uses_xla_attention": False}
    limits = plan_limits(
        config, target, "bfloat16", device=device, drafter=drafter, loaded_bytes=loaded * GIB, **options
    )
    warn_of_reductions(limits, config, target)
    return limits


def pool_bytes(limits, models=(TARGET,)):
    return limits.num_pages * limits.page_size * sum(4 * m.num_layers * m.num_kv_heads * m.head_dim for m in models)


@pytest.mark.parametrize("models", [(TARGET,), (TARGET, DRAFT)], ids=["alone", "with a drafter"])
@pytest.mark.parametrize(("utilization", "used"), [(0.9, 0), (0.6, 0), (0.9, 20)])
def test_the_pool_takes_most_of_what_the_weights_leave(models, utilization, used):
    weights = sum(2 * math.prod(shape) for model in models for shape in shapes_of(model.weights()).values())
    left = (80 * utilization - used) * GIB - weights
    limits = plan(models, used=used, gpu_memory_utilization=utilization)
    assert left - 3 * GIB < pool_bytes(limits, models) < left


def test_the_pool_shrinks_by_what_loading_took_beyond_the_weights():
    weights = sum(2 * spec.size for spec in TARGET.weights())
    assert pool_bytes(plan()) - pool_bytes(plan(loaded=17)) == pytest.approx(17 * GIB - weights, rel=0.01)


def test_an_engine_plans_again_with_what_its_weights_took(make_llm, monkeypatch):
    monkeypatch.setattr("jaxspec.engine.build.bytes_in_use", mock.Mock(side_effect=[GIB, 4 * GIB]))
    monkeypatch.setattr("jaxspec.engine.device.memory.available_bytes", mock.Mock(side_effect=[3 * GIB, 0]))
    with pytest.raises(ValueError, match=r"3\.00 for gaps between weights"):
        make_llm()


def test_the_logits_of_every_draft_are_counted():
    logits = 256 * 7 * TARGET.vocab_size * 4
    assert pool_bytes(plan(depth=0)) - pool_bytes(plan(depth=7)) >= logits


def test_a_target_that_drafts_for_itself_is_budgeted_once(make_llm, tiny_model, tiny_draft, monkeypatch):
    monkeypatch.setattr("jaxspec.engine.device.memory.available_bytes", lambda *_: 0)
    for draft, has_own_weights in [(tiny_draft, True), (tiny_model, False)]:
        with pytest.raises(ValueError, match="not enough memory") as refusal:
            make_llm({"model": draft})
        assert ("the drafter's weights" in str(refusal.value)) == has_own_weights


def test_the_default_number_of_slots_leaves_half_of_the_memory_for_pages():
    recurrent = RunningSumModel(**vars(TARGET))
    assert plan([recurrent]).num_slots == 256
    with mock.patch.object(RunningSum, "arrays", lambda *_: ArraySpec("slot", (GIB,), dtype="int8")):
        assert plan([recurrent]).num_slots == (72 - 15) // 2


def test_snapshots_take_a_fifth_of_the_pages_memory_and_never_make_an_engine_too_large(caplog):
    recurrent, size = [RunningSumModel(**vars(TARGET))], 147 * 2**20
    with mock.patch.object(RunningSum, "arrays", lambda *_: ArraySpec("slot", (size,), dtype="int8")):
        without, default = plan(recurrent, enable_prefix_caching=False), plan(recurrent)
        assert without.num_snapshots == plan().num_snapshots == 0
        assert default.num_snapshots * size == pytest.approx(pool_bytes(without) / 5, abs=size)
        assert pool_bytes(without) - pool_bytes(default) == pytest.approx(default.num_snapshots * size, rel=0.01)
        assert plan(recurrent, max_num_seqs=2).num_snapshots == 8
        assert plan(recurrent, num_gpu_blocks_override=without.num_pages).num_snapshots == 0
        assert "prefix caching is off" in caplog.text


def test_a_cpu_takes_a_modest_pool():
    assert pool_bytes(plan(platform="cpu", gib=512)) <= 2 * GIB


def test_an_unstated_max_model_len_shrinks_to_the_pool(caplog):
    limits = plan(gib=24)
    assert limits.max_model_len == limits.num_pages * limits.page_size < TARGET.max_positions
    assert f"max_model_len is {limits.max_model_len}" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gib": 12}, "target's weights.*raise gpu_memory_utilization"),
        ({"gib": 19, "models": (TARGET, DRAFT)}, "drafter's weights"),
        ({"depth": 32, "max_num_seqs": 1024}, "for logits.*max_num_seqs"),
        ({"gib": 24, "max_model_len": 131072}, "a cache of 131072 tokens.*lower max_model_len"),
        ({"num_gpu_blocks_override": 10**5}, "lower num_gpu_blocks_override"),
        ({"num_gpu_blocks_override": 1, "max_model_len": 65}, "needs 2 pages.*num_gpu_blocks_override"),
        ({"max_model_len": 131073}, "max_model_len.*131072"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_option_to_change(options, message):
    with pytest.raises(ValueError, match=message):
        plan(**options)
