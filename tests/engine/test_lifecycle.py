"""How an engine starts, refuses bad calls and closes."""

import gc
import subprocess
import sys
import threading

import jax
import pytest

from tests.engine.harness import MAX_LEN, Job, Recorder, generate, is_idle, loop_of, stalled_after, text
from tests.tiny import FAMILY


@pytest.mark.ray
def test_the_scheduler_needs_no_jax_and_no_import_starts_a_backend():
    code = """
import importlib, pkgutil, sys
import jaxspec, jaxspec.engine.scheduling.scheduler, jaxspec.engine.scheduling.depth
assert "jax" not in sys.modules
for module in pkgutil.walk_packages(jaxspec.__path__, "jaxspec."):
    if module.name != "jaxspec.__main__":
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            user_of_extra = {"ray": "jaxspec.batch.", "tunix": "jaxspec.tunix"}[error.name]
            assert module.name.startswith(user_of_extra), (module.name, error)
assert not sys.modules["jax._src.xla_bridge"].backends_are_initialized()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("length", [MAX_LEN, MAX_LEN + 1])
def test_no_prompt_starts_if_one_is_too_long(make_llm, length):
    llm = make_llm()
    recorder = Recorder(llm)
    with pytest.raises(ValueError, match=f"{length} tokens.*max_model_len={MAX_LEN}"):
        generate(llm, [*[Job(text(5))] * 20, Job(text(length))])
    assert not recorder.steps
    assert is_idle(llm)


def test_unknown_options_are_refused_by_name(make_llm):
    with pytest.raises(ValueError, match="swap_space"):
        make_llm(swap_space=4)
    with pytest.raises(ValueError, match="speculative_token_tree"):
        make_llm({"method": "ngram", "speculative_token_tree": "[]"})
    with pytest.raises(ValueError, match="lora_request"):
        make_llm().generate("a", lora_request=object())


def is_freed(runner):
    return all(array.is_deleted() for array in jax.tree.leaves((runner.weights, runner.state)))


def test_closing_frees_the_arrays_and_refuses_more_work(make_llm, drafter):
    llm, job = make_llm(drafter), Job(text(5), 30)
    engine = llm._frontend.engine
    started, unstarted = (llm.stream(job.prompt, job.params) for _ in range(2))
    with stalled_after(llm, 1), llm:
        next(started)
    llm.close()
    assert is_freed(engine.loop.runner)
    uses = [lambda: generate(llm, [job]), lambda: list(started), lambda: list(unstarted), lambda: engine.call(int)]
    for use in [*uses, llm.warmup]:
        with pytest.raises(ValueError, match="closed"):
            use()


def test_a_dropped_llm_closes_once_its_last_stream_is_dropped(make_llm, alone):
    llm, job = make_llm(), Job(text(5), 30)
    stream, thread, runner = llm.stream(job.prompt, job.params), llm._frontend.engine._thread, loop_of(llm).runner
    del llm
    assert [[token for output in stream for token in output.outputs[0].token_ids]] == alone([job])
    del stream
    thread.join(60)
    assert not thread.is_alive()
    assert is_freed(runner)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_llm_may_be_collected_on_its_own_thread(make_llm):
    owners, dropped = [make_llm()], threading.Event()
    thread, runner = owners[0]._frontend.engine._thread, loop_of(owners[0]).runner
    owners[0]._frontend.engine.call(lambda: (dropped.wait(60), owners.clear(), gc.collect()))
    dropped.set()
    thread.join(60)
    assert not thread.is_alive()
    assert is_freed(runner)


def test_the_engine_keeps_the_default_device_that_it_was_built_under(make_llm):
    with jax.default_device(jax.devices()[-1]):
        llm = make_llm()
    assert llm._frontend.engine.call(lambda: jax.config.jax_default_device).result() == jax.devices()[-1]


def test_one_call_reaches_the_scheduler_in_one_message(make_llm):
    llm, sizes = make_llm(), []
    loop = loop_of(llm)
    add = loop.add
    loop.add = lambda requests, sink: (sizes.append(len(requests)), add(requests, sink))
    generate(llm, [Job(text(5), 2)] * 30)
    assert sizes == [30]


@pytest.mark.slow
def test_a_script_that_ends_with_steps_on_the_device_exits_cleanly():
    code = """
import atexit, sys, threading
@atexit.register
def generate_after_jaxspec_has_prepared_for_exit():
    print(len(llm.generate(["import os"] * 16, SamplingParams(stop="s", temperature=0))))
    # An engine thread that is still alive here aborts the process only now and then.
    assert "jaxspec-engine" not in [thread.name for thread in threading.enumerate()]
from jaxspec import LLM, SamplingParams
drafter = {"method": "ngram", "num_speculative_tokens": 32}
llm = LLM(sys.argv[1], speculative_config=drafter, max_model_len=1024, max_num_seqs=16)
stream = llm.stream("import os", SamplingParams(n=16, max_tokens=None, ignore_eos=True))
for _ in range(40):
    next(stream)
"""
    result = subprocess.run([sys.executable, "-c", code, FAMILY / "target"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "16\n", "")
