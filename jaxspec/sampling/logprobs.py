"""Log-probabilities of the target. They follow the grammar's mask, and the verifier says what else."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.sampling.chunks import top_k
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.sums import fixed_point_sum
from jaxspec.sampling_params import MAX_LOGPROBS


class Logprobs(NamedTuple):
    """The chosen token's logprob and rank (1 is the most likely), and the most likely ids with their logprobs."""

    chosen: Float[Array, "*tokens"]
    rank: Int[Array, "*tokens"]
    top_ids: Int[Array, "*tokens top"]
    top: Float[Array, "*tokens top"]


@jax.jit  # Several branches call this, and jit lets them share one trace.
def score(
    logits: Float[Array, "*tokens vocab"], tokens: Int[Array, "*tokens"], wants_top: Bool[Array, ""] | None = None
) -> Logprobs:
    """If `wants_top` is false, the most likely ids are not searched for, and are meaningless."""
    highest = logits.max(axis=-1, keepdims=True)
    return _describe(logits, tokens, highest + jnp.log(fixed_point_sum(jnp.exp(logits - highest))), wants_top)


def score_by_segment(logits: Float[Array, "segments width vocab"], tokens: Int[Array, "segments width"]) -> Logprobs:
    """Like `score`, and much faster on a CPU, where a segment's logits stay in the cache for every pass over them.

    A float sum is enough here. Its order follows the segment's shape, which is the same in every batch.
    """

    def score_segment(logits: Array, tokens: Array) -> Logprobs:
        logits = lax.optimization_barrier(logits)  # Without this, XLA copies the segment once for each pass.
        highest = logits.max(axis=-1, keepdims=True)
        return _describe(logits, tokens, highest + jnp.log(jnp.exp(logits - highest).sum(axis=-1, keepdims=True)))

    return lax.map(lambda segment: score_segment(*segment), (logits, tokens))


def score_if_wanted(logits: Float[Array, "rows width vocab"], tokens: Int[Array, "rows width"], rows: Rows) -> Logprobs:
    wants_any, wants_top = (rows.any(rows.settings.num_logprobs >= count) for count in (0, 1))
    return lax.cond(wants_any, lambda: score(logits, tokens, wants_top), lambda: unscored(logits))


def unscored(logits: Float[Array, "*tokens vocab"]) -> Logprobs:
    """Zeros in the shapes that `score` returns, for a branch in which no request wants logprobs."""
    *tokens, vocab = logits.shape
    top = [*tokens, min(MAX_LOGPROBS, vocab)]
    return Logprobs(*map(jnp.zeros, (tokens, tokens, top, top), (logits.dtype, int, jnp.int32, logits.dtype)))


def _describe(logits: Array, tokens: Array, log_total: Array, wants_top: Array | None = None) -> Logprobs:
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")
    num_higher = (logits > chosen).sum(axis=-1, dtype=jnp.float32)  # It is exact, and a CPU adds floats faster.
    blank = unscored(logits)
    search = functools.partial(top_k, logits, blank.top.shape[-1])
    top, top_ids = search() if wants_top is None else lax.cond(wants_top, search, lambda: (blank.top, blank.top_ids))
    return Logprobs((chosen - log_total)[..., 0], 1 + num_higher.astype(int), top_ids, top - log_total)
