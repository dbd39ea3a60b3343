"""Runs tasks through a model, and saves each row's record as it finishes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from jaxspec.batch.request import Dialect, Record, Request
from jaxspec.batch.source import Row
from jaxspec.batch.tasks import Task

if TYPE_CHECKING:
    from jaxspec.frontend import Frontend, Generation

Save = Callable[[int, Record], None]  # Takes a row's line number and its record.


def answer_tasks(frontend: "Frontend", dialect: Dialect, tasks: Iterable[Task], save: Save) -> None:
    running: dict[Generation, Row] = {}

    def token_bytes(token: int) -> bytes:
        """Gets the tokenizer only when it is needed, since a frontend may have none."""
        return frontend.tokenizer.token_bytes(token)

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
            errors = [str(sample.stop_reason) for sample in output.outputs if sample.finish_reason == "error"]
            save(row.line, dialect.failure(row, errors[0]) if errors else dialect.success(row, output, token_bytes))


def _prepare(frontend: "Frontend", request: Request) -> "Generation | str":
    """Returns the row's generation, or an error message if the row is invalid."""
    try:
        if request.messages is None:
            return frontend.prepare(request.prompt, request.params)
        request.check_template_uses_tools(frontend.tokenizer)
        return frontend.prepare_chat(request.messages, request.params, request.template_options, request.tool_use)
    except ValueError as error:
        return str(error)
