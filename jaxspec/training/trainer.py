"""Builds the batches, runs the training steps and predicts the acceptance.

A step's data depends only on the step's number, so a resumed run equals an uninterrupted one.
"""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxspec.engine.device.memory import available_bytes
from jaxspec.models.base import Model
from jaxspec.outputs import SpeculativeMetrics
from jaxspec.specs.weights import Weights
from jaxspec.training import draft_net
from jaxspec.training.examples import Answer, Examples, pack, random_anchors
from jaxspec.training.optimizer import TrainState, learning_rate
from jaxspec.training.programs import count_matching_drafts, packed_row_states, train_step
from jaxspec.training.settings import Settings

# Rows are wider only if a sequence is. Wider rows need less padding, but their attention costs more.
ROW_WIDTH = 512
STATE_CACHE_SHARE = 0.25  # The share of the host's memory that may hold the target's states.
RATE_TIMES_HIDDEN_SIZE = 1.0  # This sets the default learning rate, since wider networks need smaller steps.


class Trainer:
    def __init__(
        self,
        target: Model,
        weights: Weights,
        settings: Settings,
        answers: Sequence[Answer],
        held_out: Sequence[Answer],
    ) -> None:
        self.settings, self.config = settings, draft_net.net_config(target, settings)
        self._run_target = functools.partial(packed_row_states, target, self.config.taps, weights)
        self.frozen = draft_net.frozen_weights(self.config, weights, np.concatenate([a.token_ids for a in answers]))

        longest = max(answer.length for answer in [*answers, *held_out])
        width = max(min(ROW_WIDTH, settings.batch_tokens), -(-longest // 16) * 16)
        training, evaluation = pack(answers, width), pack(held_out, width)
        self._examples = Examples(*map(np.concatenate, zip(training, evaluation, strict=True)))
        self._num_training, self._batch_rows = len(training.tokens), max(1, settings.batch_tokens // width)
        self.num_steps = math.ceil(settings.epochs * self._num_training / self._batch_rows)
        anchors_per_row = np.count_nonzero(training.remaining) / self._num_training
        # Neighbouring blocks overlap almost entirely, so training on a third of them works nearly as well.
        self._num_anchors = math.ceil(anchors_per_row / (3 if self.config.drafts_blocks else 1))

        self._cached_states: dict[int, np.ndarray] = {}
        self._free_cache_bytes = STATE_CACHE_SHARE * available_bytes(jax.devices("cpu")[0], 1.0)

    def initial_state(self) -> TrainState:
        return draft_net.initial_state(self.config, self.frozen, self.settings.seed)

    def step(self, state: TrainState) -> tuple[TrainState, float]:
        settings, step = self.settings, int(state.step)
        visits = (divmod(step * self._batch_rows + i, self._num_training) for i in range(self._batch_rows))
        rows = np.array([_epoch_order(self._num_training, settings.seed, epoch)[index] for epoch, index in visits])
        examples, states = self._batch(rows)
        anchors = random_anchors(examples, self._num_anchors, np.random.default_rng([settings.seed, 1, step]))
        peak = settings.learning_rate or RATE_TIMES_HIDDEN_SIZE / max(256, self.config.hidden_size)
        rate = learning_rate(peak, (step + 0.5) / self.num_steps)
        state, loss = train_step(self.config, settings.num_drafts, state, self.frozen, examples, states, anchors, rate)
        if not math.isfinite(loss):
            raise ValueError(f"the loss is {loss} at step {step + 1}; try a lower --learning-rate, or --dtype float32")
        return state, float(loss)

    def predict(self, state: TrainState) -> SpeculativeMetrics:
        """Returns the acceptance that the engine will measure on the held-out prompts, greedy, at the trained depth."""
        count = functools.partial(
            count_matching_drafts, self.config, self.settings.num_drafts, state.weights, self.frozen
        )
        remaining = self._examples.remaining[self._num_training :]
        matching = np.zeros_like(remaining)
        for row in range(len(remaining)):
            batch, anchors = self._batch(np.array([self._num_training + row])), np.flatnonzero(remaining[row])
            for start in range(0, len(anchors), self._num_anchors):
                chosen = np.resize(anchors[start:], self._num_anchors).astype(np.int32)
                matching[row, chosen] = np.asarray(count(*batch, chosen[None]))[0]
        return replay_rounds(matching, remaining, self.settings.num_drafts)

    def _batch(self, rows: np.ndarray) -> tuple[Examples, np.ndarray]:
        return self._examples.take(rows), np.stack([self._target_states(row) for row in rows.tolist()])

    def _target_states(self, row: int) -> np.ndarray:
        """The target costs more than the draft network, so its states are cached for as many rows as fit."""
        if row in self._cached_states:
            return self._cached_states[row]
        states = self._run_target(self._examples.tokens[row], self._examples.positions[row])
        if states.nbytes <= self._free_cache_bytes:
            self._cached_states[row] = states
            self._free_cache_bytes -= states.nbytes
        return states


def replay_rounds(matching_drafts: np.ndarray, remaining: np.ndarray, depth: int) -> SpeculativeMetrics:
    """Counts the accepted drafts as the engine would, starting each round where the last one ended.

    A mean over all anchors would be biased, because most rounds start just after a rejected draft.
    """
    metrics = SpeculativeMetrics(acceptance_histogram=[0] * (depth + 1))
    matching, left, column = matching_drafts.ravel().tolist(), remaining.ravel().tolist(), 0
    while column < len(left):
        if left[column]:
            accepted = min(matching[column], left[column] - 1)  # An answer's last token never counts as a draft.
            metrics.acceptance_histogram[accepted] += 1
            column += accepted
        column += 1
    return metrics


@functools.lru_cache(maxsize=2)
def _epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)
