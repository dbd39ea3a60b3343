"""The input, as bytes or text that can be read several times, and the rows that the readers make of it."""

import codecs
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import IO, Any, TextIO

STANDARD_INPUT = Path("-")
MAX_ROW_CHARACTERS = 8_000_000

# Bytes that do not decode are replaced by this lone surrogate, which valid text never holds. Only their row fails.
UNDECODABLE = "\udcff"
codecs.register_error("jaxspec.mark", lambda error: (UNDECODABLE, error.end))


def quoted(path: Path) -> str:
    """Returns a file's name for a message, with control characters escaped."""
    return repr(str(path))


class Source:
    """An open input. Its readers share one file position, so use one at a time."""

    def __init__(self, file: IO[bytes], path: Path, encoding: str | None) -> None:
        self.name = "standard input" if path == STANDARD_INPUT else quoted(path)
        self.suffix = path.suffix.lower()
        self._descriptor = file.fileno()
        self._initial_size_and_mtime = self._size_and_mtime()
        self.magic = os.pread(self._descriptor, 4, 0)
        detected = json.detect_encoding(self.magic)  # This tells UTF-16 and UTF-32 from UTF-8, for any text.
        self._encoding = encoding if encoding and detected == "utf-8" else detected

    def binary(self) -> BufferedReader:
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return open(self._descriptor, "rb", closefd=False)

    def text(self) -> TextIO:
        """Opens the input from its start. Only LF, CRLF and CR end a line, and each is read as LF."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        try:
            return open(self._descriptor, encoding=self._encoding, errors="jaxspec.mark", closefd=False)
        except LookupError:
            raise ValueError(f"--encoding must name a text encoding, such as cp1252, not {self._encoding!r}") from None

    def digest(self) -> str:
        with self.binary() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def check_unchanged(self) -> None:
        if self._size_and_mtime() != self._initial_size_and_mtime:
            raise ValueError(f"{self.name} changed while the job was reading it")

    def _size_and_mtime(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


@contextmanager
def open_source(path: Path, encoding: str | None = None) -> Iterator[Source]:
    with ExitStack() as stack:
        file: IO[bytes] = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
        if path == STANDARD_INPUT or not path.is_file():  # A pipe can be read only once, so copy it to a file.
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.flush()
        yield Source(file, path, encoding)


@dataclass
class Row:
    line: int  # The line where the row starts, from 1. In a JSON array or a Parquet file, it is the row's position.
    fields: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # Why the row could not be read.
    number: int = 0  # The position among the rows, from 1. Blank lines and titles are not counted.
    is_columnar: bool = False  # Whether it comes from Parquet or Ray.


def text_problem(text: str) -> str | None:
    """Returns why the text of a row cannot be used, or None if it can."""
    if len(text) > MAX_ROW_CHARACTERS:
        return f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
    if UNDECODABLE in text:
        return "the row is not valid in the file's encoding; save the file as UTF-8, or pass --encoding (say, cp1252)"
    return None


def nonblank_lines(stream: TextIO) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, with its number. A line that is too long is cut just past the limit."""
    for line, text in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = stream.readline(MAX_ROW_CHARACTERS)
        text = text.removesuffix("\n").removeprefix("\ufeff")  # Files joined by `cat` keep their byte order marks.
        if text.strip() or len(text) > MAX_ROW_CHARACTERS:
            yield line, text
