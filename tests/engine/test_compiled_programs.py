"""Compiled programs leave memory with their engine, and a damaged one on disk is replaced."""

import gc
import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxspec.engine.device import programs
from jaxspec.engine.device.startup import start_jax
from tests.engine.harness import Job, generate, text


def test_a_closed_engine_keeps_no_compiled_program(make_llm, monkeypatch):
    def live_programs():
        gc.collect()
        names = [program.hlo_modules()[0].name for program in jax.devices()[0].client.live_executables()]
        return names.count("jit__prefill") + names.count("jit__decode")

    monkeypatch.setattr(programs, "jit_steps", programs.jit_steps.__wrapped__)  # undoes the sharing between tests
    before = live_programs()
    with make_llm() as llm:
        generate(llm, [Job(text(3), 2)])
        assert live_programs() == before + 2
    assert live_programs() == before


@pytest.fixture
def empty_compile_cache(tmp_path):
    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: getattr(jax.config, name) for name in settings}
    for values in (settings, before):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        if values is settings:
            yield tmp_path


def test_a_damaged_entry_of_the_compile_cache_is_replaced(empty_compile_cache):
    def compile_anew():
        jax.jit(lambda x: x * 3).lower(1.0).compile()

    start_jax()
    compile_anew()
    (entry,) = empty_compile_cache.glob("jit__lambda*-cache")
    os.truncate(entry, 100)
    with pytest.warns(UserWarning, match="Error reading persistent compilation cache"):
        compile_anew()
    assert entry.stat().st_size > 100
