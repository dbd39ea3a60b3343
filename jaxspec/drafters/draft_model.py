"""A smaller model with the same tokenizer drafts one token per pass."""

from dataclasses import dataclass, replace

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
    # A round never feeds its last draft, so the next one starts by feeding at least the last two tokens.
    first_width: int = 2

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

    def sharing_rounds_of(self, depth: int) -> Drafter:
        return replace(self, first_width=depth + 1)

    def prefill(self, weights: Weights, state: Caches, rows: Rows, segments: Segments, features: Features) -> Caches:
        tokens = rows.owners_of(segments).tokens_at(segments.positions(features.shape[1]))
        return self.model.forward(weights, state, TokenBatch(tokens, segments), self.kernels).caches

    def propose(
        self, weights: Weights, state: Caches, rows: Rows, usable: Int[Array, "rows"], depth: int, choose: Choose
    ) -> tuple[Drafts, Caches]:
        def feed(caches: Caches, tokens: Array, counts: Array, offset: Array | int) -> tuple[Caches, Array]:
            """Feeds the first `counts` tokens of each row, which end just before `offset`."""
            segments = rows.segments(rows.lengths + offset - counts, jnp.where(offset < usable, counts, 0))
            result = self.model.forward(weights, caches, TokenBatch(tokens, segments), self.kernels)
            logits = self.model.logits(weights, result.hidden[jnp.arange(len(tokens)), counts - 1], self.kernels)
            return result.caches, logits[:, : self.target_vocab_size]

        def draft(caches: Caches, token: Array, offset: Array) -> tuple[Caches, Array]:
            return feed(caches, token[:, None], jnp.ones_like(token), offset)

        # The pages before the prompt's last token may be shared with other requests.
        counts = jnp.clip(rows.lengths - rows.settings.prompt_length + 1, 1, self.first_width)
        recent = rows.tokens_at(rows.next_positions(self.first_width) - counts[:, None])
        caches, logits = feed(state, recent, counts, 0)
        first, logits, cursor = choose_within_grammar(choose, rows.cursor, logits, 0)
        later, caches = draft_chain(draft, caches, first, range(1, depth), choose, cursor)
        assert later.logits is not None
        tokens = jnp.concatenate([first[:, None], later.tokens], axis=1)
        return Drafts(tokens, jnp.concatenate([logits[:, None], later.logits], axis=1)), caches
