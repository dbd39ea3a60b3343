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
    """A head's attention over its pages, for one pass. Afterwards `cache` holds the pass's keys and values."""

    def __init__(self, cache: Cache, segments: Segments, kernels: Kernels, causal: bool = True) -> None:
        self.cache, self.segments, self.kernels, self.causal = cache, segments, kernels, causal

    def __call__(self, layer: int, q: Array, k: Array, v: Array) -> Array:
        pages = write_pages(self.cache[layer], k, v, self.segments)
        self.cache = (*self.cache[:layer], pages, *self.cache[layer + 1 :])
        return paged_attention(q, pages, self.segments, kernels=self.kernels, causal=self.causal)
