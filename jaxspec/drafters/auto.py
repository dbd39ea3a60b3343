"""Takes each draft from its best source: a head or draft model, a lookup, or the row's grammar."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.config import SpeculativeConfig
from jaxspec.drafters import chances
from jaxspec.drafters.base import Choose, Drafter, DrafterState, Pass
from jaxspec.drafters.guided import repair_with_hints
from jaxspec.drafters.lookup import SIBLING_TOKENS, SIBLINGS, Found, look_up
from jaxspec.drafters.needs import DrafterNeeds
from jaxspec.models.base import Network
from jaxspec.sampling.rows import NO_TOKEN, Rows
from jaxspec.sampling.verifiers import Drafts, count_leading
from jaxspec.specs.caches import ArraySpec
from jaxspec.specs.draft_sources import DraftSource
from jaxspec.specs.token_batch import Features
from jaxspec.specs.weights import Weights, WeightSpec
from jaxspec_kernels.attention import Segments

DEFAULT_LEARNED_TOKENS = 3  # for a drafter that needs a pass for each


class AutoState(NamedTuple):
    learned: DrafterState
    shifts: Any  # [slots]: as in `matching.expected_in_prediction`


class Rated(NamedTuple):
    tokens: Int[Array, "rows drafts"]
    sources: Int[Array, "rows drafts"]
    log_odds: Array


@dataclass(frozen=True)
class AutoDrafter(Drafter):
    learned: Drafter | None
    learned_tokens: int  # the most drafts that `learned` makes in a round
    store_tokens: int

    @classmethod
    def around(cls, learned: Drafter | None, options: SpeculativeConfig) -> Drafter:
        if learned is None:
            return cls(None, 0, options.store_tokens or 0)
        limit = learned.needs.max_depth
        tokens = options.num_learned_tokens or limit or DEFAULT_LEARNED_TOKENS
        if limit is not None and tokens > limit:
            raise ValueError(f"num_learned_tokens is {tokens}, but this head drafts at most {limit}")
        return cls(learned, tokens, options.store_tokens or 0)

    @property
    def needs(self) -> DrafterNeeds:
        needs = DrafterNeeds() if self.learned is None else self.learned.needs
        return replace(
            needs,
            max_depth=None,
            reads_predictions=True,
            store_tokens=self.store_tokens,
            searches=self.learned_tokens + 1,
            searched_tokens=max(self.store_tokens, SIBLINGS * SIBLING_TOKENS),
            rates_drafts=True,
            rereads_round=needs.has_cache and not needs.observes_every_step,
        )

    @property
    def network(self) -> Network | None:
        return None if self.learned is None else self.learned.network

    def state_arrays(self, page_size: int) -> AutoState:
        learned = () if self.learned is None else self.learned.state_arrays(page_size)
        return AutoState(learned, ArraySpec("slot", (), dtype="int32"))

    def borrow(self, own: Weights, target: Weights) -> Weights:
        return own if self.learned is None else self.learned.borrow(own, target)

    @property
    def fp8_copies(self) -> tuple[WeightSpec, ...]:
        return () if self.learned is None else self.learned.fp8_copies

    def passes(self, depth: int) -> list[Pass]:
        return [] if self.learned is None else self.learned.passes(min(depth, self.learned_tokens))

    def prefill(
        self, weights: Weights, state: AutoState, rows: Rows, segments: Segments, features: Features
    ) -> AutoState:
        if self.learned is None:
            return state
        return state._replace(learned=self.learned.prefill(weights, state.learned, rows, segments, features))

    def observe(
        self, weights: Weights, state: AutoState, rows: Rows, segments: Segments, features: Features
    ) -> AutoState:
        if self.learned is None:
            return state
        return state._replace(learned=self.learned.observe(weights, state.learned, rows, segments, features))

    def propose(
        self, weights: Weights, state: AutoState, rows: Rows, usable: Int[Array, "rows"], depth: int, choose: Choose
    ) -> tuple[Drafts, AutoState]:
        count, learned_state = min(depth, self.learned_tokens), state.learned
        learned = Drafts(jnp.zeros((len(usable), 0), jnp.int32), jnp.zeros((len(usable), 0, 1)))
        if self.learned is not None:
            drafter, room = self.learned.sharing_rounds_of(depth), jnp.minimum(usable, count)
            learned, learned_state = drafter.propose(weights, state.learned, rows, room, count, choose)
        found, shifts = look_up(rows, learned.tokens, depth, state.shifts)
        drafts = _join(_rate(rows, learned), found)
        if rows.cursor is not None:
            tokens = repair_with_hints(rows.cursor, drafts.tokens)
            hints = Rated(tokens, jnp.full_like(tokens, DraftSource.GRAMMAR), _log_odds_of_hints(rows, depth))
            drafts = _where(tokens == drafts.tokens, drafts, hints)
        proposal = Drafts(drafts.tokens, sources=drafts.sources, log_odds=drafts.log_odds)
        return proposal, AutoState(learned_state, shifts)


def _rate(rows: Rows, learned: Drafts) -> Rated:
    assert learned.logits is not None
    logits, count = learned.logits.astype(jnp.float32), learned.tokens.shape[1]
    confidence = jax.nn.softmax(logits).max(axis=-1)
    is_forced = jnp.isnan(confidence)  # `choose_within_grammar` sets all the logits of a forced draft to -inf
    log_odds = chances.learned_log_odds(confidence) + rows.trust_in(DraftSource.LEARNED)
    sources = jnp.where(is_forced, DraftSource.GRAMMAR, DraftSource.LEARNED)
    return Rated(learned.tokens, sources, jnp.where(is_forced, _log_odds_of_hints(rows, count), log_odds))


def _log_odds_of_hints(rows: Rows, count: int) -> Array:
    return jnp.repeat(chances.HINT_LOG_ODDS + rows.trust_in(DraftSource.GRAMMAR), count, axis=1)


def _join(learned: Rated, found: Found) -> Rated:
    """The learned drafts, up to the first that a likelier lookup contradicts. That lookup then gives the rest."""
    count, offsets = learned.tokens.shape[1], jnp.arange(found.tokens.shape[2])
    rival, rival_log_odds = jnp.diagonal(found.tokens, axis1=1, axis2=2)[:, :count], found.log_odds[:, :count]
    agrees = (rival == learned.tokens) & (found.matched[:, :count] > 0)
    kept = count_leading(agrees | (rival_log_odds <= learned.log_odds + chances.REPLACEMENT_MARGIN))[:, None]
    learned = learned._replace(
        log_odds=jnp.where(agrees, jnp.logaddexp(learned.log_odds, rival_log_odds), learned.log_odds)
    )

    tokens, matched, source, log_odds = (each[jnp.arange(len(kept))[:, None], kept] for each in found)
    end = count_leading((tokens[:, 0] != NO_TOKEN) | (offsets < kept))[:, None]
    longer = matched + jnp.maximum(offsets - kept, 0)  # each accepted draft adds to the match
    looked_up = Rated(
        jnp.where((matched > 0) & (offsets < end), tokens[:, 0], NO_TOKEN),
        jnp.repeat(source, len(offsets), axis=1),
        log_odds + chances.lookup_log_odds(source, longer) - chances.lookup_log_odds(source, matched),
    )
    padded = jax.tree.map(lambda each: jnp.pad(each, [(0, 0), (0, len(offsets) - count)]), learned)
    return _where(offsets < kept, padded, looked_up)


def _where(condition: Array, first: Rated, second: Rated) -> Rated:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)
