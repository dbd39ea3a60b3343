"""The output file, which is also the record of what is done, and the resume state beside it.

Results are appended as they finish, and sorted once at the end. The state says which job they belong to, and is written
only while the output is empty, so no crash can leave the two out of step.
"""

import fcntl
import os
import re
import shutil
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from jaxspec.batch.source import quoted

FORMAT_VERSION = 1  # of the state and the output; every later release must resume from every earlier version
SYNC_SECONDS = 5.0
_MISSING = -1
_OFF = {"batch_invariant": False}  # what a setting was before a release added it, if not None
_WAY_OUT = "choose another output, or pass --overwrite to discard it"
# Legal in JSON, but line breaks to `str.splitlines` or controls to a terminal.
_UNSAFE_CHARACTERS = re.compile(rb"\xc2[\x80-\x9f]|\xe2\x80[\xa8\xa9]")
_encoder = msgspec.json.Encoder(enc_hook=str)  # Parquet has types that JSON lacks


class _State(msgspec.Struct):
    version: int
    settings: dict[str, Any] = {}


class _Entry(msgspec.Struct):
    """The part of a result that resuming needs."""

    line: int
    error: Any = None


def state_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


def sorting_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.sorting")


class Journal:
    """Call `load`, then `append` within `writing`, then `finish`. No file is changed before `writing`."""

    def __init__(self, path: Path, state_file: BinaryIO, settings: dict[str, Any], overwrite: bool) -> None:
        self.rows = 0
        self.failed = 0
        self.first_failure: tuple[int, str] | None = None  # its line and message
        self._path = path
        self._state_file = state_file
        self._state = _encoder.encode(_State(FORMAT_VERSION, settings))
        self._offsets = array("q")  # by input line: where its result starts
        self._size = 0
        self._synced_at = time.monotonic()
        self._is_resuming = not overwrite and path.exists() and path.stat().st_size > 0
        if self._is_resuming:
            self._check_same_job()

    def __contains__(self, line: int) -> bool:
        return self._offsets[line] != _MISSING

    def load(self, last_line: int) -> None:
        """Finds the results of earlier runs."""
        self._offsets = array("q", [_MISSING]) * (last_line + 1)
        if not self._is_resuming:
            return
        with self._path.open("rb") as file:
            for position, text in enumerate(file, start=1):
                # A kill or a full disk leaves half a line; a power cut can leave zeros for what was not yet synced.
                if text.startswith((b"{", b"\0")) and (b"\0" in text or not text.endswith(b"\n")):
                    return
                entry = _decode(text, _Entry)
                if entry is None or not 0 < entry.line <= last_line or entry.line in self:
                    problem = f"line {position} of {quoted(self._path)} is not a result of this job"
                    raise ValueError(f"{problem}; delete that line, or {_WAY_OUT}")
                self._count(entry, len(text))

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._path.open("ab") as self._file:
            if self._file.tell() != self._size:
                self._file.truncate(self._size)
                _sync(self._file)
            if not self._is_resuming:
                self._state_file.truncate(0)
                self._state_file.write(msgspec.json.format(self._state) + b"\n")
                _sync(self._state_file)
            yield
            _sync(self._file)

    def append(self, line: int, record: dict[str, Any]) -> None:
        text = _encoder.encode({"line": line, **record}) + b"\n"
        text = _UNSAFE_CHARACTERS.sub(lambda match: rb"\u%04x" % ord(match.group().decode()), text)
        self._file.write(text)
        self._file.flush()
        self._count(_Entry(line, record.get("error")), len(text))
        if time.monotonic() - self._synced_at > SYNC_SECONDS:
            _sync(self._file)
            self._synced_at = time.monotonic()

    def finish(self) -> None:
        """Puts the results in input order, by way of a copy, so that a crash meanwhile loses nothing."""
        if all(earlier < later for earlier, later in pairwise(self._offsets_in_order())):
            return
        copy_path = sorting_path(self._path)
        try:
            with self._path.open("rb") as results, copy_path.open("wb") as copy:
                shutil.copymode(self._path, copy_path)
                for offset in self._offsets_in_order():
                    results.seek(offset)
                    copy.write(results.readline())
                _sync(copy)
            copy_path.replace(self._path)
        finally:
            copy_path.unlink(missing_ok=True)

    def _offsets_in_order(self) -> Iterator[int]:
        return (offset for offset in self._offsets if offset != _MISSING)

    def _count(self, entry: _Entry, size: int) -> None:
        self._offsets[entry.line] = self._size
        self._size += size
        self.rows += 1
        if entry.error is not None:
            self.failed += 1
            if self.first_failure is None or entry.line < self.first_failure[0]:
                message = entry.error.get("message") if isinstance(entry.error, dict) else entry.error
                self.first_failure = entry.line, str(message)

    def _check_same_job(self) -> None:
        name = quoted(self._path)
        self._state_file.seek(0)
        saved = _decode(self._state_file.read(), _State)
        if saved is not None and saved.version > FORMAT_VERSION:
            raise ValueError(f"{name} was written by a newer jaxspec (format {saved.version}); upgrade to resume it")
        if saved is None or not saved.settings:
            raise ValueError(f"{name} exists, and has no readable resume state beside it; {_WAY_OUT}")
        current = msgspec.json.decode(self._state, type=_State).settings
        # A setting that a release added was off before it, and one that a release removed no longer matters.
        before = _OFF | saved.settings
        changes = [
            f"{key} was {before.get(key)!r} and is now {value!r}"
            for key, value in current.items()
            if before.get(key) != value
        ]
        if changes:
            raise ValueError(f"{name} holds the results of another job: {', '.join(changes)}; {_WAY_OUT}")


@contextmanager
def open_journal(path: Path, settings: dict[str, Any], overwrite: bool) -> Iterator[Journal]:
    """Locks the output against other jobs. The system drops the lock when the process dies, however it dies."""
    lock_path = state_path(path)
    with lock_path.open("a+b") as state_file:
        try:
            fcntl.flock(state_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(state_file.fileno()).st_nlink == 0:  # its last holder removed it as we opened it
                raise BlockingIOError
        except BlockingIOError:
            raise ValueError(f"another job is writing {quoted(path)}; wait for it, or choose another output") from None
        try:
            yield Journal(path, state_file, settings, overwrite)
        finally:
            if os.fstat(state_file.fileno()).st_size == 0:  # the job never began
                lock_path.unlink(missing_ok=True)


def _decode(text: bytes, kind: type[Any]) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
