"""The settings of a benchmark case, and the interface through which a peer is timed."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

SHAPES = Path(__file__).resolve().parents[2] / "jaxspec/bench/shapes"


@dataclass(frozen=True)
class Case:
    shape: str
    drafter: str
    depth: int
    context: int
    acceptance_length: float
    steps: int
    device: str

    @property
    def rates(self) -> list[float]:
        """Entry i is the chance that i + 1 drafts pass, as in `jaxspec bench step`."""
        return [min(max(self.acceptance_length - 1 - i, 0.0), 1.0) for i in range(self.depth)]

    @property
    def capacity(self) -> int:
        """The cache's length. Attention reads all of a static cache, so this is what a run needs, in whole tiles."""
        return -(-(self.context + (self.steps + 1) * (self.depth + 1)) // 64) * 64


class StepLoop(NamedTuple):
    rewind: Callable[[], Any]  # Resets the context to the case's length.
    step: Callable[[], Any]  # Starts a step, and does not wait for the device.
    length: Callable[[], int]  # Returns the context's present length.


# Maps a name to one implementation of the step. Calling the value compiles that implementation.
Variants = dict[str, Callable[[], StepLoop]]


def read_config(shape: str) -> dict[str, Any]:
    for folder in (SHAPES / shape, Path(shape)):
        if (file := folder / "config.json").is_file():
            return json.loads(file.read_text())
    names = ", ".join(sorted(folder.name for folder in SHAPES.iterdir()))
    raise ValueError(f"unknown shape {shape!r}; use one of {names}, or a folder with a config.json")
