"""The output file, which also records which rows are done.

Results are appended as they finish, and sorted once at the end. The resume file is written only while the output is
empty, so a crash cannot leave one job's results beside another job's settings.
"""

import hashlib
import re
import shutil
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from jaxspec.batch.resume import OVERWRITE_ADVICE, ResumeFile, decode_or_none, sync_to_disk
from jaxspec.batch.source import quoted

SYNC_SECONDS = 5.0
_MISSING = -1
# JSON allows these characters, but `str.splitlines` takes them for line breaks or a terminal for control codes.
_UNSAFE_CHARACTERS = re.compile(rb"\xc2[\x80-\x9f]|\xe2\x80[\xa8\xa9]")
_encoder = msgspec.json.Encoder(enc_hook=str)  # Parquet values that have no JSON type are written as strings.


class _Entry(msgspec.Struct):
    """The part of a result that resuming needs."""

    line: int
    error: Any = None


def sorting_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.sorting")


class Journal:
    """Call `load`, then `append` within `writing`, then `finish`. No file is changed before `writing`.

    The lock stops only other jobs, so the journal also checks that no other program changes the output. It compares
    the file's size before each write, which stops the job early, and a hash of the whole file at the end.
    """

    def __init__(self, path: Path, resume_file: ResumeFile, overwrite: bool) -> None:
        self.num_rows = 0
        self.num_failed = 0
        self.first_failure: tuple[int, str] | None = None  # The input line and the message.
        self._path = path
        self._resume_file = resume_file
        self._overwrite = overwrite
        self._offsets = array("q")  # For each input line, the position of its result in the output.
        self._results_size = 0
        self._results_hash = hashlib.sha256()
        self._synced_at = time.monotonic()
        self._initial_size = self._size_on_disk()
        self._is_resuming = not overwrite and self._initial_size > 0
        if self._is_resuming:
            resume_file.check_same_job()

    def __contains__(self, line: int) -> bool:
        return self._offsets[line] != _MISSING

    def load(self, last_line: int) -> None:
        """Reads the results of earlier runs. `last_line` is the input line of the job's last row."""
        self._offsets = array("q", [_MISSING]) * (last_line + 1)
        if not self._is_resuming:
            return
        with self._path.open("rb") as file:
            for position, text in enumerate(file, start=1):
                # A kill or a full disk leaves half a line, and a power cut can leave zeros. `writing` cuts those off.
                if text.startswith((b"{", b"\0")) and (b"\0" in text or not text.endswith(b"\n")):
                    return
                entry = decode_or_none(text, _Entry)
                if entry is None or not 0 < entry.line <= last_line or entry.line in self:
                    problem = f"line {position} of {quoted(self._path)} is not a result of this job"
                    raise ValueError(f"{problem}; delete that line, or {OVERWRITE_ADVICE}")
                self._register(entry, text)

    @contextmanager
    def writing(self) -> Iterator[None]:
        if not self._overwrite:
            self._check_size(self._initial_size)  # The file may have changed while the model was loading.
        with self._path.open("ab") as self._file:
            if self._file.tell() != self._results_size:
                self._file.truncate(self._results_size)
                sync_to_disk(self._file)
            if not self._is_resuming:
                self._resume_file.write_settings()
            yield
            sync_to_disk(self._file)

    def append(self, line: int, record: dict[str, Any]) -> None:
        text = _encoder.encode({"line": line, **record}) + b"\n"
        text = _UNSAFE_CHARACTERS.sub(lambda match: rb"\u%04x" % ord(match.group().decode()), text)
        self._check_size(self._results_size)
        self._file.write(text)
        self._file.flush()
        self._register(_Entry(line, record.get("error")), text)
        if time.monotonic() - self._synced_at > SYNC_SECONDS:
            sync_to_disk(self._file)
            self._synced_at = time.monotonic()

    def finish(self) -> None:
        """Checks the output and puts it in input order. It sorts into a copy, so that a crash loses nothing."""
        self._check_size(self._results_size)
        if all(earlier < later for earlier, later in pairwise(self._offsets_in_input_order())):
            self._check_content()
            return
        copy_path = sorting_path(self._path)
        try:
            with self._path.open("rb") as results, copy_path.open("wb") as copy:
                shutil.copymode(self._path, copy_path)
                for offset in self._offsets_in_input_order():
                    results.seek(offset)
                    copy.write(results.readline())
                sync_to_disk(copy)
            self._check_content()  # Checking after the copy is made also catches a change during the sort.
            copy_path.replace(self._path)
        finally:
            copy_path.unlink(missing_ok=True)

    def _offsets_in_input_order(self) -> Iterator[int]:
        return (offset for offset in self._offsets if offset != _MISSING)

    def _register(self, entry: _Entry, text: bytes) -> None:
        self._offsets[entry.line] = self._results_size
        self._results_size += len(text)
        self._results_hash.update(text)
        self.num_rows += 1
        if entry.error is not None:
            self.num_failed += 1
            if self.first_failure is None or entry.line < self.first_failure[0]:
                message = entry.error.get("message") if isinstance(entry.error, dict) else entry.error
                self.first_failure = entry.line, str(message)

    def _size_on_disk(self) -> int:
        """Looks the file up by name, because the open file stays writable after it is deleted or replaced."""
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0

    def _check_size(self, expected: int) -> None:
        if self._size_on_disk() != expected:
            raise self._changed_error()

    def _check_content(self) -> None:
        with self._path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").digest() != self._results_hash.digest():
                raise self._changed_error()

    def _changed_error(self) -> ValueError:
        return ValueError(
            f"another program changed or deleted {quoted(self._path)} while the job was running; "
            "run the command again to add the rows that it lacks, or with --overwrite to start afresh"
        )
