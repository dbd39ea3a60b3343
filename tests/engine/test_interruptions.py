"""A dropped stream or a Ctrl-C ends its own requests, and leaves the LLM and everyone else's as they were."""

import contextlib
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import jaxspec
from jaxspec import SamplingParams
from jaxspec.engine.loop import Engine
from tests.engine.harness import Job, engine_of, generate, is_idle, metrics_of, mixed_jobs, text, tighten, tokens_of

PACKAGE = str(Path(jaxspec.__file__).parent)
LONG = Job(text(6, seed=9), 40, seed=2)


@contextlib.contextmanager
def at_point(chosen, action):
    """Acts at one of the points where Python checks for signals: a call's start, or a builtin's return."""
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
    """A shell starts background jobs with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.fixture(autouse=True)
def never_spins(monkeypatch):
    """A lost request would make its caller step for ever."""
    step, budget = Engine.step, iter(range(50_000))

    def counted(engine):
        assert next(budget, None) is not None, "a request was lost"
        step(engine)

    monkeypatch.setattr(Engine, "step", counted)


def drain(stream):
    pieces = [output.outputs[0] for output in stream]
    tokens = [token for piece in pieces for token in piece.token_ids]
    return tokens, "".join(piece.text for piece in pieces), sum(len(piece.logprobs or ()) for piece in pieces)


def test_ctrl_c_at_any_point_spares_an_open_stream_and_the_next_call(make_llm, alone, tiny_draft):
    params = SamplingParams(seed=1, max_tokens=12, logprobs=0, ignore_eos=True)
    jobs = [Job(text(length, seed=length), 14) for length in (11, 9)]

    llm = make_llm({"model": tiny_draft}, enable_prefix_caching=False)

    def interrupt(point):
        stream = tighten(llm).stream(LONG.prompt, params)
        first = next(stream)
        with at_point(point, press_ctrl_c) as points, contextlib.suppress(KeyboardInterrupt):
            generate(llm, jobs)
            assert point is None, "the Ctrl-C was lost"
        assert not engine_of(llm).paused().locked()
        return points, drain([first, *stream])

    interrupt(None)  # compiles
    points, expected = interrupt(None)
    assert metrics_of(llm)["num_preemptions"] > 0
    # Every function is hit, however seldom it runs. A generator may be finalised, which swallows any exception.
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


def test_a_failed_launch_spares_an_open_stream(make_llm, alone, drafter):
    llm = make_llm(drafter)
    stream, runner = llm.stream(LONG.prompt, LONG.params), engine_of(llm).runner
    first = next(stream)

    def fail(batch, page_table):
        del runner.launch
        runner.state.cache[0].delete()  # as if donated
        raise MemoryError

    runner.launch = fail
    with pytest.raises(MemoryError):
        generate(llm, mixed_jobs())
    assert [drain([first, *stream])[0]] == alone([LONG])
    assert is_idle(llm)


@pytest.mark.parametrize("taken", [0, 1, 3])
def test_dropping_a_stream_frees_its_slot_and_pages_at_once(make_llm, alone, drafter, taken):
    llm = make_llm(drafter)
    stream = llm.stream(LONG.prompt, LONG.params)
    for _ in range(taken):
        next(stream)
    assert is_idle(llm) == (taken == 0)
    del stream
    assert is_idle(llm)
    assert tokens_of(generate(llm, mixed_jobs())) == alone(mixed_jobs())


def test_a_stream_may_be_collected_in_the_middle_of_a_step(make_llm, alone, drafter):
    llm, jobs = make_llm(drafter), mixed_jobs()[:5]
    generate(llm, jobs)
    for point in range(100, 2000, 150):
        streams = [llm.stream(LONG.prompt, LONG.params)]
        next(streams[0])
        with at_point(point, streams.clear):
            outputs = generate(llm, jobs)
        assert not streams
        assert tokens_of(outputs) == alone(jobs)
        assert is_idle(llm)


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
