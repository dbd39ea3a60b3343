"""DFlash and DSpark: a draft network predicts all of a round's drafts in one pass."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.drafters.base import Choose
from jaxspec.drafters.chain import draft_chain
from jaxspec.drafters.features import FeatureDrafter, PagedAttend
from jaxspec.models.draft_config import TOKEN_IDS
from jaxspec.models.draft_nets import BlockNet
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.verifiers import Drafts
from jaxspec.specs.caches import ArraySpecs, Caches, arrays_of
from jaxspec.specs.token_batch import Features, TokenBatch
from jaxspec.specs.weights import Weights
from jaxspec_kernels.attention import Segments, write_pages


@dataclass(frozen=True)
class BlockDrafter(FeatureDrafter):
    def state_arrays(self, page_size: int) -> ArraySpecs:
        return arrays_of(self.config.caches(), page_size)

    def prefill(self, weights: Weights, state: Caches, rows: Rows, segments: Segments, features: Features) -> Caches:
        width = features.shape[1]
        context = BlockNet(self.config, weights, self.kernels).context(features, segments.positions(width))
        indices = segments.write_indices(width, state[0])
        return tuple(write_pages(pages, k, v, indices) for pages, (k, v) in zip(state, context, strict=True))

    def propose(
        self, weights: Weights, state: Caches, rows: Rows, usable: Int[Array, "rows"], depth: int, choose: Choose
    ) -> tuple[Drafts, Caches]:
        net, ids = BlockNet(self.config, weights, self.kernels), weights.get(TOKEN_IDS)
        unused = 0 if self.config.sample_from_anchor else 1  # 1 if the anchor's output is not a draft
        block = jnp.where(jnp.arange(depth + unused) == 0, rows.last_tokens[:, None], self.config.mask_token_id)
        # The block's keys and values are written at its positions. `observe` later replaces them with the context's.
        batch = TokenBatch(block, rows.segments(rows.lengths - 1, usable + unused))
        attend = PagedAttend(self.config, state, batch, self.kernels)
        logits = attend.unflatten(net.logits(net(attend.tokens, attend.positions, attend)))[:, unused:]
        if not self.config.markov_rank and rows.cursor is None:  # no draft depends on the one before it
            return Drafts(choose(logits, 0, ids), logits, ids), attend.caches

        def draft(upcoming: Array, previous: Array, offset: Array) -> tuple[Array, Array]:
            bias = net.markov_logits(previous) if self.config.markov_rank else 0
            return jnp.roll(upcoming, -1, axis=1), upcoming[:, 0] + bias

        return draft_chain(draft, logits, rows.last_tokens, range(depth), choose, rows.cursor, ids)[0], attend.caches
