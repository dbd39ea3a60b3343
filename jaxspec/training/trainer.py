"""Feeds the training programs. A step's data depends on its number alone, so a resumed run equals an unbroken one."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxspec.engine.device.memory import available_bytes
from jaxspec.models.base import Model
from jaxspec.outputs import SpeculativeMetrics
from jaxspec.specs.weights import Weights
from jaxspec.training import new_head
from jaxspec.training.acceptance import replay_rounds
from jaxspec.training.examples import Answer, Examples, pack, random_anchors
from jaxspec.training.optimizer import TrainState, learning_rate
from jaxspec.training.programs import count_right_drafts, train_step
from jaxspec.training.settings import Settings
from jaxspec.training.target import packed_row_states

ROW_WIDTH = 512  # unless a sequence is longer: wider rows pack better, but attention costs more
KEPT_SHARE = 0.25  # of the host's memory, for the target's states
RATE_TIMES_WIDTH = 1.0  # wider heads need smaller steps


class Trainer:
    def __init__(
        self,
        target: Model,
        weights: Weights,
        settings: Settings,
        answers: Sequence[Answer],
        held_out: Sequence[Answer],
    ) -> None:
        self.settings, self.config = settings, new_head.head_config(target, settings)
        self._run_target = functools.partial(packed_row_states, target, self.config.taps, weights)
        self.frozen = new_head.frozen_weights(self.config, weights, np.concatenate([a.token_ids for a in answers]))

        longest = max(answer.length for answer in [*answers, *held_out])
        width = max(min(ROW_WIDTH, settings.batch_tokens), -(-longest // 16) * 16)
        training, testing = pack(answers, width), pack(held_out, width)
        self._examples = Examples(*map(np.concatenate, zip(training, testing, strict=True)))
        self._num_training, self._batch_rows = len(training.tokens), max(1, settings.batch_tokens // width)
        self.num_steps = math.ceil(settings.epochs * self._num_training / self._batch_rows)
        anchors_per_row = np.count_nonzero(training.remaining) / self._num_training
        # Neighbouring blocks overlap almost wholly, so a sample of them teaches nearly as much.
        self._num_anchors = math.ceil(anchors_per_row / (3 if self.config.drafts_blocks else 1))

        self._kept: dict[int, np.ndarray] = {}
        self._room = KEPT_SHARE * available_bytes(jax.devices("cpu")[0], 1.0)

    def initial_state(self) -> TrainState:
        return new_head.initial_state(self.config, self.frozen, self.settings.seed)

    def step(self, state: TrainState) -> tuple[TrainState, float]:
        settings, step = self.settings, int(state.step)
        visits = (divmod(step * self._batch_rows + i, self._num_training) for i in range(self._batch_rows))
        rows = np.array([_shuffled(self._num_training, settings.seed, epoch)[index] for epoch, index in visits])
        examples, states = self._batch(rows)
        anchors = random_anchors(examples, self._num_anchors, np.random.default_rng([settings.seed, 1, step]))
        peak = settings.learning_rate or RATE_TIMES_WIDTH / max(256, self.config.hidden_size)
        rate = learning_rate(peak, (step + 0.5) / self.num_steps)
        state, loss = train_step(self.config, settings.num_drafts, state, self.frozen, examples, states, anchors, rate)
        if not math.isfinite(loss):
            raise ValueError(f"the loss is {loss} at step {step + 1}; try a lower --learning-rate, or --dtype float32")
        return state, float(loss)

    def predict(self, state: TrainState) -> SpeculativeMetrics:
        """What the engine will measure on the held-out prompts, greedy, at the depth of training."""
        count = functools.partial(count_right_drafts, self.config, self.settings.num_drafts, state.weights, self.frozen)
        remaining = self._examples.remaining[self._num_training :]
        right = np.zeros_like(remaining)
        for row in range(len(remaining)):
            batch, anchors = self._batch(np.array([self._num_training + row])), np.flatnonzero(remaining[row])
            for start in range(0, len(anchors), self._num_anchors):
                chosen = np.resize(anchors[start:], self._num_anchors).astype(np.int32)
                right[row, chosen] = np.asarray(count(*batch, chosen[None]))[0]
        return replay_rounds(right, remaining, self.settings.num_drafts)

    def _batch(self, rows: np.ndarray) -> tuple[Examples, np.ndarray]:
        return self._examples.take(rows), np.stack([self._target_states(row) for row in rows.tolist()])

    def _target_states(self, row: int) -> np.ndarray:
        """The target costs more than the head, so it runs once for each row while memory lasts."""
        if row in self._kept:
            return self._kept[row]
        states = self._run_target(self._examples.tokens[row], self._examples.positions[row])
        if states.nbytes <= self._room:
            self._kept[row], self._room = states, self._room - states.nbytes
        return states


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)
