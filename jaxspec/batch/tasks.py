"""Turns the input into this shard's tasks. A task is a row with either its request or the reason why it is invalid."""

import re
import reprlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Self

from jaxspec import checks
from jaxspec.batch.formats import Format, read_rows
from jaxspec.batch.openai_dialect import OpenAIDialect, is_openai_row
from jaxspec.batch.plain_dialect import PlainDialect
from jaxspec.batch.request import Defaults, Dialect
from jaxspec.batch.source import Row, Source
from jaxspec.protocol.request import Request

DIALECT_WITHIN_ROWS = 100

Task = tuple[Row, Request | str]


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
        if not match or int(match[1]) >= int(match[2]):
            checks.refuse("--shard", "I/N with I from 0 to N - 1, such as 0/4", text)
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def __contains__(self, row: Row) -> bool:
        return (row.number - 1) % self.count == self.index


def detect_dialect(source: Source, file_format: Format, column: str | None, defaults: Defaults, model: str) -> Dialect:
    first_rows = [is_openai_row(row) for row in islice(read_rows(source, file_format, column), DIALECT_WITHIN_ROWS)]
    if not first_rows:
        raise ValueError(f"{source.name} has no rows")
    return OpenAIDialect(defaults, model) if any(first_rows) and column is None else PlainDialect(defaults, column)


class Tasks:
    """The tasks of one shard. Each iteration reads the input again, so that no rows are kept in memory."""

    def __init__(
        self, source: Source, file_format: Format, column: str | None, defaults: Defaults, model: str, shard: Shard
    ) -> None:
        self._source = source
        self._shard = shard
        self._rows = lambda: read_rows(source, file_format, column)
        self.dialect = detect_dialect(source, file_format, column, defaults, model)

    def __iter__(self) -> Iterator[Task]:
        with closing(_SeenIds()) as seen:
            for row in self._rows():
                self._source.check_unchanged()
                # The ids of other shards' rows are checked too, so that merged shards equal the output of one job.
                problem = row.error or self._id_problem(row, seen)
                if row in self._shard:
                    yield row, problem or self._request(row)
        self._source.check_unchanged()

    def _request(self, row: Row) -> Request | str:
        try:
            return self.dialect.request(row)
        except ValueError as error:
            return str(error)

    def _id_problem(self, row: Row, seen: "_SeenIds") -> str | None:
        name = self.dialect.id_field
        row_id = row.fields.get(name)
        if row_id is None:
            return None
        if isinstance(row_id, bool) or not isinstance(row_id, str | int):
            return f"{name} must be a string or an integer, not {reprlib.repr(row_id)}"
        first_line = seen.first_line(str(row_id), row.line)
        return None if first_line == row.line else f"{name} {reprlib.repr(row_id)} repeats that of line {first_line}"


class _SeenIds:
    """The ids seen so far. They are kept in a temporary database, so that memory does not grow with the input."""

    def __init__(self) -> None:
        # The garbage collector may close an abandoned iterator, and so this database, on any thread.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")

    def first_line(self, row_id: str, line: int) -> int:
        try:
            if self._database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (row_id, line)).rowcount:
                return line
            return self._database.execute("SELECT line FROM ids WHERE id = ?", (row_id,)).fetchone()[0]
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot keep the rows' ids in the temporary folder: {error}") from None

    def close(self) -> None:
        self._database.close()
