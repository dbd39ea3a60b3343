"""Runs tasks through a model, and saves each row's record as it finishes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from jaxspec.batch.request import Dialect, Record
from jaxspec.batch.source import Row
from jaxspec.batch.tasks import Task
from jaxspec.protocol.request import Request
from jaxspec.protocol.response import sample_error

if TYPE_CHECKING:
    from jaxspec.frontend import Frontend, Generation

Save = Callable[[int, Record], None]  # Takes a row's line number and its record.


def answer_tasks(frontend: "Frontend", dialect: Dialect, tasks: Iterable[Task], save: Save) -> None:
    running: dict[Generation, Row] = {}

    def generations() -> Iterator["Generation"]:
        for row, request in tasks:
            prepared = request if isinstance(request, str) else _prepare(frontend, request)
            if isinstance(prepared, str):
                save(row.line, dialect.failure(row, prepared))
            else:
                running[prepared] = row
                yield prepared

    with closing(frontend.run(generations())) as finished:
        for generation in finished:
            row, output = running.pop(generation), generation.output()
            if error := sample_error(output):
                save(row.line, dialect.failure(row, error))
            else:
                save(row.line, dialect.success(row, output, lambda: frontend.tokenizer))


def _prepare(frontend: "Frontend", request: Request) -> "Generation | str":
    """Returns the row's generation, or an error message if the row is invalid."""
    try:
        return request.prepare(frontend)
    except ValueError as error:
        return str(error)
