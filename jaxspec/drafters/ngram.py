"""Prompt lookup: find where the last few tokens occurred before, and guess that what followed follows again."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxspec.drafters.base import Choose, Drafter
from jaxspec.models.layers import Weights
from jaxspec.sampling.rows import NO_TOKEN, Rows
from jaxspec.sampling.verifiers import Drafts

PREDICTION_WINDOW = 16  # long enough to tell similar lines of a file apart
SURE_MATCH = 4  # a shorter match may be chance, and is not remembered
START = -2  # stands before the prediction and before the output, so that their beginnings match


@dataclass(frozen=True)
class NgramLookup(Drafter):
    """Its state is each slot's shift: how far the prediction was ahead of the output when they last matched."""

    shortest: int
    longest: int

    def initial_state(self, num_slots: int, num_pages: int, page_size: int, dtype: DTypeLike) -> Int[Array, "slots"]:
        return jnp.zeros(num_slots, jnp.int32)

    def propose(
        self, weights: Weights, state: Array, rows: Rows, usable: Int[Array, "rows"], depth: int, choose: Choose
    ) -> tuple[Drafts, Array]:
        tokens, matched = self._from_history(rows, depth)

        def prefer_prediction() -> tuple[Array, Array]:
            predicted, predicted_match, shifts = _from_prediction(rows, rows.of(state), depth)
            better = (predicted_match > 0) & (predicted_match >= matched)
            return jnp.where(better[:, None], predicted, tokens), state.at[rows.slots].set(shifts, mode="drop")

        any_prediction = rows.any(rows.settings.prediction_length > 0)
        drafts, new_state = lax.cond(any_prediction, prefer_prediction, lambda: (tokens, state))
        return Drafts(drafts), new_state

    def _from_history(self, rows: Rows, depth: int) -> tuple[Array, Array]:
        """What followed the latest occurrence of the longest suffix, and that suffix's length."""
        history, lengths = rows.history, rows.lengths[:, None]
        size = history.shape[1]
        index = jnp.arange(size)
        matches = _match_lengths(history, _suffix(rows, self.longest, since=jnp.zeros_like(lengths)), before=NO_TOKEN)
        best = jnp.where((index < lengths) & (matches >= self.shortest), matches * size + index, 0).max(axis=1)
        matched, start = best // size, best[:, None] % size
        # A continuation that reaches the end of the text is a loop, and goes round again.
        tokens = rows.tokens_at(start + jnp.arange(depth) % jnp.maximum(lengths - start, 1))
        return jnp.where(matched[:, None] > 0, tokens, NO_TOKEN), matched


def _from_prediction(rows: Rows, shifts: Int[Array, "rows"], depth: int) -> tuple[Array, Array, Array]:
    """Of the places where the prediction matches the output longest, continues the one nearest the last shift."""
    s, prediction = rows.settings, rows.of(rows.table.predictions)
    size = prediction.shape[1]
    index = jnp.arange(size)
    matches = _match_lengths(prediction, _suffix(rows, PREDICTION_WINDOW, s.prompt_length[:, None]), before=START)
    matches = jnp.where(index < s.prediction_length[:, None], matches, 0)
    matched, written = matches.max(axis=1), rows.lengths - s.prompt_length
    shifts = jnp.where(written > 1, shifts, 0)  # in a request's first round the shift is the last owner's
    distance = jnp.abs(index - (written + shifts)[:, None])
    start = jnp.where(matches == matched[:, None], distance, jnp.iinfo(distance.dtype).max).argmin(axis=1)
    positions = start[:, None] + jnp.arange(depth)
    tokens = jnp.take_along_axis(prediction, positions, axis=1, mode="clip")
    tokens = jnp.where(positions < s.prediction_length[:, None], tokens, NO_TOKEN)
    return tokens, matched, jnp.where(matched >= SURE_MATCH, start - written, shifts)


def _suffix(rows: Rows, length: int, since: Int[Array, "rows 1"]) -> Int[Array, "rows length"]:
    positions = rows.next_positions(length) - length
    return jnp.where(positions >= since, rows.tokens_at(positions), START)


def _match_lengths(
    text: Int[Array, "rows size"], suffix: Int[Array, "rows length"], before: int
) -> Int[Array, "rows size"]:
    """For each index of the text, how many of the suffix's last tokens stand directly before it."""
    size, length = text.shape[1], suffix.shape[1]
    padded = jnp.pad(text, [(0, 0), (length, 0)], constant_values=before)
    matches = jnp.zeros_like(text)
    for i in range(length):
        matches = jnp.where(padded[:, i : i + size] == suffix[:, i, None], matches + 1, 0)
    return matches
