"""EAGLE and EAGLE-3: a head drafts one token per pass, feeding back its own state."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.drafters.base import Choose
from jaxspec.drafters.chain import draft_chain
from jaxspec.drafters.head import HeadDrafter, PagedAttend
from jaxspec.models.heads import EagleHead, Features
from jaxspec.models.layers import Weights
from jaxspec.models.transformer import Cache, empty_cache
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.verifiers import Drafts
from jaxspec_kernels.attention import Segments
from jaxspec_kernels.linear import as_tokens


class EagleState(NamedTuple):
    cache: Cache
    latest: Float[Array, "slots hidden"]  # from the features of the last position that the target has processed


@dataclass(frozen=True)
class Eagle(HeadDrafter):
    def initial_state(self, num_slots: int, num_pages: int, page_size: int, dtype: DTypeLike) -> EagleState:
        cache = empty_cache(self.config, num_pages, page_size, dtype)
        return EagleState(cache, jnp.zeros((num_slots, self.config.hidden_size), dtype))

    def prefill(
        self, weights: Weights, state: EagleState, rows: Rows, segments: Segments, features: Features
    ) -> EagleState:
        """Also replaces what drafting wrote from the head's own states. Only keys and values are kept of this pass,
        so the compiler drops the rest of its last layer."""
        head, owners = EagleHead(self.config, weights, self.kernels), rows.select(segments.rows)
        attend = PagedAttend(self.config, state.cache, segments, features.shape[1], self.kernels)
        tokens = attend.as_run(owners.tokens_at(segments.positions(attend.width) + 1))
        run = head.state_from_features(attend.as_run(features))
        head(tokens, run, attend.positions, attend)
        states = attend.by_segment(run)

        is_latest = (segments.counts > 0) & (segments.starts + segments.counts == owners.lengths - 1)
        slots = jnp.where(is_latest, owners.slots, len(state.latest))
        latest = state.latest.at[slots].set(states[jnp.arange(len(states)), segments.counts - 1], mode="drop")
        return EagleState(attend.cache, latest)

    def propose(
        self, weights: Weights, state: EagleState, rows: Rows, usable: Int[Array, "rows"], depth: int, choose: Choose
    ) -> tuple[Drafts, EagleState]:
        head, ids = EagleHead(self.config, weights, self.kernels), weights.get("token_ids")

        def draft(carry: tuple[Cache, Array], token: Array, offset: Array) -> tuple[tuple[Cache, Array], Array]:
            segments = rows.segments(rows.lengths + offset - 2, (offset < usable).astype(jnp.int32))
            attend = PagedAttend(self.config, carry[0], segments, 1, self.kernels)
            output = head(attend.as_run(token[:, None]), carry[1], attend.positions, attend)
            return (attend.cache, head.state_from_output(output)), attend.by_segment(head.logits(output))[:, 0]

        start = state.cache, as_tokens(rows.of(state.latest), 1, self.kernels)[None]
        unroll = self.kernels != "xla"  # a pass is so short there that the loop's own kernels count
        drafts, (cache, _) = draft_chain(draft, start, rows.last_tokens, range(depth), choose, ids, unroll)
        return drafts, state._replace(cache=cache)
