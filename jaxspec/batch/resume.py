"""The file `OUTPUT.resume`, which stores the settings of the job that writes the output and serves as its lock."""

import fcntl
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from jaxspec.batch.source import quoted

# The version covers this file and the output. Every release must resume jobs of all earlier versions.
FORMAT_VERSION = 2
_ADDED_IN_VERSION_2 = {"other_model_files", "tokenizer_files", "drafter_files", "openai_chat_max_tokens"}
# An older job may lack a setting. It then ran with the value given here, or else with None.
_VALUES_BEFORE_ADDED = {"batch_invariant": False, "bad_words": []}

OVERWRITE_ADVICE = "choose another output, or pass --overwrite to discard it"

# Fingerprints are stored and compared across releases, so the patterns and the sampling must not change.
MODEL_FILES = ("*.safetensors", "*config.json", "tokenizer.json", "*.jinja", "**/_CHECKPOINT_METADATA")
OTHER_MODEL_FILES = (
    "jaxspec.json",
    "weights/**/*",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_SAMPLES_PER_FILE = 256
_SAMPLE_BYTES = 4096


class _State(msgspec.Struct):
    version: int
    settings: dict[str, Any] = {}


class ResumeFile:
    """The locked resume file of one output, together with the settings of the current job."""

    def __init__(self, file: BinaryIO, output: Path, settings: dict[str, Any]) -> None:
        self._file = file
        self._output = output
        self._encoded_state = msgspec.json.encode(_State(FORMAT_VERSION, settings), enc_hook=str)

    def write_settings(self) -> None:
        self._file.truncate(0)
        self._file.write(msgspec.json.format(self._encoded_state) + b"\n")
        sync_to_disk(self._file)

    def check_same_job(self) -> None:
        """Raises ValueError unless the output was written with the current job's settings."""
        name = quoted(self._output)
        self._file.seek(0)
        saved = decode_or_none(self._file.read(), _State)
        if saved is not None and saved.version > FORMAT_VERSION:
            raise ValueError(f"{name} was written by a newer jaxspec (format {saved.version}); upgrade to resume it")
        if saved is None or not saved.settings:
            raise ValueError(f"{name} exists, and has no readable resume state beside it; {OVERWRITE_ADVICE}")
        current = msgspec.json.decode(self._encoded_state, type=_State).settings
        not_recorded = _ADDED_IN_VERSION_2 if saved.version == 1 else ()
        before = _VALUES_BEFORE_ADDED | saved.settings
        current = dict.fromkeys(saved.settings) | current  # Some settings are stored only when they are set.
        changes = [
            f"{key} was {before.get(key)!r} and is now {value!r}"
            for key, value in current.items()
            if key not in not_recorded and before.get(key) != value
        ]
        if changes:
            raise ValueError(f"{name} holds the results of another job: {', '.join(changes)}; {OVERWRITE_ADVICE}")


def resume_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


@contextmanager
def lock_resume_file(output: Path, settings: dict[str, Any]) -> Iterator[ResumeFile]:
    """Keeps other jobs from writing the output. The system releases the lock even if the process is killed."""
    path = resume_path(output)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_nlink == 0:  # Another job deleted the file between `open` and `flock`.
                raise BlockingIOError
        except BlockingIOError:
            advice = "wait for it, or choose another output"
            raise ValueError(f"another job is writing {quoted(output)}; {advice}") from None
        try:
            yield ResumeFile(file, output, settings)
        finally:
            if os.fstat(file.fileno()).st_size == 0:  # The job never started, so there is nothing to resume.
                path.unlink(missing_ok=True)


def model_fingerprint(model: str | None, patterns: Sequence[str] = MODEL_FILES) -> str | None:
    """Returns a hash of the matching files in a local model's folder, or None if `model` is not a folder.

    Only evenly spaced pieces of a large file are read. That is quick, and enough to notice retrained weights.
    """
    if model is None or not (folder := Path(model).expanduser()).is_dir():
        return None
    digest = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file()):
        size = path.stat().st_size
        digest.update(f"{path.name!r} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def decode_or_none(text: bytes, kind: type[Any]) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def sync_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
