"""What a peer is asked to run, and what it must offer to be timed."""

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
        """Static caches are read whole, so they hold no more than a run needs, rounded up to whole tiles."""
        return -(-(self.context + (self.steps + 1) * (self.depth + 1)) // 64) * 64


class Loop(NamedTuple):
    rewind: Callable[[], Any]  # back to the case's context
    step: Callable[[], Any]  # does not wait for the device
    length: Callable[[], int]  # of the context by now


# Ways to compute the same step, by name. Calling one compiles it.
Variants = dict[str, Callable[[], Loop]]


def read_config(shape: str) -> dict[str, Any]:
    for folder in (SHAPES / shape, Path(shape)):
        if (file := folder / "config.json").is_file():
            return json.loads(file.read_text())
    names = ", ".join(sorted(folder.name for folder in SHAPES.iterdir()))
    raise ValueError(f"unknown shape {shape!r}; use one of {names}, or a folder with a config.json")
