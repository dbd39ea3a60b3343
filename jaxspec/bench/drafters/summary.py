"""Measures one candidate, makes a row of the result, and chooses among the rows."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from jaxspec.bench.drafters.acceptance import acceptance_columns
from jaxspec.bench.drafters.candidates import Candidate
from jaxspec.bench.drafters.passes import Pass, Prompts, timed_passes
from jaxspec.bench.models import Row
from jaxspec.config import EngineConfig
from jaxspec.frontend import Frontend

CLEAR_SPEED_UP = 1.05


@dataclass(frozen=True)
class Measurement:
    candidate: Candidate
    labels: Row  # The columns that say what it ran on.
    passes: list[Pass]

    @property
    def median(self) -> Pass:
        return sorted(self.passes, key=lambda each: each.speed)[(len(self.passes) - 1) // 2]

    def row(self, baseline: "Measurement") -> Row:
        median, plain = self.median, baseline.median
        pairs = zip(median.samples, plain.samples, strict=True)
        return {
            **self.labels,
            "drafter": self.candidate.name,
            "speculative_config": self.candidate.options or None,
            "flags": self.candidate.flags,
            "prompts": len(median.answers),
            "answers": len(median.samples),
            "different_answers": sum(ours.token_ids != theirs.token_ids for ours, theirs in pairs),
            "tokens": median.num_tokens,
            "tokens_per_s": median.speed,
            "tokens_per_s_by_pass": [each.speed for each in self.passes],
            "speed_up": median.speed / plain.speed,
            **acceptance_columns([step for answer in median.samples for step in answer.rounds]),
        }


def measure(engine: EngineConfig, candidate: Candidate, prompts: Prompts, num_passes: int) -> Measurement:
    with Frontend(replace(engine, speculative_config=candidate.config)) as frontend:
        loop = frontend.engine.loop
        labels = {
            "device": _hardware(engine.tensor_parallel_size),
            "model": engine.model,
            "dtype": loop.runner.dtype,
            "quantization": engine.quantization,
            "max_num_seqs": loop.limits.num_slots,
        }
        return Measurement(candidate, labels, timed_passes(frontend, prompts, num_passes))


def recommend(rows: Sequence[Row]) -> Row:
    """The fastest row of those that clearly beat the first, which has no drafter, or else that one."""
    clear = [row for row in rows if _clearly_beats(row, rows[0])]
    return max(clear, key=lambda row: row["speed_up"], default=rows[0])


def _clearly_beats(row: Row, plain: Row) -> bool:
    gain = min(row["speed_up"], row["tokens_per_step"])  # A speed-up beyond the tokens a step can only be noise.
    return gain >= CLEAR_SPEED_UP and min(row["tokens_per_s_by_pass"]) > max(plain["tokens_per_s_by_pass"])


def _hardware(num_devices: int) -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.device_kind if num_devices == 1 else f"{num_devices} x {device.device_kind}"
    name, cores = platform.machine(), os.cpu_count()
    with suppress(OSError):  # Only Linux has this file.
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name, cores = found[1], len(os.sched_getaffinity(0))
    return f"CPU ({name}, {cores} cores)"
