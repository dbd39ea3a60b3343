"""What EAGLE and the block drafters share: they take in the target's features for every token that it keeps."""

import abc
import functools
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxspec.drafters.base import Drafter, DrafterState
from jaxspec.models.head_config import HeadConfig
from jaxspec.models.heads import Features
from jaxspec.models.layers import Weights
from jaxspec.models.transformer import Cache
from jaxspec.sampling.rows import Rows
from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import Segments, paged_attention, write_pages
from jaxspec_kernels.linear import as_tokens


@dataclass(frozen=True)
class HeadDrafter(Drafter):
    config: HeadConfig
    kernels: Kernels
    packs: bool = False  # `disable_padded_drafter_batch`

    @property
    def taps(self) -> tuple[int, ...]:
        return self.config.taps

    @abc.abstractmethod
    def prefill(
        self, weights: Weights, state: DrafterState, rows: Rows, segments: Segments, features: Features
    ) -> DrafterState: ...

    def observe(
        self, weights: Weights, state: DrafterState, rows: Rows, segments: Segments, features: Features
    ) -> DrafterState:
        num_rows, width, _ = features.shape
        if not self.packs or width == 1:
            return self.prefill(weights, state, rows, segments, features)

        # The real tokens alone, a segment each, in the smallest bucket that holds them. The device picks the bucket.
        ends = jnp.cumsum(segments.counts)

        def packed(size: int) -> DrafterState:
            index = jnp.arange(size)
            row = jnp.minimum((index[:, None] >= ends).sum(axis=1), num_rows - 1)
            offset = jnp.minimum(index - (ends - segments.counts)[row], width - 1)
            counts = (index < ends[-1]).astype(jnp.int32)
            singles = Segments(segments.page_table, segments.rows[row], segments.starts[row] + offset, counts)
            return self.prefill(weights, state, rows, singles, features[row, offset, None])

        sizes = sorted({num_rows * min(width, 2**i) for i in range(width.bit_length() + 1)})
        return lax.switch((ends[-1] > jnp.array(sizes)).sum(), [functools.partial(packed, size) for size in sizes])


class PagedAttend:
    """A head's attention over its pages, for one pass. Afterwards `cache` holds the pass's keys and values.

    The pass takes the segments' tokens as one run, padded as the kernels want it.
    """

    def __init__(self, config: HeadConfig, cache: Cache, segments: Segments, width: int, kernels: Kernels) -> None:
        self.config, self.cache, self.segments, self.width, self.kernels = config, cache, segments, width, kernels
        self.positions = self.as_run(segments.positions(width))

    def as_run(self, x: Array, padding: int = 0) -> Array:
        return as_tokens(x, 2, self.kernels, padding)[None]

    def by_segment(self, run: Array) -> Array:
        return run[0, : len(self.segments.rows) * self.width].reshape(-1, self.width, *run.shape[2:])

    def __call__(self, layer: int, q: Array, k: Array, v: Array) -> Array:
        config, segments, causal = self.config, self.segments, not self.config.drafts_blocks
        pages = self.cache[layer]
        pages = write_pages(pages, k, v, self.as_run(segments.places(self.width, pages), pages.size // config.head_dim))
        self.cache = (*self.cache[:layer], pages, *self.cache[layer + 1 :])
        if config.sliding_window and config.slides(layer):
            # EAGLE's window counts the query's own position. A block's window ends before the block.
            segments = _looking_back(segments, config.sliding_window - causal, page_size=pages.shape[3])
            causal = causal or not config.sliding_non_causal
        return paged_attention(q[0], pages, segments, self.width, kernels=self.kernels, causal=causal)[None]


def _looking_back(segments: Segments, reach: int, page_size: int) -> Segments:
    """Hides the pages that begin more than `reach` positions before each segment, so a window ends on a page's edge."""
    hidden = jnp.clip(-((reach - segments.starts) // page_size), 0, segments.starts // page_size)
    columns = hidden[:, None] + jnp.arange(segments.page_table.shape[1])
    page_table = segments.page_table.at[segments.rows[:, None], columns].get(mode="clip")
    return Segments(page_table, jnp.arange(len(hidden)), segments.starts - hidden * page_size, segments.counts)
