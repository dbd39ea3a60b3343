"""What the device knows about each request, and one step's view of it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxspec.sampling.grammar import Cursor
from jaxspec.specs.draft_sources import DraftSource
from jaxspec_kernels.attention import Segments

NO_TOKEN = -1  # pads every list of token ids
NARROWEST_SCAN = 2048


class Settings(NamedTuple):
    """`SamplingParams` as data, so that no option changes a shape. Lengths include the prompt."""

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
    bad_words: Int[Array, "rows words word"]  # each word's tokens, from the last to the first
    stop_ids: Int[Array, "rows stops"]
    early_banned_ids: Int[Array, "rows stops"]  # cannot be sampled before `min_length` is reached
    prompt_length: Int[Array, "rows"]
    min_length: Int[Array, "rows"]
    max_length: Int[Array, "rows"]
    prediction_length: Int[Array, "rows"]
    num_logprobs: Int[Array, "rows"]  # of the most likely tokens; -1 is not even the chosen token's
    synthetic_rates: Float[Array, "rows max_depth"]
    rope_shift: Int[Array, "rows"]  # of the text after the prompt's images
    sample_group: Int[Array, "rows"]  # equal for the requests that may draft from each other's text


class Slots(NamedTuple):
    """A request owns one row of these arrays while it runs."""

    tokens: Int[Array, "slots max_model_len"]
    lengths: Int[Array, "slots"]  # while a request decodes, all its tokens except the last are cached
    running: Bool[Array, "slots"]
    settings: Settings
    predictions: Int[Array, "slots max_model_len"]
    trust: Float[Array, "slots sources"]  # added to the log odds of each source's drafts; it follows their record


@dataclass(frozen=True)
class Rows:
    """The slots that take part in a step. Fields are gathered where they are read, so unused ones cost nothing."""

    table: Slots
    slots: Int[Array, "rows"]  # one past the last slot for padding
    page_table: Int[Array, "slots max_pages"]
    context: int  # no row is longer than this
    cursor: Cursor | None = None  # where each row stands in its grammar, in a step that has grammars
    store: Int[Array, "stored"] | None = None  # earlier outputs, each followed by NO_TOKEN

    def gather(self, per_slot: Array) -> Array:
        return _gather(per_slot, self.slots)

    @property
    def live(self) -> Bool[Array, "rows"]:
        """False for padding, and for a finished request that the host still schedules because its result is late."""
        return self.gather(self.table.running) & (self.slots < len(self.table.running))

    @property
    def lengths(self) -> Int[Array, "rows"]:
        return self.gather(self.table.lengths)

    @property
    def settings(self) -> Settings:
        return _gather(self.table.settings, self.slots)

    def trust_in(self, source: DraftSource) -> Float[Array, "rows 1"]:
        return self.gather(self.table.trust)[:, source, None]

    def history(self, width: int) -> Int[Array, "rows width"]:
        """The first `width` tokens of each row. Entries past a row's length are left over from earlier requests."""
        return self.gather(self.table.tokens[:, :width])

    @property
    def last_tokens(self) -> Int[Array, "rows"]:
        return self.tokens_at(self.lengths[:, None] - 1)[:, 0]

    def tokens_at(self, positions: Int[Array, "rows width"]) -> Int[Array, "rows width"]:
        return self.table.tokens.at[self.slots[:, None], positions].get(mode="clip")

    def next_positions(self, width: int) -> Int[Array, "rows width"]:
        return self.lengths[:, None] + jnp.arange(width)

    def owners_of(self, segments: Segments) -> "Rows":
        """One row for each segment: the slot that it belongs to."""
        return replace(self, slots=segments.rows, cursor=None)

    def segments(self, starts: Int[Array, "rows"], counts: Int[Array, "rows"]) -> Segments:
        """One segment for each row, empty unless the row is live."""
        return Segments(self.page_table, self.slots, starts, jnp.where(self.live, counts, 0))

    def any(self, wanted: Bool[Array, "rows"]) -> Bool[Array, ""]:
        return jnp.any(wanted & self.live)

    def smallest_width_index(self, widths: list[int], lengths: Int[Array, "rows"]) -> Int[Array, ""]:
        """The index of the first of the ascending `widths` that no live row's length exceeds."""
        longest = jnp.where(self.live, lengths, 0).max()
        return (longest > jnp.array(widths[:-1], jnp.int32)).sum()


@jax.jit  # A step reads the settings dozens of times. With jit, their gathers are traced only once.
def _gather(per_slot: Any, slots: Int[Array, "rows"]) -> Any:
    return jax.tree.map(lambda field: jnp.take(field, slots, axis=0, mode="clip"), per_slot)


def scan_widths(limit: int) -> list[int]:
    """The widths at which a scan of the rows' tokens is compiled.

    The device picks the narrowest one that holds the rows, so the cost follows their lengths and not `max_model_len`.
    """
    return [width for i in range(12) if (width := NARROWEST_SCAN * 4**i) < limit] + [limit]
