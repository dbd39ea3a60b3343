"""Bounds the time and memory of a compile. Every loop that a user's input can lengthen counts its steps here."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

MAX_STEPS = 2_000_000  # A step takes about a microsecond or two.

_steps_left: ContextVar[int | None] = ContextVar("steps_left", default=None)


@contextmanager
def limited() -> Iterator[None]:
    previous = _steps_left.set(MAX_STEPS)
    try:
        yield
    except RecursionError:
        refuse_size("it is nested too deeply")
    finally:
        _steps_left.reset(previous)


def spend(steps: int) -> None:
    if (left := _steps_left.get()) is not None:
        if steps > left:
            refuse_size(f"compiling it takes more than {MAX_STEPS:,} steps")
        _steps_left.set(left - steps)


def refuse_size(reason: str) -> NoReturn:
    advice = "lower its lengths and counts, or simplify its patterns and unions"
    raise ValueError(f"the grammar is too large: {reason}; {advice}") from None
