"""`update_weights`, `sleep`, `wake_up` and `reset_prefix_cache`. The reference is always a fresh load."""

import contextlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxspec import SamplingParams
from jaxspec.engine.device import weights as weights_module
from jaxspec.loading.convert import convert
from tests.engine.harness import Job, generate, is_idle, loop_of, metrics_of, stalled_after, text, tokens_of
from tests.loading.fp8_checkpoints import by_blocks, write_twins
from tests.tiny import write_model

JOBS = [Job(text(21), 12), Job(text(21) + text(3, seed=1), 12, seed=3)]
NORM = "model.norm.weight"


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("trained"), noise=0.5)


@pytest.fixture(scope="module")
def after(make_llm, trained, alone):
    tokens = tokens_of(generate(make_llm(model=trained), JOBS))
    assert all(new != old for new, old in zip(tokens, alone(JOBS), strict=True))
    return tokens


@contextlib.contextmanager
def compiles(caplog):
    """Gives the names of all that XLA compiles, on any thread."""
    names = []
    caplog.clear()
    jax.config.update("jax_log_compiles", True)
    try:
        with caplog.at_level(logging.WARNING):
            yield names
    finally:
        jax.config.update("jax_log_compiles", False)
        names += [message.split()[1] for message in caplog.messages if message.startswith("Compiling ")]


def drafts_of(outputs):
    return [output.metrics.speculative_decoding for output in outputs]


def test_an_update_equals_a_fresh_load_with_a_warm_cache_and_a_drafter(make_llm, drafter, trained, after):
    llm = make_llm(drafter)
    generate(llm, JOBS)
    assert generate(llm, JOBS)[0].num_cached_tokens > 0
    llm.update_weights(tensors_of(trained))
    outputs = generate(llm, JOBS)
    assert tokens_of(outputs) == after and outputs[0].num_cached_tokens == 0
    # A head borrows the target's embedding, so equal drafts show that it has the new one.
    assert drafts_of(outputs) == drafts_of(generate(make_llm(drafter, model=trained), JOBS))


def test_only_the_first_update_from_the_device_compiles_and_only_to_join_tensors(make_llm, trained, after, caplog):
    llm, on_host = make_llm(), tensors_of(trained)
    on_device = jax.device_put(on_host)
    generate(llm, JOBS)
    with compiles(caplog) as first:
        llm.update_weights(on_device)
    with compiles(caplog) as later:
        for tensors in (on_device, on_host, on_host.items()):
            llm.update_weights(tensors)
            assert tokens_of(generate(llm, JOBS)) == after
        jax.jit(lambda x: x + 1)(np.ones(3))  # This shows that compiles are seen.
    assert set(first) <= {"jit(_join)"} and later == ["jit(<lambda>)"]


def test_the_trainer_may_donate_or_overwrite_its_arrays(make_llm, trained, after):
    for as_array, spoil in [(jnp.array, lambda array: array.delete()), (np.array, lambda array: array.fill(0))]:
        llm, tensors = make_llm(), {name: as_array(x) for name, x in tensors_of(trained).items()}
        llm.update_weights(tensors)
        for array in tensors.values():
            spoil(array)
        assert tokens_of(generate(llm, JOBS)) == after


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "fp8"}])
@pytest.mark.parametrize("as_array", [np.array, jnp.array])
@pytest.mark.parametrize("is_tied", [False, True])
def test_an_update_casts_rounds_and_ties_as_loading_does(make_llm, tmp_path, options, as_array, is_tied):
    def tie(tensors):
        tensors["lm_head"] = tensors["model.embed_tokens"]

    old, new = (write_model(tmp_path / str(noise), noise=noise, edit=tie if is_tied else None) for noise in (0, 1))
    for config in (old / "config.json", new / "config.json") if is_tied else ():
        config.write_text(config.read_text().replace("{", '{"tie_word_embeddings": true, ', 1))
    llm, fresh = make_llm(model=old, **options), make_llm(model=new, **options)
    llm.update_weights({name: as_array(x) for name, x in tensors_of(new).items()})
    jax.tree.map(np.testing.assert_array_equal, loop_of(llm).runner.weights, loop_of(fresh).runner.weights)


def test_a_checkpoint_in_fp8_keeps_its_grid_of_scales(make_llm, tiny_model, trained, tmp_path):
    llm = make_llm(model=write_twins(tiny_model, tmp_path, by_blocks((16, 16)))[0])
    llm.update_weights(tensors_of(trained))
    weights, name = loop_of(llm).runner.weights.target, "layers.0.mlp.down"
    assert weights[f"{name}.scale"].shape == (2, 4)
    widened = np.asarray(weights[f"{name}.weight"], "float32") * np.kron(weights[f"{name}.scale"], np.ones((16, 16)))
    given = tensors_of(trained)["model.layers.0.mlp.down_proj.weight"]
    np.testing.assert_allclose(widened, given, rtol=1 / 16, atol=1e-5)
    assert generate(llm, JOBS)[0].finished


def test_the_drafter_is_updated_on_its_own(make_llm, tiny_model, trained, alone):
    llm = make_llm({"model": trained})
    assert drafts_of(generate(llm, JOBS))[0].draft_acceptance_rate < 0.9
    llm.update_weights(tensors_of(tiny_model), drafter=True)
    outputs = generate(llm, JOBS)
    assert tokens_of(outputs) == alone(JOBS) and drafts_of(outputs)[0].draft_acceptance_rate == 1


def test_a_head_is_updated_from_its_published_tensors(make_llm, tiny_heads, tiny_model, tmp_path):
    head = tmp_path / "head"
    convert(str(tiny_heads["eagle3"]), head, target=str(tiny_model), revision=None, dtype="auto", layout="speculators")
    llm, tensors = make_llm({"model": head}), tensors_of(head)
    tensors = {name: x[::-1].copy() if name.endswith("proj.weight") else x for name, x in tensors.items()}
    save_file(tensors, head / "model.safetensors")
    fresh = make_llm({"model": head})
    llm.update_weights(jax.device_put(tensors), drafter=True)
    jax.tree.map(np.testing.assert_array_equal, loop_of(llm).runner.weights, loop_of(fresh).runner.weights)


def test_a_target_that_drafts_for_itself_is_updated_once(make_llm, tiny_model, trained, after):
    llm = make_llm({"model": tiny_model})
    llm.update_weights(tensors_of(trained))
    outputs = generate(llm, JOBS)
    assert tokens_of(outputs) == after and drafts_of(outputs)[0].draft_acceptance_rate == 1
    with pytest.raises(ValueError, match="weights of its own"):
        llm.update_weights(tensors_of(trained), drafter=True)


def deleted():
    array = jnp.ones(32)
    array.delete()
    return array


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: {"model.norm.bias": np.ones(32, "float32")}, "model.norm.bias"),
        (lambda: {NORM: np.ones(31, "float32")}, r"shape \(31,\)"),
        (lambda: {NORM: np.ones(32, "int32")}, "I32"),
        (lambda: {NORM: [1.0] * 32}, "JAX or NumPy"),
        (lambda: {NORM: deleted()}, "deleted"),
        (lambda: {"model.layers.1.self_attn.k_proj.weight": None}, "together"),
    ],
)
def test_a_wrong_update_changes_nothing_and_harms_no_request(make_llm, trained, alone, change, cause):
    llm, job = make_llm(), JOBS[0]
    tensors = {name: x for name, x in (tensors_of(trained) | change()).items() if x is not None}
    with stalled_after(llm, 1):
        stream = llm.stream(job.prompt, job.params)
        outputs = [next(stream)]
        with pytest.raises(ValueError, match=f"no weight was updated: .*{cause}"):
            llm.update_weights(tensors)
    assert [[token for piece in tokens_of([*outputs, *stream]) for token in piece]] == alone([job])


def test_an_update_that_fails_midway_stops_generation_until_it_is_repeated(make_llm, trained, after, monkeypatch):
    llm, place, calls = make_llm(), weights_module.place_update, iter(range(99))

    def fail_third(*arguments):
        if next(calls) == 2:
            raise MemoryError
        return place(*arguments)

    monkeypatch.setattr(weights_module, "place_update", fail_third)
    with pytest.raises(MemoryError):
        llm.update_weights(tensors_of(trained))
    with pytest.raises(ValueError, match=r"lacks .* update_weights"):
        generate(llm, JOBS)
    llm.update_weights(tensors_of(trained))
    assert tokens_of(generate(llm, JOBS)) == after


def test_a_running_request_continues_as_a_fresh_load_would(make_llm, trained):
    llm, job = make_llm(async_scheduling=False), JOBS[0]
    with stalled_after(llm, 3):
        stream = llm.stream(job.prompt, job.params)
        start = tuple(next(stream).outputs[0].token_ids[0] for _ in range(3))
        llm.update_weights(tensors_of(trained))
    rest = [token for piece in tokens_of(stream) for token in piece]
    assert [rest] == tokens_of(generate(make_llm(model=trained), [Job(job.tokens + start, job.max_tokens - 3)]))
    assert is_idle(llm)


def test_resetting_the_prefix_cache_turns_hits_into_misses(make_llm, alone):
    llm = make_llm()
    generate(llm, JOBS)
    assert llm.reset_prefix_cache()
    assert [generate(llm, JOBS[:1])[0].num_cached_tokens for _ in range(2)] == [0, 20]


def test_sleep_frees_the_device_and_the_prefix_cache_does_not_outlive_it(make_llm, drafter, alone):
    llm = make_llm(drafter, enable_sleep_mode=True)
    generate(llm, JOBS)
    runner, programs = loop_of(llm).runner, metrics_of(llm)["compiled_programs"]
    llm.sleep()
    assert llm.is_sleeping() and all(x.is_deleted() for x in jax.tree.leaves((runner.weights, runner.state)))
    llm.wake_up(["weights"])
    for use in (lambda: generate(llm, JOBS), llm.warmup):
        with pytest.raises(ValueError, match="asleep; call wake_up for 'kv_cache'"):
            use()
    llm.wake_up(["kv_cache"])
    outputs = generate(llm, JOBS)
    assert tokens_of(outputs) == alone(JOBS) and outputs[0].num_cached_tokens == 0
    assert not llm.is_sleeping() and metrics_of(llm)["compiled_programs"] == programs


def test_waking_from_level_2_refuses_to_generate_until_every_weight_is_back(make_llm, tiny_heads, trained, after):
    llm, tensors = make_llm({"model": tiny_heads["eagle3"]}), tensors_of(trained)
    norm = tensors.pop(NORM)
    llm.sleep(level=2)
    llm.wake_up(["weights"])
    llm.update_weights(tensors)
    llm.wake_up(["kv_cache"])
    with pytest.raises(ValueError, match=f"lacks 1 of its weights, such as '{NORM}'"):
        generate(llm, JOBS)
    llm.update_weights({NORM: norm})
    assert tokens_of(generate(llm, JOBS)) == after


def test_an_update_during_sleep_is_not_undone_by_waking(make_llm, trained, after):
    llm = make_llm()
    llm.sleep()
    llm.update_weights(tensors_of(trained))
    llm.wake_up()
    assert tokens_of(generate(llm, JOBS)) == after


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_the_mode_says_what_becomes_of_open_requests(make_llm, alone, level, mode):
    llm, job = make_llm(), Job(text(5), 40)
    loop, stream = loop_of(llm), llm.stream(job.prompt, job.params)
    with stalled_after(llm, 1):
        outputs, finish = [next(stream)], loop.finish_pending_steps
        # The engine may step again from the moment that it starts to fall asleep.
        loop.finish_pending_steps = lambda: (setattr(loop, "step", type(loop).step.__get__(loop)), finish())
        llm.sleep(level, mode)
    assert len(loop.open_requests) == (mode == "keep")
    llm.wake_up()
    outputs += stream
    tokens, (expected,) = [token for piece in tokens_of(outputs) for token in piece], alone([job])
    assert outputs[-1].outputs[0].finish_reason == ("abort" if mode == "abort" else "length")
    assert tokens == expected[: len(tokens)] and (len(tokens) == 40) == (mode != "abort")
    assert is_idle(llm)


def test_wrong_arguments_are_refused(make_llm):
    llm = make_llm()
    calls = {
        "level": lambda: llm.sleep(3),
        "mode": lambda: llm.sleep(1, "later"),
        "tags": lambda: llm.wake_up("weights"),
        "none of the model's": lambda: llm.update_weights({}),
        "weights of its own": lambda: llm.update_weights({}, drafter=True),
    }
    for cause, call in calls.items():
        with pytest.raises(ValueError, match=cause):
            call()
    assert llm.generate("a", SamplingParams(max_tokens=1))[0].finished
