"""A conversation does not wait for the compiler."""

import contextlib
import os
import subprocess
import sys
import threading

import pytest

from jaxspec import SamplingParams
from jaxspec.bench.models import loop_of
from jaxspec.engine.device.programs import Shape
from tests.engine.harness import MAX_LEN, PAGE, SIZES, Job, Recorder, generate, text, tokens_of

WIDTH = MAX_LEN // PAGE
TWO_PREFILLS = {"max_num_batched_tokens": 64}  # Buckets of 2 and 4 segments.


@contextlib.contextmanager
def compiler_held(llm):
    """The background compiler gets nowhere until the end. Yields what the engine's thread has compiled itself."""
    loop, released, waited_for = loop_of(llm), threading.Event(), []
    trace = loop.runner.programs.trace

    def held_trace(shape):
        if threading.current_thread() is llm._frontend.engine._thread:
            waited_for.append(shape)
        else:
            assert released.wait(60)
        return trace(shape)

    loop.runner.programs.trace = held_trace
    try:
        yield waited_for
    finally:
        released.set()
        loop.stand_ins.compiler.wait()
        del loop.runner.programs.trace


def streamed(llm, job):
    return [token for output in llm.stream(job.prompt, job.params) for token in output.outputs[0].token_ids]


def compiled(llm, kind):
    return {(shape.size, shape.table_width) for shape in loop_of(llm).runner.programs.compiled if shape.kind == kind}


def test_larger_programs_stand_in_until_the_right_ones_are_compiled(make_llm, alone):
    check_larger_programs_stand_in(make_llm, None, alone)


@pytest.mark.slow
def test_larger_programs_stand_in_for_a_drafter_s_too(make_llm, drafter, alone):
    check_larger_programs_stand_in(make_llm, drafter, alone)


def check_larger_programs_stand_in(make_llm, drafter, alone):
    llm, job = make_llm(drafter, **TWO_PREFILLS), Job(text(9, seed=9), seed=1)
    generate(llm, [Job(text(5, seed), 8) for seed in range(4)])
    loop = loop_of(llm)
    for shape in [shape for shape in loop.runner.programs.compiled if (shape.kind, shape.size) == ("decode", 1)]:
        del loop.runner.programs.compiled[shape]
    with compiler_held(llm) as waited_for:
        assert [streamed(llm, job)] == alone([job]) and not waited_for
        assert (compiled(llm, "prefill"), compiled(llm, "decode")) == ({(4, WIDTH)}, {(4, WIDTH)})
    recorder = Recorder(llm)
    assert [streamed(llm, job)] == alone([job])
    assert not [batch for batch, _ in recorder.steps if batch.stand_in]


def test_smaller_programs_run_several_times_and_the_rows_take_turns(make_llm):
    llm, prompt = make_llm(**TWO_PREFILLS), Job(text(36, seed=1)).prompt
    generate(llm, [Job(text(5))])
    params, recorder = SamplingParams(n=3, seed=0, max_tokens=8, ignore_eos=True), Recorder(llm)
    with compiler_held(llm) as waited_for:
        pieces = [output.outputs[0] for output in llm.stream(prompt, params)]
    assert not waited_for and {len(batch.leases) for batch in recorder.decodes} == {1}
    first_end = next(i for i, piece in enumerate(pieces) if piece.finish_reason)
    assert all(sum(piece.index == index for piece in pieces[:first_end]) >= 4 for index in range(3))
    assert (compiled(llm, "prefill"), compiled(llm, "decode")) == ({(2, WIDTH), (4, WIDTH)}, {(1, WIDTH), (4, WIDTH)})
    for sample in llm.generate(prompt, params)[0].outputs:
        assert [
            token for piece in pieces if piece.index == sample.index for token in piece.token_ids
        ] == sample.token_ids


def test_the_next_turn_s_wider_programs_are_compiled_ahead(make_llm, monkeypatch):
    monkeypatch.setattr("jaxspec.engine.scheduling.limits.MIN_CONTEXT", 32)
    llm, params = make_llm(), SamplingParams(max_tokens=4, ignore_eos=True)
    llm.chat([{"role": "user", "content": "Hi"}], params)
    loop_of(llm).stand_ins.compiler.wait()
    with compiler_held(llm) as waited_for:
        (output,) = llm.chat([{"role": "user", "content": "And a longer message"}], params)
    assert len(output.prompt_token_ids) > 32 and not waited_for


def test_offline_requests_wait_for_the_right_program_and_compile_no_other(make_llm, alone, monkeypatch):
    job = Job(text(5), 8)
    expected = alone([job])
    monkeypatch.setattr("jaxspec.engine.scheduling.limits.MIN_CONTEXT", 16)
    llm = make_llm()
    generate(llm, [job] * 4)
    with compiler_held(llm) as waited_for:
        assert tokens_of(generate(llm, [job])) == expected
    assert waited_for == [Shape("decode", 1, 16 // PAGE)]
    assert compiled(llm, "decode") == {(1, 16 // PAGE), (4, 16 // PAGE)}


def test_a_better_depth_is_compiled_in_the_background(make_llm, alone):
    llm, job = make_llm({"method": "ngram"}, depth=None), Job(text(5))
    generate(llm, [job])
    loop_of(llm).depth.choose = lambda rows, context, usable: (7, rows)
    with compiler_held(llm) as waited_for:
        assert [streamed(llm, job)] == alone([job]) and not waited_for
    assert Shape("decode", 1, WIDTH, depth=7) in loop_of(llm).runner.programs.compiled


def test_a_failure_in_the_background_is_logged_and_the_stream_goes_on(make_llm, alone, caplog):
    llm, job = make_llm(), Job(text(5))
    generate(llm, [job] * 4)
    loop_of(llm).runner.programs.trace = lambda shape: 1 / 0
    assert [streamed(llm, job)] == alone([job])
    loop_of(llm).stand_ins.compiler.wait()
    assert caplog.text.count("could not compile") == 1


@pytest.mark.parametrize("end", ["close", "sleep"])
def test_ending_waits_for_the_program_in_progress_and_drops_the_rest(make_llm, end):
    llm, begun, traced = make_llm(), threading.Event(), []
    loop = loop_of(llm)
    compiler, trace = loop.stand_ins.compiler, loop.runner.programs.trace

    def trace_once_the_queue_is_dropped(shape):
        assert begun.wait(60)
        for _ in range(6000):
            threading.Event().wait(0.01 if compiler._queue else 0)
        traced.append(shape)
        return trace(shape)

    loop.runner.programs.trace = trace_once_the_queue_is_dropped
    for rows in (1, 4):
        compiler.ask(Shape("decode", rows, WIDTH))
    while len(compiler._queue) > 1:
        threading.Event().wait(0.01)
    begun.set()
    getattr(llm, end)()
    assert not compiler.is_busy and traced == [Shape("decode", 1, WIDTH)]


def test_a_warm_up_compiles_only_the_fixed_depth_and_shows_its_progress(make_llm, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    llm = make_llm({"method": "ngram"}, depth=3)
    llm.warmup()
    assert {shape.depth for shape in loop_of(llm).runner.programs.compiled if shape.kind == "decode"} == {3}
    assert "Compiling 4 programs" in capsys.readouterr().err


@pytest.mark.slow
def test_a_process_exits_cleanly_while_it_compiles_ahead(tiny_model, tmp_path):
    script = f"""
from jaxspec import LLM, SamplingParams
from jaxspec.engine.scheduling import limits

limits.MIN_CONTEXT = 32
llm = LLM({str(tiny_model)!r}, **{SIZES})
list(llm.stream("Hi", SamplingParams(max_tokens=2, ignore_eos=True)))
assert llm._frontend.engine.loop.stand_ins.compiler.is_busy
"""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment, timeout=300
    )
    assert (result.returncode, result.stderr) == (0, "")
