"""What every reader yields, and the field names that mean something to the job."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from jaxspec.batch.source import UNDECODABLE

MAX_ROW_CHARACTERS = 8_000_000


@dataclass
class Row:
    line: int  # where it starts, from 1; in a JSON array or Parquet file, its position
    fields: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # why it could not be read
    number: int = 0  # its position among the rows, from 1, which blank lines and titles do not move


def text_problem(text: str) -> str | None:
    """Why the text of a row cannot be used, whatever its format."""
    if len(text) > MAX_ROW_CHARACTERS:
        return f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
    if UNDECODABLE in text:
        return "the row is not valid in the file's encoding; save the file as UTF-8, or pass --encoding (say, cp1252)"
    return None


def filled_lines(stream: TextIO) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. One past the size limit is cut just after the limit."""
    for line, text in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = stream.readline(MAX_ROW_CHARACTERS)
        text = text.removesuffix("\n").removeprefix("\ufeff")  # files joined by `cat` keep their byte order marks
        if text.strip() or len(text) > MAX_ROW_CHARACTERS:
            yield line, text
