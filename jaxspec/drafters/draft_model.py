"""A smaller model with the same tokenizer drafts one token per pass."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxspec.drafters.base import Choose, Drafter
from jaxspec.models.config import ModelConfig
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

    def prefill(self, weights: Weights, state: Cache, rows: Rows, segments: Segments, width: int) -> Cache:
        tokens = rows.select(segments.rows).tokens_at(segments.positions(width))
        return Transformer(self.config, weights, self.kernels)(tokens, state, segments)[1]

    def propose(
        self, weights: Weights, state: Cache, rows: Rows, usable: Int[Array, "rows"], depth: int, choose: Choose
    ) -> tuple[Drafts, Cache]:
        model = Transformer(self.config, weights, self.kernels)

        def draft(cache: Cache, tokens: Array, offset: Array | int) -> tuple[Cache, Array, Array]:
            """Feeds the tokens that end just before `offset`, and guesses the one at it."""
            width = tokens.shape[1]
            segments = rows.segments(rows.lengths + offset - width, jnp.where(offset < usable, width, 0))
            hidden, cache = model(tokens, cache, segments)
            logits = model.logits(hidden[:, -1])[:, : self.target_vocab_size]
            return cache, choose(logits, offset), logits

        def draft_next(carry: tuple[Cache, Array, Array], _: None) -> tuple[tuple[Cache, Array, Array], Array]:
            cache, tokens, offset = carry
            cache, token, logits = draft(cache, tokens[:, -1:], offset)
            return (cache, shift_in(tokens, token), offset + 1), logits

        # A round's last draft is never fed. Starting two tokens back catches up on it without a pass of its own.
        cache, first, first_logits = draft(state, rows.tokens_at(rows.next_positions(2) - 2), 0)
        start = cache, jnp.repeat(first[:, None], depth, axis=1), jnp.int32(1)
        (cache, tokens, _), later_logits = lax.scan(draft_next, start, length=depth - 1)
        return Drafts(tokens, jnp.concatenate([first_logits[None], later_logits]).swapaxes(0, 1)), cache


def shift_in(tokens: Int[Array, "rows depth"], token: Int[Array, "rows"]) -> Int[Array, "rows depth"]:
    """Collects a loop's tokens without indexing by its counter, which would keep the loop out of the CUDA graph."""
    return jnp.concatenate([tokens[:, 1:], token[:, None]], axis=1)
