"""Runs chunks of several prompts in one pass. A row whose prompt ends in this pass gets its first token.

In a *mixed* step, the first rows are decoding. Each feeds its last token, and gets the next one in the same way.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxspec.drafters.base import RowsWithCaches
from jaxspec.sampling import logprobs
from jaxspec.sampling.verifiers import Drafts, Verifier
from jaxspec.specs.token_batch import Features, Hidden, ImageTokens, TokenBatch, Wanted
from jaxspec.step.images import ImagePlan
from jaxspec.step.state import Emitted, EngineWeights, Plan, State, StepConfig
from jaxspec.step.verify import verify_and_advance
from jaxspec_kernels.attention import Segments, Singles

SCORED_SEGMENTS = 16  # prompt logprobs hold the logits of at most this many segments at a time
MIN_SKIPPING_TOKENS = 1024


class PrefillPlan(NamedTuple):
    """Each chunk is a row of `plan`, and is cut into segments of one width."""

    plan: Plan
    slots: Int[Array, "segments"]
    starts: Int[Array, "segments"]
    counts: Int[Array, "segments"]
    final_tokens: Int[Array, "rows"]  # the index of each prompt's last token among all tokens of the pass, or -1
    scores_prompts: Bool[Array, ""]  # whether `score_prompts` will follow
    images: ImagePlan | None = None
    is_decoding: Bool[Array, "rows"] | None = None  # only in a mixed step

    def rows_and_segments(self, config: StepConfig, state: State) -> tuple[RowsWithCaches, Segments]:
        rows = self.plan.rows(config, state)
        singles = (
            None if self.is_decoding is None else Singles(rows.slots, rows.lengths - 1, self.is_decoding & rows.live)
        )
        return rows, Segments(rows.page_table, self.slots, self.starts, self.counts, singles)


def prefill(
    config: StepConfig, width: int, weights: EngineWeights, state: State, chunks: PrefillPlan
) -> tuple[State, Emitted, Hidden, Features]:
    target, (rows, segments) = config.target, chunks.rows_and_segments(config, state)
    tokens = state.slots.tokens.at[segments.owners(width), segments.positions(width)].get(mode="clip")
    # A large pass skips work for tokens that get no logits. A `cond` must not contain a sum across devices.
    skips = tokens.size >= MIN_SKIPPING_TOKENS and config.mesh is None
    wanted = Wanted(chunks.final_tokens, chunks.scores_prompts) if skips else None
    batch = TokenBatch(tokens, segments, window_table=rows.window_table, wanted=wanted)
    if chunks.images is not None and state.staged_images is not None:
        images = ImageTokens(chunks.images.is_image, batch.unflatten(state.staged_images))
        batch = replace(batch, images=images, rope_shifts=chunks.images.rope_shifts)
    hidden, features, caches, _ = target.forward(weights.target, state.caches, batch, config.kernels, config.needs.taps)

    # Rows whose prompt continues in a later pass become padding, so that they get no token.
    ending = replace(rows, slots=jnp.where(chunks.final_tokens >= 0, rows.slots, len(rows.table.lengths)))
    final_states = hidden.reshape(-1, 1, hidden.shape[-1])[chunks.final_tokens]
    to_logits = functools.partial(target.logits, weights.target, final_states, config.kernels)
    no_logits = functools.partial(jnp.zeros, (len(final_states), 1, target.vocab_size), jnp.float32)
    logits = lax.cond((chunks.final_tokens >= 0).any(), to_logits, no_logits) if skips else to_logits()
    no_drafts = Drafts(jnp.zeros((len(logits), 0), jnp.int32))
    verifier = Verifier(scores_processed=config.verifier.scores_processed)
    state, emitted = verify_and_advance(verifier, state, ending, logits, no_drafts)
    return state._replace(caches=caches), emitted, hidden, features


def score_prompts(
    config: StepConfig, weights: EngineWeights, state: State, chunks: PrefillPlan, hidden: Hidden
) -> logprobs.Logprobs:
    """The logprob of the token after each token of a prefill. It is a separate program, since few requests ask."""
    rows, segments = chunks.rows_and_segments(config, state)
    next_tokens = rows.owners_of(segments).tokens_at(segments.positions(hidden.shape[1]) + 1)

    def score(group: tuple[Array, Array]) -> logprobs.Logprobs:
        logits = config.target.logits(weights.target, group[0], config.kernels)
        return lax.platform_dependent(logits, group[1], cpu=logprobs.score_by_segment, default=logprobs.score)

    # The `batch_size` of `lax.map` would use `vmap`, which the kernels do not support, so we group by reshaping.
    size = max(size for size in range(1, SCORED_SEGMENTS + 1) if len(hidden) % size == 0)
    groups = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), (hidden, next_tokens))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), lax.map(score, groups))


def prefill_drafter(
    config: StepConfig, weights: EngineWeights, state: State, chunks: PrefillPlan, features: Features
) -> State:
    """It is a separate program, so that requests which will never draft can skip it."""
    assert config.drafter is not None
    rows, segments = chunks.rows_and_segments(config, state)
    # When a drafter catches up, the host knows only an upper bound on each length, so cut at the true length.
    counts = jnp.clip(rows.owners_of(segments).lengths - segments.starts, 0, segments.counts)
    segments = segments._replace(counts=counts)
    return state._replace(drafter=config.drafter.prefill(weights.drafter, state.drafter, rows, segments, features))
