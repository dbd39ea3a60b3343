"""Predicts the engine's statistics on the target's greedy answers."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxspec.outputs import SpeculativeMetrics
from jaxspec.training.examples import Answer


def replay_rounds(right_drafts: np.ndarray, remaining: np.ndarray, depth: int) -> SpeculativeMetrics:
    """Each round starts where the last one ended. That is mostly after a miss, so a mean over all anchors is off."""
    metrics = SpeculativeMetrics(acceptance_histogram=[0] * (depth + 1))
    right, left, column = right_drafts.ravel().tolist(), remaining.ravel().tolist(), 0
    while column < len(left):
        if left[column]:
            accepted = min(right[column], left[column] - 1)  # an answer's last token always counts as the target's
            metrics.acceptance_histogram[accepted] += 1
            column += accepted
        column += 1
    return metrics


def write_held_out(path: Path, answers: Sequence[Answer], predictions: Mapping[str, SpeculativeMetrics]) -> None:
    """The held-out answers, and what each named head should achieve on them in the engine."""
    summaries = {
        name: {
            "num_speculative_tokens": len(metrics.acceptance_histogram) - 1,
            "mean_acceptance_length": metrics.mean_acceptance_length,
            "acceptance_histogram": metrics.acceptance_histogram,
        }
        for name, metrics in predictions.items()
    }
    path.write_text(json.dumps({"predictions": summaries, "answers": [answer._asdict() for answer in answers]}) + "\n")
