"""Times passes over the user's prompts on one engine."""

import threading
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

from jaxspec.engine.request import Round
from jaxspec.frontend import Frontend, progress_bar
from jaxspec.generation import Generation
from jaxspec.protocol.request import Request
from jaxspec.protocol.response import sample_error

Prompts = Mapping[str, Request]  # By each row's place in its file, as an error message names it.


@dataclass(frozen=True)
class Answer:
    prompt_ids: list[int]
    token_ids: list[int]
    rounds: list[Round]


@dataclass(frozen=True)
class Pass:
    seconds: float
    answers: list[list[Answer]]  # By prompt, then by sample.

    @property
    def samples(self) -> list[Answer]:
        return [answer for answers in self.answers for answer in answers]

    @property
    def num_tokens(self) -> int:
        return sum(len(answer.token_ids) for answer in self.samples)

    @property
    def speed(self) -> float:
        return self.num_tokens / self.seconds


def timed_passes(frontend: Frontend, prompts: Prompts, count: int) -> list[Pass]:
    """A pass that compiles anything, as the first always does, is left out and run again.

    Subtracting the compile time would not be exact, since the device goes on with the steps in flight meanwhile.
    """
    compiled = frontend.engine.loop.runner.programs.compiled
    passes: list[Pass] = []
    with progress_bar() as progress:
        task = progress.add_task("Warming up", total=count)
        while len(passes) < count:
            num_programs = len(compiled)
            latest = run_pass(frontend, prompts)
            if len(compiled) == num_programs:
                passes.append(latest)
            else:
                _compile_other_depths(frontend)
            progress.update(task, description="Timing", completed=len(passes))
    return passes


def run_pass(frontend: Frontend, prompts: Prompts) -> Pass:
    """Starts with nothing in the prefix cache or the store, so that it gains nothing from an earlier pass."""
    engine = frontend.engine
    engine.call(engine.loop.forget_cache).result()
    engine.call(engine.loop.runner.reset).result()
    places = {_prepare(frontend, place, request): place for place, request in prompts.items()}
    start = time.perf_counter()
    with closing(frontend.run(list(places))) as finished:
        for generation in finished:
            if error := sample_error(generation.output()):
                raise ValueError(f"{places[generation]}: {error}")
    seconds = time.perf_counter() - start
    return Pass(seconds, [_answers(generation) for generation in places])


def _prepare(frontend: Frontend, place: str, request: Request) -> Generation:
    try:
        generation = request.prepare(frontend)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    for sample in generation.requests:
        sample.rounds = []
    return generation


def _answers(generation: Generation) -> list[Answer]:
    return [
        Answer(each.tokens[: each.prompt_length], each.tokens[each.prompt_length :], each.rounds or [])
        for each in generation.requests
    ]


def _compile_other_depths(frontend: Frontend) -> None:
    """An engine puts off compiling a better depth until that pays, which it would in a long job but not in a pass."""
    engine, cancelled = frontend.engine, threading.Event()
    runner = engine.loop.runner
    used = {shape._replace(depth=0) for shape in runner.programs.compiled if shape.kind == "decode"}
    shapes = [shape for shape in engine.loop.shapes(with_grammars=True) if shape._replace(depth=0) in used]
    try:
        engine.call(lambda: runner.warm_up(shapes, cancelled.is_set)).result()
    finally:
        cancelled.set()  # After a Ctrl-C, closing the engine would otherwise wait for every program.
