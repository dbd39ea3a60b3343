"""A smaller model with the same tokenizer drafts one token per pass."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxspec.drafters.base import Choose, Drafter
from jaxspec.drafters.chain import draft_chain
from jaxspec.models.config import ModelConfig
from jaxspec.models.heads import Features
from jaxspec.models.layers import Weights
from jaxspec.models.transformer import Cache, Transformer, empty_cache
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.verifiers import Drafts
from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import Segments


@dataclass(frozen=True)
class DraftModel(Drafter):
    config: ModelConfig
    kernels: Kernels
    target_vocab_size: int  # the two may pad one tokenizer's vocabulary to different sizes

    def initial_state(self, num_slots: int, num_pages: int, page_size: int, dtype: DTypeLike) -> Cache:
        return empty_cache(self.config, num_pages, page_size, dtype)

    def prefill(self, weights: Weights, state: Cache, rows: Rows, segments: Segments, features: Features) -> Cache:
        tokens = rows.select(segments.rows).tokens_at(segments.positions(features.shape[1]))
        return Transformer(self.config, weights, self.kernels)(tokens, state, segments)[1]

    def propose(
        self, weights: Weights, state: Cache, rows: Rows, usable: Int[Array, "rows"], depth: int, choose: Choose
    ) -> tuple[Drafts, Cache]:
        model = Transformer(self.config, weights, self.kernels)

        def draft(cache: Cache, tokens: Array, offset: Array | int) -> tuple[Cache, Array]:
            """Feeds one or more tokens that end just before `offset`."""
            tokens = tokens.reshape(len(tokens), -1)
            width = tokens.shape[1]
            segments = rows.segments(rows.lengths + offset - width, jnp.where(offset < usable, width, 0))
            hidden, cache = model(tokens, cache, segments)
            return cache, model.logits(hidden[:, -1])[:, : self.target_vocab_size]

        # A round's last draft is never fed. Starting two tokens back catches up on it without a pass of its own.
        cache, logits = draft(state, rows.tokens_at(rows.next_positions(2) - 2), 0)
        first = choose(logits, 0)
        later, cache = draft_chain(draft, cache, first, range(1, depth), choose)
        tokens = jnp.concatenate([first[:, None], later.tokens], axis=1)
        return Drafts(tokens, jnp.concatenate([logits[:, None], later.logits], axis=1)), cache  # type: ignore[list-item]
