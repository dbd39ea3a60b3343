"""Prompt lookup: find an earlier occurrence of the last few tokens, and draft the tokens that followed it.

A request may also bring a prediction of its output, such as the file that it edits. That is searched in the same way.
"""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxspec.config import SpeculativeConfig
from jaxspec.drafters.base import Choose, Drafter
from jaxspec.drafters.guided import repair_with_hints
from jaxspec.drafters.matching import START, expected_in_prediction, match_lengths, suffix_of, updated_shifts
from jaxspec.drafters.needs import DrafterNeeds
from jaxspec.models.base import Model
from jaxspec.sampling.rows import NO_TOKEN, Rows, scan_widths
from jaxspec.sampling.verifiers import Drafts
from jaxspec.specs.caches import ArraySpec
from jaxspec.specs.weights import Weights
from jaxspec_kernels import Kernels

PREDICTION_WINDOW = 16  # tokens to match against a prediction, enough to tell similar lines of a file apart


@dataclass(frozen=True)
class NgramLookup(Drafter):
    """Its state is each slot's shift: how far the prediction was ahead of the output when they last matched."""

    shortest: int
    longest: int

    @classmethod
    def build(cls, options: SpeculativeConfig, network: None, target: Model, kernels: Kernels) -> Drafter:
        return cls(*options.lookup_range)

    @property
    def needs(self) -> DrafterNeeds:
        return DrafterNeeds(reads_predictions=True)

    def state_arrays(self, page_size: int) -> ArraySpec:
        return ArraySpec("slot", (), dtype="int32")

    def propose(
        self, weights: Weights, state: Array, rows: Rows, usable: Int[Array, "rows"], depth: int, choose: Choose
    ) -> tuple[Drafts, Array]:
        def without_predictions(width: int) -> tuple[Array, Array]:
            return self._from_history(rows, depth, width)[0], state

        def with_predictions(width: int) -> tuple[Array, Array]:
            tokens, matched = self._from_history(rows, depth, min(width, rows.context))
            predicted, predicted_match, shifts = _from_prediction(rows, rows.gather(state), depth, width)
            better = (predicted_match > 0) & (predicted_match >= matched)
            return jnp.where(better[:, None], predicted, tokens), state.at[rows.slots].set(shifts, mode="drop")

        # Every branch on a GPU has a fixed cost, so one switch chooses both the kind of search and its width.
        prediction_lengths = rows.settings.prediction_length
        widths, prediction_widths = scan_widths(rows.context), scan_widths(rows.table.predictions.shape[1])
        branches = [functools.partial(without_predictions, width) for width in widths]
        branches += [functools.partial(with_predictions, width) for width in prediction_widths]
        index = jnp.where(
            rows.any(prediction_lengths > 0),
            len(widths) + rows.smallest_width_index(prediction_widths, jnp.maximum(rows.lengths, prediction_lengths)),
            rows.smallest_width_index(widths, rows.lengths),
        )
        drafts, state = lax.switch(index, branches)
        return Drafts(drafts if rows.cursor is None else repair_with_hints(rows.cursor, drafts)), state

    def _from_history(self, rows: Rows, depth: int, width: int) -> tuple[Array, Array]:
        """What followed the latest occurrence of the longest suffix, and that suffix's length."""
        lengths, index = rows.lengths[:, None], jnp.arange(width)
        matches = match_lengths(rows.history(width), suffix_of(rows, self.longest))
        best = jnp.where((index < lengths) & (matches >= self.shortest), matches * width + index, 0).max(axis=1)
        matched, start = best // width, best[:, None] % width
        # If the continuation reaches the end of the text, the text is repeating, so the drafts repeat it again.
        tokens = rows.tokens_at(start + jnp.arange(depth) % jnp.maximum(lengths - start, 1))
        return jnp.where(matched[:, None] > 0, tokens, NO_TOKEN), matched


def _from_prediction(rows: Rows, shifts: Int[Array, "rows"], depth: int, width: int) -> tuple[Array, Array, Array]:
    """The drafts, the length of their match and the new shifts. Of equal matches, the nearest to the last one wins."""
    s, prediction, index = rows.settings, rows.gather(rows.table.predictions[:, :width]), jnp.arange(width)
    matches = match_lengths(prediction, suffix_of(rows, PREDICTION_WINDOW, s.prompt_length[:, None]), before=START)
    matches = jnp.where(index < s.prediction_length[:, None], matches, 0)
    matched, expected = matches.max(axis=1), expected_in_prediction(rows, shifts)
    distance = jnp.abs(index - expected[:, None])
    start = jnp.where(matches == matched[:, None], distance, jnp.iinfo(distance.dtype).max).argmin(axis=1)
    positions = start[:, None] + jnp.arange(depth)
    tokens = jnp.take_along_axis(prediction, positions, axis=1, mode="clip")
    tokens = jnp.where(positions < s.prediction_length[:, None], tokens, NO_TOKEN)
    return tokens, matched, updated_shifts(rows, expected, start, matched)
