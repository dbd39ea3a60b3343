"""What the device knows about each request, and one step's view of it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxspec_kernels.attention import Segments

NO_TOKEN = -1  # pads every list of token ids


class Settings(NamedTuple):
    """`SamplingParams` as data, so that no option changes a shape. Lengths count the prompt."""

    key: UInt32[Array, "rows 2"]
    temperature: Float[Array, "rows"]  # 0 is greedy
    top_k: Int[Array, "rows"]  # 0 is off
    top_p: Float[Array, "rows"]
    min_p: Float[Array, "rows"]
    presence_penalty: Float[Array, "rows"]
    frequency_penalty: Float[Array, "rows"]
    repetition_penalty: Float[Array, "rows"]
    bias_ids: Int[Array, "rows listed"]
    biases: Float[Array, "rows listed"]
    allowed_ids: Int[Array, "rows listed"]
    stop_ids: Int[Array, "rows stops"]
    barred_ids: Int[Array, "rows stops"]  # below `min_length`
    prompt_length: Int[Array, "rows"]
    min_length: Int[Array, "rows"]
    max_length: Int[Array, "rows"]
    prediction_length: Int[Array, "rows"]
    wants_logprobs: Bool[Array, "rows"]
    synthetic_rates: Float[Array, "rows max_depth"]


class Slots(NamedTuple):
    """A request owns one row of these arrays while it runs."""

    tokens: Int[Array, "slots max_model_len"]
    lengths: Int[Array, "slots"]  # the cache holds all of a decoding request's tokens but the last
    running: Bool[Array, "slots"]
    settings: Settings
    predictions: Int[Array, "slots max_model_len"]


@dataclass(frozen=True)
class Rows:
    """The slots that take part in a step. Fields are gathered where they are read, so unused ones cost nothing."""

    table: Slots
    slots: Int[Array, "rows"]  # past the last slot for padding
    page_table: Int[Array, "rows max_pages"]
    context: int  # no row is longer than this

    def of(self, per_slot: Array) -> Array:
        return jnp.take(per_slot, self.slots, axis=0, mode="clip")

    @property
    def live(self) -> Bool[Array, "rows"]:
        """A row that has finished stays inert until the host hears of it."""
        return self.of(self.table.running) & (self.slots < len(self.table.running))

    @property
    def lengths(self) -> Int[Array, "rows"]:
        return self.of(self.table.lengths)

    @property
    def settings(self) -> Settings:
        return jax.tree.map(self.of, self.table.settings)

    @property
    def history(self) -> Int[Array, "rows context"]:
        """Past a row's length this holds leftovers."""
        return self.of(self.table.tokens[:, : self.context])

    @property
    def last_tokens(self) -> Int[Array, "rows"]:
        return self.tokens_at(self.lengths[:, None] - 1)[:, 0]

    def tokens_at(self, positions: Int[Array, "rows width"]) -> Int[Array, "rows width"]:
        return self.table.tokens.at[self.slots[:, None], positions].get(mode="clip")

    def next_positions(self, width: int) -> Int[Array, "rows width"]:
        return self.lengths[:, None] + jnp.arange(width)

    def select(self, indices: Int[Array, "selected"]) -> "Rows":
        return replace(self, slots=self.slots[indices], page_table=self.page_table[indices])

    def segments(self, starts: Int[Array, "rows"], counts: Int[Array, "rows"]) -> Segments:
        """One segment for each row, empty unless the row is live."""
        return Segments(self.page_table, jnp.arange(len(starts)), starts, jnp.where(self.live, counts, 0))

    def any(self, wanted: Bool[Array, "rows"]) -> Bool[Array, ""]:
        return jnp.any(wanted & self.live)
