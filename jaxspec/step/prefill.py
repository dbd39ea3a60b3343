"""Chunks of several prompts in one pass. A row whose prompt ends here gets its first token."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxspec.models.heads import Features
from jaxspec.models.layers import Hidden
from jaxspec.models.transformer import Transformer
from jaxspec.sampling import logprobs
from jaxspec.sampling.rows import Rows, Slots
from jaxspec.sampling.verifiers import Drafts, Verifier
from jaxspec.step.advance import advance
from jaxspec.step.state import Emitted, Models, Plan, Setup, State
from jaxspec_kernels.attention import Segments

SCORED_SEGMENTS = 16  # prompt logprobs take up to this many segments' logits at a time


class PrefillPlan(NamedTuple):
    plan: Plan
    rows: Int[Array, "segments"]
    starts: Int[Array, "segments"]
    counts: Int[Array, "segments"]
    final_tokens: Int[Array, "rows"]  # where each prompt's last token is among all segments' tokens, or -1

    def segments(self, counts: Int[Array, "segments"]) -> Segments:
        return Segments(self.plan.page_table, self.rows, self.starts, counts)


def prefill(
    setup: Setup, width: int, models: Models, state: State, chunks: PrefillPlan
) -> tuple[State, Emitted, Hidden, Features]:
    target = Transformer(setup.target, models.target, setup.kernels)
    rows = chunks.plan.rows(setup, state.slots)
    segments = chunks.segments(chunks.counts)
    tokens = rows.select(segments.rows).tokens_at(segments.positions(width))
    hidden, features, cache = target.with_features(tokens, state.cache, segments, setup.taps)

    ending = _only(rows, chunks.final_tokens >= 0)
    logits = target.logits(hidden.reshape(-1, 1, hidden.shape[-1])[chunks.final_tokens])
    no_drafts = Drafts(jnp.zeros((len(logits), 0), jnp.int32))
    slots, emitted = advance(ending, logits, no_drafts, Verifier().verify(logits, no_drafts, ending))
    return State(slots, cache, state.drafter), emitted, hidden, features


def score_prompts(setup: Setup, models: Models, slots: Slots, chunks: PrefillPlan, hidden: Hidden) -> logprobs.Logprobs:
    """The logprob of the token after each of a prefill's tokens. A program of its own, since few requests ask."""
    target = Transformer(setup.target, models.target, setup.kernels)
    owners = chunks.plan.rows(setup, slots).select(chunks.rows)
    pairs = hidden, owners.tokens_at(chunks.segments(chunks.counts).positions(hidden.shape[1]) + 1)
    size = max(size for size in range(1, SCORED_SEGMENTS + 1) if len(hidden) % size == 0)
    groups = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), pairs)  # by hand, as kernels have no `vmap`
    scores = lax.map(lambda group: logprobs.score(target.logits(group[0]), group[1]), groups)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), scores)


def prefill_drafter(setup: Setup, models: Models, state: State, chunks: PrefillPlan, features: Features) -> State:
    """A program of its own, so that requests which will never draft can be left out of it."""
    assert setup.drafter is not None
    rows = chunks.plan.rows(setup, state.slots)
    # When catching up, the host knows only a bound on each length.
    segments = chunks.segments(jnp.clip(rows.lengths[chunks.rows] - chunks.starts, 0, chunks.counts))
    return state._replace(drafter=setup.drafter.prefill(models.drafter, state.drafter, rows, segments, features))


def _only(rows: Rows, chosen: Bool[Array, "rows"]) -> Rows:
    return replace(rows, slots=jnp.where(chosen, rows.slots, len(rows.table.lengths)))
