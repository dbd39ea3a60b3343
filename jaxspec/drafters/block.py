"""DFlash and DSpark: a head drafts the whole block in one pass."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxspec.drafters.base import Choose
from jaxspec.drafters.chain import draft_chain
from jaxspec.drafters.head import HeadDrafter, PagedAttend
from jaxspec.models.heads import BlockHead, Features
from jaxspec.models.layers import Weights
from jaxspec.models.transformer import Cache, empty_cache
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.verifiers import Drafts
from jaxspec_kernels.attention import Segments, write_pages


@dataclass(frozen=True)
class BlockDrafter(HeadDrafter):
    def initial_state(self, num_slots: int, num_pages: int, page_size: int, dtype: DTypeLike) -> Cache:
        return empty_cache(self.config, num_pages, page_size, dtype)

    def prefill(self, weights: Weights, state: Cache, rows: Rows, segments: Segments, features: Features) -> Cache:
        context = BlockHead(self.config, weights, self.kernels).context(features, segments.positions(features.shape[1]))
        places = segments.places(features.shape[1], state[0])
        return tuple(write_pages(pages, k, v, places) for pages, (k, v) in zip(state, context, strict=True))

    def propose(
        self, weights: Weights, state: Cache, rows: Rows, usable: Int[Array, "rows"], depth: int, choose: Choose
    ) -> tuple[Drafts, Cache]:
        head, ids = BlockHead(self.config, weights, self.kernels), weights.get("token_ids")
        unused = 0 if self.config.sample_from_anchor else 1
        width = depth + unused
        block = jnp.where(jnp.arange(width) == 0, rows.last_tokens[:, None], self.config.mask_token_id)
        # The block's keys and values go where the context's will, which then overwrite them.
        segments = rows.segments(rows.lengths - 1, usable + unused)
        attend = PagedAttend(self.config, state, segments, width, self.kernels)
        logits = attend.by_segment(head.logits(head(attend.as_run(block), attend.positions, attend)))[:, unused:]
        if not self.config.markov_rank:
            return Drafts(choose(logits, 0, ids), logits, ids), attend.cache

        def draft(upcoming: Array, previous: Array, offset: Array) -> tuple[Array, Array]:
            return jnp.roll(upcoming, -1, axis=1), upcoming[:, 0] + head.markov_logits(previous)

        return draft_chain(draft, logits, rows.last_tokens, range(depth), choose, ids)[0], attend.cache
