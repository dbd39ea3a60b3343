"""The folder from which a training run resumes.

    answers.json     the version, and what the answers depend on
    answers.jsonl    the target's answers
    held_out.json    the held-out answers and the predicted acceptance, written at the end
    step-N/          state.json (the version and the settings), and arrays/ (the weights and Adam's moments, in Orbax)

Later releases must resume from it, so a new setting needs a default that keeps the old behaviour.
"""

import dataclasses
import fcntl
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxspec import checks
from jaxspec.loading.native import store
from jaxspec.outputs import SpeculativeMetrics
from jaxspec.training.examples import Answer
from jaxspec.training.optimizer import TrainState
from jaxspec.training.settings import Settings

# Version 2 added the arrays' checksums, two fingerprints, and a row's tools as part of its prompt. Each manifest has
# its own version. `answers.json` is never rewritten, so a folder's prompts are always read as they were at its start.
FORMAT_VERSION = 2
_FINGERPRINTS_ADDED_IN_VERSION_2 = ("other_model_files", "tokenizer_files")
_STATE_FIELDS = ("weights", "mean", "variance")


class RunFolder:
    def __init__(self, path: Path, settings: Settings) -> None:
        self.path, self.answers, self._settings = path, path / "answers.jsonl", dataclasses.asdict(settings)
        self._answers_manifest = path / "answers.json"

    def answers_version(self) -> int:
        """Returns the format version that the folder was started with, or the newest if it does not exist yet."""
        if not self._answers_manifest.exists():
            return FORMAT_VERSION
        return store.read_manifest(self._answers_manifest, FORMAT_VERSION)["format_version"]

    @contextmanager
    def opened(self, answer_settings: Mapping[str, Any]) -> Iterator[None]:
        """Creates the folder, or checks that its settings are this run's, and locks it against other processes."""
        manifest = self._answers_manifest
        if not manifest.exists():
            with store.new_folder(self.path) as staging:
                store.write_manifest(staging / manifest.name, FORMAT_VERSION, {"settings": answer_settings})
        with self.answers.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another process is training in {self.path}") from None
            # A fingerprint that the folder did not record cannot be compared, so it counts as unchanged.
            unrecorded = {name: answer_settings.get(name) for name in _FINGERPRINTS_ADDED_IN_VERSION_2}
            _check_unchanged(manifest, answer_settings, unrecorded, f"remove {self.path} to start again")
            if saved := self._saved_steps():
                advice = f"remove {self.path / 'step-*'} to train anew on the same answers"
                _check_unchanged(saved[-1] / "state.json", self._settings, dataclasses.asdict(Settings()), advice)
            for leftover in self.path.glob(".step-*.partial"):
                shutil.rmtree(leftover)
            try:
                yield
            finally:
                if not self.answers.stat().st_size and not self._saved_steps():  # There is nothing to resume from.
                    shutil.rmtree(self.path)

    def load_state(self, initial: TrainState) -> TrainState:
        """Returns the last saved state, or `initial` if there is none."""
        if not (saved := self._saved_steps()):
            return initial
        shapes = {name: x.shape for name, x in _flatten(initial).items()}
        manifest = store.read_manifest(saved[-1] / "state.json", FORMAT_VERSION)
        arrays = store.read_arrays(saved[-1] / "arrays", shapes, manifest)
        parts = ({name: arrays[f"{part}.{name}"] for name in initial.weights} for part in _STATE_FIELDS)
        return TrainState(np.array(_step_of(saved[-1]), np.int32), *parts)

    def save_state(self, state: TrainState) -> None:
        older, folder = self._saved_steps(), self.path / f"step-{int(state.step)}"
        if folder in older:
            return
        with store.new_folder(folder) as staging:
            content = {"settings": self._settings, "sha256": store.write_arrays(staging / "arrays", _flatten(state))}
            store.write_manifest(staging / "state.json", FORMAT_VERSION, content)
        for outdated in older:
            shutil.rmtree(outdated)

    def _saved_steps(self) -> list[Path]:
        return sorted((path for path in self.path.glob("step-*") if path.name[5:].isdecimal()), key=_step_of)


def write_held_out(path: Path, answers: Sequence[Answer], predictions: Mapping[str, SpeculativeMetrics]) -> None:
    """Writes the held-out answers, and the acceptance that each named draft network should reach on them."""
    summaries = {
        name: {
            "num_speculative_tokens": len(metrics.acceptance_histogram) - 1,
            "mean_acceptance_length": metrics.mean_acceptance_length,
            "acceptance_histogram": metrics.acceptance_histogram,
        }
        for name, metrics in predictions.items()
    }
    path.write_text(json.dumps({"predictions": summaries, "answers": [answer._asdict() for answer in answers]}) + "\n")


def _step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _flatten(state: TrainState) -> dict[str, Any]:
    return {f"{part}.{name}": array for part in _STATE_FIELDS for name, array in getattr(state, part).items()}


def _check_unchanged(manifest: Path, settings: Mapping[str, Any], defaults: dict[str, Any], advice: str) -> None:
    stored = store.read_manifest(manifest, FORMAT_VERSION).get("settings")
    if not isinstance(stored, dict):
        checks.refuse(f"settings in {manifest}", "an object", stored)
    for name, value in json.loads(json.dumps(settings)).items():
        if (before := (defaults | stored).get(name)) != value:
            raise ValueError(f"cannot resume: {name} was {before!r} and is now {value!r}; change it back, or {advice}")
