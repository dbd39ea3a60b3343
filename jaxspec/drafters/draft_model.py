"""A smaller model with the same tokenizer drafts one token per pass."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.config import SpeculativeConfig
from jaxspec.drafters.base import Choose, Drafter, Pass
from jaxspec.drafters.chain import draft_chain
from jaxspec.drafters.guided import choose_within_grammar
from jaxspec.drafters.needs import DrafterNeeds
from jaxspec.models.base import Model
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.verifiers import Drafts
from jaxspec.specs.caches import ArraySpecs, Caches, arrays_of, has_slot_state
from jaxspec.specs.token_batch import Features, TokenBatch
from jaxspec.specs.weights import Weights
from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import Segments


@dataclass(frozen=True)
class DraftModel(Drafter):
    model: Model
    kernels: Kernels
    target_vocab_size: int  # the two models may pad one tokenizer's vocabulary to different sizes

    @classmethod
    def build(cls, options: SpeculativeConfig, model: Model, target: Model, kernels: Kernels) -> Drafter:
        if has_slot_state(model.caches()):
            raise ValueError(
                "a model with recurrent layers cannot be a draft model, since it cannot undo a draft; "
                "to draft with the target's MTP head, use method 'mtp'"
            )
        return cls(model, kernels, target.vocab_size)

    @property
    def needs(self) -> DrafterNeeds:
        return DrafterNeeds(has_cache=True)

    @property
    def network(self) -> Model:
        return self.model

    def state_arrays(self, page_size: int) -> ArraySpecs:
        return arrays_of(self.model.caches(), page_size)

    def passes(self, depth: int) -> list[Pass]:
        return [Pass(self.model.weights(), self.model.caches(), 1)] * depth

    def prefill(self, weights: Weights, state: Caches, rows: Rows, segments: Segments, features: Features) -> Caches:
        tokens = rows.owners_of(segments).tokens_at(segments.positions(features.shape[1]))
        return self.model.forward(weights, state, TokenBatch(tokens, segments), self.kernels).caches

    def propose(
        self, weights: Weights, state: Caches, rows: Rows, usable: Int[Array, "rows"], depth: int, choose: Choose
    ) -> tuple[Drafts, Caches]:
        def draft(caches: Caches, tokens: Array, offset: Array | int) -> tuple[Caches, Array]:
            """Feeds one or more tokens that end just before `offset`."""
            tokens = tokens.reshape(len(tokens), -1)
            width = tokens.shape[1]
            segments = rows.segments(rows.lengths + offset - width, jnp.where(offset < usable, width, 0))
            result = self.model.forward(weights, caches, TokenBatch(tokens, segments), self.kernels)
            logits = self.model.logits(weights, result.hidden[:, -1], self.kernels)
            return result.caches, logits[:, : self.target_vocab_size]

        # The previous round never fed its last draft. If that was accepted, feeding the last two tokens caches it.
        caches, logits = draft(state, rows.tokens_at(rows.next_positions(2) - 2), 0)
        first, logits, cursor = choose_within_grammar(choose, rows.cursor, logits, 0)
        later, caches = draft_chain(draft, caches, first, range(1, depth), choose, cursor)
        assert later.logits is not None
        tokens = jnp.concatenate([first[:, None], later.tokens], axis=1)
        return Drafts(tokens, jnp.concatenate([logits[:, None], later.logits], axis=1)), caches
