"""The settings to compare, and how a user writes each of them."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxspec.config import METHODS_WITHOUT_MODEL, SpeculativeConfig
from jaxspec.loading.checkpoint import Checkpoint
from jaxspec.loading.drafter import open_drafter_of, open_mtp_head
from jaxspec.models.base import Model

DEPTH = "num_speculative_tokens"


@dataclass(frozen=True)
class Candidate:
    options: dict[str, Any]  # The `speculative_config`, which is empty for no drafter.

    @property
    def config(self) -> SpeculativeConfig | None:
        return SpeculativeConfig.from_dict(self.options) if self.options else None

    @property
    def name(self) -> str:
        drafters = " + ".join(str(self.options[key]) for key in ("method", "model") if self.options.get(key))
        others = [f"{key}={value}" for key, value in self.options.items() if key not in ("method", "model", DEPTH)]
        depth = [f"K = {self.options[DEPTH]}"] if DEPTH in self.options else []
        return ", ".join([drafters or "none", *depth, *others])

    @property
    def flags(self) -> str:
        """The setting as `generate`, `batch` and `serve` take it."""
        others = {key: value for key, value in self.options.items() if key != DEPTH}
        if len(others) > 1:
            return shlex.join(["--speculative-config", json.dumps(self.options)])
        depth = ["--num-speculative-tokens", str(self.options[DEPTH])] if DEPTH in self.options else []
        return shlex.join(["--drafter", next(iter(others.values()), "none"), *depth])


def list_candidates(
    target: Checkpoint[Model], drafters: Sequence[str], configs: Sequence[dict[str, Any]], depth: int | None
) -> list[Candidate]:
    """The first has no drafter. Raises ValueError for one that does not fit the target, before any weights load."""
    has_mtp = "mtp" in drafters or open_mtp_head(target) is not None
    models = [{"model": name} for name in drafters if name not in ("none", *METHODS_WITHOUT_MODEL)]
    singles = [{"method": "ngram"}, *[{"method": "mtp"}] * has_mtp, *models]
    combined = [{"method": "auto"} | model for model in [{}, *models]]
    candidates = [Candidate({})]
    for options in [*singles, *combined, *configs]:
        candidate = Candidate(options if depth is None or DEPTH in options else options | {DEPTH: depth})
        config = SpeculativeConfig.from_dict(candidate.options)
        if config.rejection_sample_method == "synthetic":
            raise ValueError("rejection_sample_method 'synthetic' does not apply here: real acceptance is measured")
        if all(config != other.config for other in candidates):
            open_drafter_of(target, config)
            candidates.append(candidate)
    return candidates
