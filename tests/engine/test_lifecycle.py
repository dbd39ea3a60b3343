"""Starting, refusing and closing."""

import subprocess
import sys

import jax
import pytest

from tests.engine.harness import MAX_LEN, Job, Recorder, engine_of, generate, is_idle, text


@pytest.mark.ray
def test_the_scheduler_needs_no_jax_and_no_import_starts_a_backend():
    code = """
import importlib, pkgutil, sys
import jaxspec, jaxspec.engine.scheduler, jaxspec.engine.depth
assert "jax" not in sys.modules
for module in pkgutil.walk_packages(jaxspec.__path__, "jaxspec."):
    if module.name != "jaxspec.__main__":
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            # Only the batch job's modules may need the optional ray extra.
            assert error.name == "ray" and module.name.startswith("jaxspec.batch."), (module.name, error)
assert not sys.modules["jax._src.xla_bridge"].backends_are_initialized()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("length", [MAX_LEN, MAX_LEN + 1])
def test_one_prompt_that_is_too_long_starts_none(make_llm, length):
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


def test_closing_frees_the_arrays_and_refuses_more_work(make_llm, drafter):
    job = Job(text(5), 30)
    with make_llm(drafter) as llm:
        stream, runner = llm.stream(job.prompt, job.params), engine_of(llm).runner
        next(stream)
    llm.close()
    assert all(array.is_deleted() for array in jax.tree.leaves((runner.models, runner.state)))
    for use in (lambda: generate(llm, [job]), lambda: list(stream), llm.warmup):
        with pytest.raises(ValueError, match="closed"):
            use()


def test_a_step_that_lost_the_race_with_close_takes_no_memory(make_llm):
    llm, job = make_llm(), Job(text(5), 30)
    stream, engine = llm.stream(job.prompt, job.params), engine_of(llm)
    next(stream)
    llm.close()
    with pytest.raises(ValueError, match="closed"):
        engine.step()
    assert all(array.is_deleted() for array in jax.tree.leaves(engine.runner.state))
