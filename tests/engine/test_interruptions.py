"""Threads share one LLM. A closed stream or a Ctrl-C ends only its own requests, and the LLM stays usable."""

import contextlib
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import pytest

import jaxspec
from jaxspec import SamplingParams
from tests.engine.harness import (
    Job,
    generate,
    is_idle,
    loop_of,
    metrics_of,
    mixed_jobs,
    stalled_after,
    text,
    tighten,
    tokens_of,
)

PACKAGE = str(Path(jaxspec.__file__).parent)
LONG = Job(text(6, seed=9), 40, seed=2)
TIMEOUT = 300  # Seconds. It only turns a hang into a failure.


@contextlib.contextmanager
def at_point(chosen, action):
    """Runs `action` at the chosen point among those where Python checks for signals: calls and builtins' returns."""
    points = []

    def count(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            points.append(frame.f_code.co_qualname)
            if len(points) - 1 == chosen:
                action()

    sys.setprofile(count)
    try:
        yield points
    finally:
        sys.setprofile(None)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """Restores Python's own handler, because a shell starts background jobs with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def drain(stream):
    pieces = [output.outputs[0] for output in stream]
    tokens = [token for piece in pieces for token in piece.token_ids]
    return tokens, "".join(piece.text for piece in pieces), sum(len(piece.logprobs or ()) for piece in pieces)


def test_ctrl_c_at_any_point_leaves_an_open_stream_and_the_next_call_intact(make_llm, alone, tiny_draft):
    params = SamplingParams(seed=1, max_tokens=12, logprobs=0, ignore_eos=True)
    jobs = [Job(text(length, seed=length), 20) for length in (11, 9)]

    llm = make_llm({"model": tiny_draft}, enable_prefix_caching=False)

    def interrupt(point):
        stream = tighten(llm).stream(LONG.prompt, params)
        first = next(stream)
        with at_point(point, press_ctrl_c) as points, contextlib.suppress(KeyboardInterrupt):
            generate(llm, jobs)
            assert point is None, "the Ctrl-C was lost"
        return points, drain([first, *stream])

    interrupt(None)  # The first run compiles the programs.
    points, expected = interrupt(None)
    assert metrics_of(llm)["num_preemptions"] > 0
    # Points are picked by function, so that rare functions are interrupted too. Generator expressions are skipped,
    # because Python discards an exception that is raised while it finalises one.
    by_function = {}
    for index, name in enumerate(points):
        if "<genexpr>" not in name:
            by_function.setdefault(name, []).append(index)
    pick = random.Random(0).choice
    for name, indices in by_function.items():
        for point in {pick(indices), pick(indices)}:
            assert interrupt(point)[1] == expected, name
            assert is_idle(llm), name
    assert tokens_of(generate(llm, jobs)) == alone(jobs)


def test_ctrl_c_while_waiting_aborts_the_requests(make_llm):
    llm, main = make_llm(), threading.main_thread().ident

    def interrupt_once(number, frame):
        signal.signal(signal.SIGINT, lambda number, frame: None)
        raise KeyboardInterrupt

    # The signal is repeated, because Python misses one that arrives just as a thread begins to wait.
    loop_of(llm).step = lambda: (signal.pthread_kill(main, signal.SIGINT), time.sleep(0.01))
    signal.signal(signal.SIGINT, interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        generate(llm, [LONG] * 6)
    assert is_idle(llm)
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.parametrize("reset_fails", [False, True])
def test_a_failed_launch_reaches_every_caller_and_the_next_call_works(make_llm, alone, drafter, reset_fails):
    llm = make_llm(drafter)
    stream, loop = llm.stream(LONG.prompt, LONG.params), loop_of(llm)
    runner, add = loop.runner, loop.add

    def fail(*arguments):
        jax.tree.leaves(runner.state.caches)[0].delete()  # A real launch would have donated it.
        raise MemoryError

    def add_and_fail(*arguments):
        add(*arguments)
        loop.step = fail

    with stalled_after(llm, 1):
        next(stream)
        loop.add = add_and_fail
        if reset_fails:
            runner.reset = fail
        with pytest.raises(MemoryError):
            generate(llm, mixed_jobs())
        assert is_idle(llm)
    with pytest.raises(MemoryError):
        list(stream)
    del loop.add
    if reset_fails:
        del runner.reset
        with pytest.raises((RuntimeError, ValueError), match="deleted"):
            generate(llm, [LONG])
    assert tokens_of(generate(llm, mixed_jobs())) == alone(mixed_jobs())
    assert is_idle(llm)


@pytest.mark.parametrize("taken", [0, 1, 3])
def test_dropping_a_stream_frees_its_slot_and_pages_at_once(make_llm, alone, drafter, taken):
    llm = make_llm(drafter)
    stream = llm.stream(LONG.prompt, LONG.params)
    with stalled_after(llm, 10):
        for _ in range(taken):
            next(stream)
        assert is_idle(llm) == (taken == 0)
        del stream
        assert is_idle(llm)
    assert tokens_of(generate(llm, mixed_jobs())) == alone(mixed_jobs())


def test_another_thread_can_close_a_stream_whose_reader_is_waiting(make_llm):
    llm, has_read = make_llm(), threading.Event()
    stream = llm.stream(LONG.prompt, LONG.params)
    with ThreadPoolExecutor() as pool, stalled_after(llm, 1):
        reader = pool.submit(lambda: [has_read.set() for _ in stream])
        assert has_read.wait(TIMEOUT)
        assert not is_idle(llm)
        stream.close()
        assert len(reader.result(TIMEOUT)) < LONG.max_tokens
        assert is_idle(llm)


def test_a_stream_may_be_collected_in_the_middle_of_a_step(make_llm, alone, drafter):
    llm, jobs = make_llm(drafter), mixed_jobs()[:5]
    streams, runner = [llm.stream(LONG.prompt, LONG.params)], loop_of(llm).runner
    launch = runner.launch
    with stalled_after(llm, 1):
        next(streams[0])
        runner.launch = lambda *arguments: (streams.clear(), launch(*arguments))[1]
    assert tokens_of(generate(llm, jobs)) == alone(jobs)
    assert not streams
    assert is_idle(llm)


def test_eight_threads_get_their_own_text_while_one_stream_is_not_read(make_llm, alone, drafter):
    llm, jobs, start = tighten(make_llm(drafter)), mixed_jobs(), threading.Barrier(8)
    expected = dict(zip([*jobs, LONG], alone([*jobs, LONG]), strict=True))
    unread = llm.stream(LONG.prompt, LONG.params)
    first = next(unread)

    def work(seed):
        pick = random.Random(seed)
        start.wait(TIMEOUT)
        for _ in range(3):
            *generated, streamed, aborted = pick.sample(jobs, 4)
            params = [replace(job.params, logprobs=20) for job in generated]
            for job, output in zip(generated, llm.generate([job.prompt for job in generated], params), strict=True):
                assert output.outputs[0].token_ids == expected[job]
                assert len(output.outputs[0].logprobs) == len(expected[job])
            assert drain(llm.stream(streamed.prompt, streamed.params))[0] == expected[streamed]
            with contextlib.closing(llm.stream(aborted.prompt, aborted.params)) as stream:
                assert next(stream).outputs[0].token_ids == expected[aborted][:1]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8), timeout=TIMEOUT))
    assert is_idle(llm), "the stream that nobody reads still holds its slot"
    assert drain([first, *unread])[0] == expected[LONG]


def test_threads_share_an_llm_while_the_main_one_is_interrupted(make_llm, alone, drafter):
    llm, jobs, done = tighten(make_llm(drafter)), mixed_jobs(), threading.Event()
    generate(llm, jobs)
    expected, (expected_stream,) = alone(jobs), alone([LONG])

    def repeat(work, expected):
        assert work() == expected
        while not done.is_set():
            assert work() == expected

    with ThreadPoolExecutor() as pool:
        workers = [
            pool.submit(repeat, lambda: tokens_of(generate(llm, jobs)), expected),
            pool.submit(repeat, lambda: drain(llm.stream(LONG.prompt, LONG.params))[0], expected_stream),
        ]
        try:
            for point in range(100, 1500, 200):
                with contextlib.suppress(KeyboardInterrupt), at_point(point, press_ctrl_c):
                    generate(llm, jobs)
        finally:
            done.set()
    for worker in workers:
        worker.result()
    assert tokens_of(generate(llm, jobs)) == expected
    assert is_idle(llm)


def interrupt_waiting_main_thread(interrupted):
    time.sleep(0.5)  # Python misses a signal that arrives just as a thread begins to wait.
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    assert interrupted.wait(60)


def test_ctrl_c_ends_a_warm_up(make_llm, monkeypatch):
    llm, interrupted = make_llm(), threading.Event()
    programs = loop_of(llm).runner.programs
    trace = programs.trace

    def trace_after_ctrl_c(shape):
        interrupt_waiting_main_thread(interrupted)
        return trace(shape)

    monkeypatch.setattr(programs, "trace", trace_after_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        llm.warmup()
    interrupted.set()
    assert not loop_of(llm).runner.programs.compiled


def test_closing_again_after_ctrl_c_still_waits_for_the_engine(make_llm):
    engine, interrupted = make_llm()._frontend.engine, threading.Event()

    def interrupt_close():
        while not engine._thread.stopping:
            time.sleep(0.01)
        interrupt_waiting_main_thread(interrupted)
        time.sleep(0.2)

    engine.call(interrupt_close)
    with pytest.raises(KeyboardInterrupt):
        engine.close()
    interrupted.set()
    engine.close()
    assert engine.loop.runner.state.page_table.is_deleted()
