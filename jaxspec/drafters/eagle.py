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
        head, owners, width = (
            EagleHead(self.config, weights, self.kernels),
            rows.select(segments.rows),
            features.shape[1],
        )
        positions, states = segments.positions(width), head.state_from_features(features)
        attend = PagedAttend(self.config, state.cache, segments, self.kernels)
        head(owners.tokens_at(positions + 1), states, positions, attend)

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
            attend = PagedAttend(self.config, carry[0], segments, self.kernels)
            output = head(token[:, None], carry[1], segments.positions(1), attend)
            return (attend.cache, head.state_from_output(output)), head.logits(output[:, 0])

        start = state.cache, rows.of(state.latest)[:, None]
        drafts, (cache, _) = draft_chain(draft, start, rows.last_tokens, range(depth), choose, ids)
        return drafts, state._replace(cache=cache)
