"""No program makes the host wait, or copies the cache."""

import functools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import loop_of
from jaxspec.drafters.auto import AutoDrafter
from jaxspec.drafters.block import BlockDrafter
from jaxspec.drafters.draft_model import DraftModel
from jaxspec.drafters.eagle import Eagle
from jaxspec.drafters.ngram import NgramLookup
from jaxspec.engine.device import programs
from jaxspec.engine.device.programs import Shape
from jaxspec.engine.device.runner import Runner
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.loading.drafter import open_mtp_head
from jaxspec.models.draft_config import DraftNetConfig
from jaxspec.models.draft_nets import with_borrowed
from jaxspec.models.llama import Llama
from jaxspec.sampling import sampler
from jaxspec.sampling.verifiers import RejectionVerifier, Verifier
from jaxspec.specs.weights import shapes_of
from jaxspec.step.decode import decode
from jaxspec.step.prefill import MIN_SKIPPING_TOKENS
from jaxspec.step.state import EngineWeights, StepConfig
from tests.models.running_sum import RunningSumModel
from tests.tiny import FAMILY

CONFIG = Llama(300, 64, 64, num_layers=2, num_heads=4, num_kv_heads=2, head_dim=64, max_positions=256)
LIMITS = Limits(max_model_len=256, num_slots=4, max_prefill_tokens=32, page_size=64, num_pages=512)
PROGRAMS = {
    "plain": (None, Verifier(), Shape("decode", 4, 4, depth=0)),
    "ngram": ("ngram", Verifier(), Shape("decode", 4, 4, depth=3)),
    "draft model": ("draft_model", Verifier(), Shape("decode", 4, 4, depth=3)),
    "rejection sampling": ("draft_model", RejectionVerifier(), Shape("decode", 4, 4, depth=3)),
    "eagle3": ("eagle3", Verifier(), Shape("decode", 4, 4, depth=3)),
    "several rounds": ("eagle3", Verifier(), Shape("decode", 4, 4, depth=3, rounds=4)),
    "dflash, packed": ("dflash", Verifier(), Shape("decode", 4, 4, depth=3)),
    "dspark": ("dspark", RejectionVerifier(), Shape("decode", 4, 4, depth=3)),
    "auto, with a budget": ("auto", Verifier(), Shape("decode", 8, 4, depth=15)),
    "eagle3's prefill": ("eagle3", Verifier(), Shape("prefill_drafter", 2, 4)),
    "prefill": ("draft_model", Verifier(), Shape("prefill", 2, 4)),
    "mixed": (None, Verifier(), Shape("mixed", 2, 4)),
    "drafter's prefill": ("draft_model", Verifier(), Shape("prefill_drafter", 2, 4)),
}
PROGRAMS |= {
    f"{name}, with grammars": (*PROGRAMS[name][:2], PROGRAMS[name][2]._replace(has_grammars=True))
    for name in ("ngram", "rejection sampling", "eagle3", "dflash, packed", "auto, with a budget", "prefill")
}


def make_runner(method, verifier, kernels, dtype=jnp.bfloat16):
    def weights(config):
        return {name: jax.device_put(np.zeros(shape, dtype)) for name, shape in shapes_of(config.weights()).items()}

    def head(method, **options):
        return DraftNetConfig(
            **vars(CONFIG), method=method, taps=(0, 1), target_hidden_size=64, block_size=4, **options
        )

    drafter = {
        None: None,
        "ngram": NgramLookup(2, 4),
        "draft_model": DraftModel(CONFIG, kernels, 300),
        "eagle3": Eagle(head("eagle3"), kernels),
        "auto": AutoDrafter(DraftModel(CONFIG, kernels, 300), learned_tokens=3, store_tokens=1024),
        "dflash": BlockDrafter(head("dflash"), kernels, packs_accepted_tokens=True),
        "dspark": BlockDrafter(head("dspark", markov_rank=8, sample_from_anchor=True), kernels),
    }[method]
    models = EngineWeights(weights(CONFIG), with_borrowed(weights(getattr(drafter, "config", CONFIG)), weights(CONFIG)))
    return Runner(StepConfig(CONFIG, drafter, verifier, kernels, 64), models, LIMITS, dtype)


def primitives(jaxpr):
    """The names of all operations outside kernels that a GPU runs."""
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        if equation.primitive.name not in ("pallas_call", "mpmd_map", "core_map"):
            platforms = equation.params.get("branches_platforms")  # set by `lax.platform_dependent`
            for index, inner in enumerate(jaxprs_in_params(equation.params)):
                if platforms is None or platforms[index] != ("cpu",):
                    yield from primitives(inner)


def check_no_sync(traced, state, pool_axes=5):
    names = list(primitives(traced.jaxpr.jaxpr))
    assert "while" not in names, "a while_loop"
    assert not [name for name in names if "callback" in name or "debug" in name], "a host callback"
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    cumulative_sums = text.count("private @chlo.scan.impl")  # Each is written out as a loop of a fixed length.
    assert text.count("stablehlo.while") <= names.count("scan") + cumulative_sums, "a loop that only lowering adds"
    pools = [x for x in jax.tree.leaves((state.caches, state.drafter)) if x.ndim == pool_axes]
    aliased = re.findall(rf"tensor<{'x'.join(map(str, pools[0].shape))}xbf16> {{[^%]*tf.aliasing_output", text)
    assert len(aliased) == len(pools), "a cache that is not aliased"
    return text


@pytest.mark.parametrize("kernels", ["xla", "pallas"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_program_syncs(name, kernels):
    method, verifier, shape = PROGRAMS[name]
    runner = make_runner(method, verifier, kernels)
    text = check_no_sync(runner.programs.trace(shape), runner.state)
    assert ("mosaic_gpu" in text) == (kernels == "pallas")


@pytest.mark.parametrize("kernels", ["xla", "pallas"])
def test_a_large_prefill_does_not_sync(kernels):
    runner = make_runner(None, Verifier(), kernels)
    check_no_sync(runner.programs.trace(Shape("prefill", MIN_SKIPPING_TOKENS // 16, 4)), runner.state)


@pytest.mark.parametrize("kernels", ["xla", "pallas"])
@pytest.mark.parametrize(
    "name", ["plain", "eagle3", "auto, with a budget", "prefill"], ids=["plain", "mtp", "auto", "prefill"]
)
def test_no_program_of_a_hybrid_syncs_or_copies_its_state(name, kernels):
    target = open_checkpoint(FAMILY / "hybrid")
    head, weights = open_mtp_head(target), load_weights(target, jnp.bfloat16)
    mtp = Eagle(head.config, kernels)
    drafter = AutoDrafter(mtp, learned_tokens=3, store_tokens=0) if PROGRAMS[name][0] == "auto" else mtp
    config = StepConfig(target.config, drafter, Verifier(), kernels, 64)
    models = EngineWeights(weights, with_borrowed(load_weights(head, jnp.bfloat16), weights))
    runner = Runner(config, models, replace(LIMITS, num_pages=16), jnp.bfloat16)
    text = check_no_sync(runner.programs.trace(PROGRAMS[name][2]), runner.state)
    assert ("mosaic_gpu" in text) == (kernels == "pallas")
    assert len(re.findall(r"tensor<4x4x128x128xf32> {[^%]*tf.aliasing_output", text)) == 2  # one for each layer


@pytest.mark.parametrize("shape", [programs.SAVE_SNAPSHOT, programs.RESTORE_SNAPSHOT], ids=["save", "restore"])
def test_a_snapshot_is_copied_in_place_without_a_sync(shape):
    config = StepConfig(RunningSumModel(**vars(CONFIG)), None, Verifier(), "xla", 64)
    runner = Runner(config, EngineWeights({}, {}), replace(LIMITS, num_snapshots=4096), jnp.float32)
    assert "while" not in runner.programs.trace(shape).lower(lowering_platforms=("cuda",)).as_text()
    memory, size = runner.programs[shape].memory_analysis(), runner.snapshots[0].nbytes
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes < size / 100


def test_a_step_with_both_shortlists_does_not_sync(monkeypatch):
    monkeypatch.setattr(sampler, "LARGE_VOCABULARY", 0)
    monkeypatch.setattr(sampler, "LARGE_BATCH_LOGITS", 0)
    runner = make_runner(None, Verifier(), "xla")
    assert "x80xf32" in check_no_sync(runner.programs.trace(Shape("decode", 3, 4)), runner.state)


def with_a_loop(lengths):
    return lax.cond(lengths[0] > 0, lambda: lax.fori_loop(0, lengths[0], lambda _, x: x + 1, lengths), lambda: lengths)


def with_a_loop_on_a_gpu(lengths):
    return lax.platform_dependent(lengths, cpu=jnp.negative, default=with_a_loop)


def with_a_callback(lengths):
    return jax.pure_callback(lambda x: x, lengths, lengths)


@pytest.mark.parametrize(
    ("flaw", "donate", "complaint"),
    [
        (with_a_loop, 1, "while_loop"),
        (with_a_loop_on_a_gpu, 1, "while_loop"),
        (with_a_callback, 1, "callback"),
        (jnp.negative, (), "not aliased"),
    ],
)
def test_the_check_fails_on_a_flawed_step(flaw, donate, complaint):
    _, _, shape = PROGRAMS["ngram"]
    runner = make_runner("ngram", Verifier(), "xla")

    @functools.partial(jax.jit, donate_argnums=donate)
    def step(models, state, plan):
        state, emitted = decode(runner.config, 3, models, state, plan.unpack())
        return state, emitted, flaw(state.slots.lengths)

    with pytest.raises(AssertionError, match=complaint):
        check_no_sync(step.trace(runner.weights, runner.state, runner.programs.empty_plan(shape)), runner.state)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_compiled_step_has_no_temporary_the_size_of_a_pool(dtype):
    method, verifier, shape = PROGRAMS["draft model"]
    runner = make_runner(method, verifier, "xla", dtype)
    memory, pool = runner.programs[shape].memory_analysis(), runner.state.caches[0].nbytes
    assert memory.alias_size_in_bytes >= 4 * pool
    assert memory.temp_size_in_bytes < pool / 2


@pytest.mark.gpu
@pytest.mark.parametrize("has_grammar", [False, True])
@pytest.mark.parametrize(
    ("target", "drafter", "method", "overlaps"),
    [
        ("target", FAMILY / "draft", "standard", False),
        ("target", FAMILY / "eagle3", "coupled", True),
        ("hybrid", "mtp", "coupled", False),
        ("hybrid", "mtp", "coupled", True),
        ("target", "auto", "coupled", True),
        ("hybrid", "auto", "coupled", False),
    ],
    ids=["draft", "eagle3", "hybrid", "hybrid_overlapped", "auto", "hybrid_auto"],
)
def test_a_call_returns_before_its_work_ends(target, drafter, method, overlaps, has_grammar, monkeypatch):
    """Each program is queued behind a long computation. One that synced could not return before that ends."""
    monkeypatch.setattr(programs, "overlap_is_faster", lambda config, tokens: overlaps)
    speculative = {"model": drafter, "num_speculative_tokens": 3, "rejection_sample_method": method}
    options = {"max_num_seqs": 2}
    every_option = {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1, "logit_bias": {5: 1.0}}
    never_ends = {"structured_outputs": {"regex": "[a-z ]{2000}"}} if has_grammar else {"ignore_eos": True}
    params = SamplingParams(max_tokens=100, logprobs=3, prompt_logprobs=3, **every_option, **never_ends)
    square = jax.random.normal(jax.random.key(0), (16384, 16384), jnp.bfloat16)
    long_work = jax.jit(lambda x: lax.fori_loop(0, 40, lambda _, y: jnp.tanh(y @ x), x))  # too few to fill the queue

    with LLM(FAMILY / target, speculative_config=speculative, **options) as llm:
        engine, prompt = loop_of(llm), {"prompt_token_ids": list(range(60))}

        def launches_that_returned_early():
            requests = [llm._frontend.prepare(prompt, params).requests[0] for _ in range(2)]
            engine.add(requests, lambda update: None)
            ahead, early = long_work(square), []
            for _ in range(5):
                engine._launch(batch := engine.scheduler.schedule())
                early.append(not ahead.is_ready() and not engine._in_flight[-1].output.tokens.words.is_ready())
            assert batch.depth == 3
            engine.abort(requests)
            while engine._in_flight:
                engine.step()
            return early

        # What happens only once may wait: compiling, building the graphs that it discards, and growing memory pools.
        rounds = [launches_that_returned_early() for _ in range(6)]
        print(rounds)
        assert all(map(all, rounds[3:]))
