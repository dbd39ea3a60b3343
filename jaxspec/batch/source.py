"""The input as bytes or text that can be read several times, whatever it came from."""

import codecs
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO, TextIO

STANDARD_INPUT = Path("-")

# Stands for bytes that do not decode, so that only their row fails. No valid text holds a lone surrogate.
UNDECODABLE = "\udcff"
codecs.register_error("jaxspec.mark", lambda error: (UNDECODABLE, error.end))


def quoted(path: Path) -> str:
    """A file name for a message, with control characters spelled out."""
    return repr(str(path))


class Source:
    """An open input. Its readers share one file position, so use one at a time."""

    def __init__(self, file: IO[bytes], path: Path, encoding: str | None) -> None:
        self.name = "standard input" if path == STANDARD_INPUT else quoted(path)
        self.suffix = path.suffix.lower()
        self._descriptor = file.fileno()
        self._first_stamp = self._stamp()
        self.magic = os.pread(self._descriptor, 4, 0)
        detected = json.detect_encoding(self.magic)  # by byte order mark, or by where the zero bytes are
        self._encoding = encoding if encoding and detected == "utf-8" else detected

    def binary(self) -> BufferedReader:
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return open(self._descriptor, "rb", closefd=False)

    def text(self) -> TextIO:
        """Lines end at LF, CRLF or CR, all read as LF, and at nothing else."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        try:
            return open(self._descriptor, encoding=self._encoding, errors="jaxspec.mark", closefd=False)
        except LookupError:
            raise ValueError(f"--encoding must name a text encoding, such as cp1252, not {self._encoding!r}") from None

    def digest(self) -> str:
        with self.binary() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def check_unchanged(self) -> None:
        if self._stamp() != self._first_stamp:
            raise ValueError(f"{self.name} changed while the job was reading it")

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


@contextmanager
def open_source(path: Path, encoding: str | None = None) -> Iterator[Source]:
    with ExitStack() as stack:
        file: IO[bytes] = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
        if path == STANDARD_INPUT or not path.is_file():  # a pipe can be read only once
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.flush()
        yield Source(file, path, encoding)
