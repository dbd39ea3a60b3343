"""The engine's fixed sizes, and the buckets of sizes that its programs are compiled for."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

SEGMENT_WIDTH = 16
MIN_CONTEXT = 256
MIN_MIXED_TOKENS = 1024  # With fewer, a GPU's products are less efficient.
MIN_IMAGE_TOKENS = 64


@dataclass(frozen=True)
class WindowLimits:
    """The sizes of the sliding layers' pool. All are 0 for a model without such layers."""

    window: int = 0
    pages_per_request: int = 0  # the most that one holds between steps
    shared_pages: int = 0  # for all running requests
    prefill_pages: int = 0  # for the chunks of one prefill

    @property
    def num_pages(self) -> int:
        return self.shared_pages + self.prefill_pages


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    num_slots: int
    max_prefill_tokens: int
    page_size: int
    num_pages: int
    padding_is_cheap: bool = False  # true on a GPU, where a few more tokens cost almost nothing
    has_context_buckets: bool = True  # true for XLA's attention, whose cost follows the page table's width
    num_snapshots: int = 0  # only for prefix caching with a model that keeps state in its slot
    max_image_tokens: int = 0  # of one image; 0 without a vision tower
    has_slot_state: bool = False  # pages alone cannot restore a prefix
    windows: WindowLimits = WindowLimits()
    has_mixed_steps: bool = False

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    @property
    def segment_width(self) -> int:
        return min(SEGMENT_WIDTH, self.max_prefill_tokens)

    def segments_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.segment_width)

    @cached_property
    def row_buckets(self) -> list[int]:
        # On a GPU, a few rows of padding cost nothing, but in a batch of hundreds each costs as much as a real one.
        own = [1, 8, *(192 << i for i in range(14))] if self.padding_is_cheap else [1, 4, 16]
        return _up_to(self.num_slots, own + [32 << i for i in range(16)])

    @cached_property
    def segment_buckets(self) -> list[int]:
        smallest, factor = (8, 2) if self.padding_is_cheap else (2, 4)
        return _up_to(self.max_prefill_tokens // self.segment_width, [smallest * factor**i for i in range(12)])

    @cached_property
    def mixed_segments(self) -> int:
        """The one size of a mixed step, or 0 if there is none. At least half of it is left for prompts."""
        segments = fit(self.segment_buckets, self.segments_for(max(MIN_MIXED_TOKENS, 4 * self.num_slots)))
        return segments if self.has_mixed_steps and 2 * self.segments_for(self.num_slots) <= segments else 0

    def prompt_segments_beside(self, rows: int) -> int:
        return self.mixed_segments - self.segments_for(rows)

    @cached_property
    def piece_buckets(self) -> list[int]:
        """The sizes of an admission. Sending a large one would delay a GPU's first token by a millisecond or two."""
        return [2, 32] if self.padding_is_cheap else [32]

    @cached_property
    def page_buckets(self) -> list[int]:
        """The numbers of page table columns that a program may read."""
        widths = [self.pages_for(MIN_CONTEXT * 4**i) for i in range(12)] if self.has_context_buckets else []
        return _up_to(self.pages_for(self.max_model_len), widths)

    def table_width(self, context: int) -> int:
        return fit(self.page_buckets, self.pages_for(context))


def fit(buckets: list[int], size: int) -> int:
    """The smallest bucket that holds `size`, or else the largest."""
    return buckets[min(bisect_left(buckets, size), len(buckets) - 1)]


def image_bucket(tokens: int) -> int:
    """The vision tower is compiled for powers of two."""
    return max(MIN_IMAGE_TOKENS, 1 << (tokens - 1).bit_length())


def _up_to(limit: int, sizes: list[int]) -> list[int]:
    return sorted({size for size in sizes if size < limit} | {limit})
