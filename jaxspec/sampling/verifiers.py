"""Verifiers decide how many of a step's drafts are accepted.

A verifier also chooses the drafts from a drafter's logits, because its rule depends on how they were sampled.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.sampling.adjust import Logits
from jaxspec.sampling.chunks import argmax
from jaxspec.sampling.logprobs import Logprobs, score_if_wanted
from jaxspec.sampling.noise import Stream, uniform
from jaxspec.sampling.rows import NO_TOKEN, Rows
from jaxspec.sampling.sampler import Tokens, draw, process, sample, sample_and_score, scale

# A GPU draws this many noise values in the time that one branch takes. Up to this size, drawing noise that may not be
# needed is faster than checking whether it is.
MAX_UNCONDITIONAL_NOISE = 3_000_000


class Drafts(NamedTuple):
    tokens: Int[Array, "rows depth"]  # A row with fewer drafts is padded with NO_TOKEN.
    logits: Float[Array, "rows depth ids"] | None = None  # The drafter's logits, if it has any.
    ids: Int[Array, "ids"] | None = None  # The target's id for each logit, if the drafter's vocabulary is reduced.
    # Only from a drafter that rates its drafts: each one's `DraftSource`, and its chance if those before it pass.
    sources: Int[Array, "rows depth"] | None = None
    log_odds: Float[Array, "rows depth"] | None = None
    num_run: Int[Array, "rows"] | None = None  # How many of them the target ran, if a budget left some out.


class Verdict(NamedTuple):
    tokens: Tokens  # The accepted drafts, then the target's own token. Later entries are meaningless.
    accepted: Int[Array, "rows"]
    logprobs: Logprobs


@dataclass(frozen=True)
class Verifier:
    """Coupled verification: a draft is accepted if it equals the token that the target samples at its position.

    The output is therefore the same as without speculation. The drafter samples with the same noise as the target,
    which makes the two more likely to choose the same token.
    """

    samples_drafts: bool = True
    scores_processed: bool = False  # Whether logprobs are taken after penalties, temperature and filters.
    draft_stream = Stream.TOKEN

    def choose_draft(
        self,
        rows: Rows,
        logits: Float[Array, "rows *width ids"],
        offset: Int[Array, ""] | int,
        ids: Int[Array, "ids"] | None = None,
    ) -> Int[Array, "rows *width"]:
        """Chooses drafts from a drafter's logits, and returns them as the target's ids.

        The first logits are for the position `offset` past each row's end.
        """
        if self.samples_drafts:
            wide = logits.reshape(len(logits), -1, logits.shape[-1])

            def drawn() -> Array:
                return draw(scale(wide, rows), rows, self.draft_stream, offset, ids).reshape(logits.shape[:-1])

            def drawn_if_needed() -> Array:
                return lax.cond(rows.any(rows.settings.temperature > 0), drawn, lambda: argmax(logits))

            gpu_choice = drawn if logits.size <= MAX_UNCONDITIONAL_NOISE else drawn_if_needed
            index = lax.platform_dependent(cpu=drawn_if_needed, default=gpu_choice)
        else:
            index = argmax(logits)
        return index if ids is None else ids[index]

    def verify(self, logits: Logits, drafts: Drafts, rows: Rows) -> Verdict:
        if self.scores_processed:
            processed = process(logits, drafts.tokens, rows)
            tokens = draw(processed, rows)
            logprobs = score_if_wanted(processed, tokens, rows)
        else:
            tokens, logprobs = sample_and_score(logits, drafts.tokens, rows)
        return Verdict(tokens, count_leading(tokens[:, :-1] == drafts.tokens), logprobs)


@dataclass(frozen=True)
class RejectionVerifier(Verifier):
    """Classical rejection sampling, where p is the target's distribution and q is the drafter's.

    A draft is accepted with probability min(1, p / q). The output has the target's distribution, but the text for a
    given seed depends on the drafts.
    """

    draft_stream = Stream.DRAFT

    def verify(self, logits: Logits, drafts: Drafts, rows: Rows) -> Verdict:
        depth, vocab = drafts.tokens.shape[1], logits.shape[-1]
        s = rows.settings
        greedy = s.temperature[:, None, None] == 0
        processed = process(logits, drafts.tokens, rows)
        p = jnp.where(greedy, jax.nn.one_hot(argmax(processed), vocab), jax.nn.softmax(processed))
        q = self.draft_distribution(drafts, rows, vocab)

        p_draft, q_draft = (jnp.take_along_axis(x, drafts.tokens[..., None], -1, mode="clip") for x in (p[:, :-1], q))
        coin = uniform(s.key, Stream.ACCEPT, rows.next_positions(depth), jnp.arange(1))
        accepted = count_leading((coin * q_draft < p_draft)[..., 0] & (drafts.tokens != NO_TOKEN))
        # At a position without a draft, such as the last, q is zero. The token there is drawn from p itself.
        own = draw(jnp.log(self.residual(p, jnp.pad(q, [(0, 0), (0, 1), (0, 0)]))), rows)
        return keep_drafts(drafts, accepted, own, processed if self.scores_processed else logits, rows)

    def draft_distribution(self, drafts: Drafts, rows: Rows, vocab: int) -> Float[Array, "rows depth vocab"]:
        """The distribution that the drafts were drawn from. It is one-hot for drafts from an argmax or a lookup."""
        one_hot = jax.nn.one_hot(drafts.tokens, vocab)
        if drafts.logits is None or not self.samples_drafts:
            return one_hot
        ids = jnp.arange(drafts.logits.shape[-1]) if drafts.ids is None else drafts.ids
        q = jnp.zeros_like(one_hot).at[..., ids].set(jax.nn.softmax(scale(drafts.logits, rows)))
        sampled = (rows.settings.temperature[:, None] > 0) & (drafts.tokens != NO_TOKEN) & jnp.isfinite(q.sum(-1))
        return jnp.where(sampled[..., None], q, one_hot)

    def residual(self, p: Logits, q: Logits) -> Logits:
        """The unnormalised distribution from which a rejected draft's replacement is drawn."""
        excess = jnp.maximum(p - q, 0)
        # If p exceeds q nowhere, the two are equal and only rounding rejected the draft.
        return jnp.where(excess.any(axis=-1, keepdims=True), excess, p)


@dataclass(frozen=True)
class SyntheticVerifier(Verifier):
    """Accepts drafts at given rates whether or not they are right. It is for benchmarks, and its text is wrong."""

    def verify(self, logits: Logits, drafts: Drafts, rows: Rows) -> Verdict:
        depth = drafts.tokens.shape[1]
        coin = uniform(rows.settings.key, Stream.ACCEPT, rows.next_positions(1), jnp.arange(1))[..., 0]
        rates = rows.settings.synthetic_rates[:, :depth]
        # Missing drafts become token 0, so that the given rates hold even when a lookup finds nothing.
        # A step with a budget does not run such drafts, and `advance` then keeps none of them.
        filled = Drafts(jnp.maximum(drafts.tokens, 0))
        own = sample(logits, drafts.tokens, rows)
        scored = process(logits, drafts.tokens, rows) if self.scores_processed else logits
        return keep_drafts(filled, count_leading(coin < rates), own, scored, rows)


def count_leading(flags: Bool[Array, "rows flags"]) -> Int[Array, "rows"]:
    """Counts the true flags before the first false one in each row."""
    count = flags.shape[1]
    return jnp.where(flags, count, jnp.arange(count)).min(axis=1, initial=count)


def keep_drafts(drafts: Drafts, accepted: Int[Array, "rows"], own: Tokens, logits: Logits, rows: Rows) -> Verdict:
    """Builds a verdict from each row's first `accepted` drafts, followed by the target's `own` tokens."""
    is_draft = jnp.arange(own.shape[1]) < accepted[:, None]
    tokens = jnp.where(is_draft, jnp.pad(drafts.tokens, [(0, 0), (0, 1)]), own)
    return Verdict(tokens, accepted, score_if_wanted(logits, tokens, rows))
