"""Log-probabilities of the target, after the grammar's mask and before penalties, temperature and filters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxspec.sampling.chunks import CHUNK, in_chunks
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.sums import fixed_point_sum
from jaxspec.sampling_params import MAX_LOGPROBS


class Logprobs(NamedTuple):
    """The chosen token's logprob and rank (1 is the most likely), and the most likely ids with their logprobs."""

    chosen: Float[Array, "*tokens"]
    rank: Int[Array, "*tokens"]
    top_ids: Int[Array, "*tokens top"]
    top: Float[Array, "*tokens top"]


@jax.jit  # Several branches call this or ask for its shapes, and jit lets them share one trace.
def score(logits: Float[Array, "*tokens vocab"], tokens: Int[Array, "*tokens"]) -> Logprobs:
    highest = logits.max(axis=-1, keepdims=True)
    log_total = highest + jnp.log(fixed_point_sum(jnp.exp(logits - highest)))
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")
    top, top_ids = _top_k(logits, min(MAX_LOGPROBS, logits.shape[-1]))
    return Logprobs((chosen - log_total)[..., 0], 1 + (logits > chosen).sum(axis=-1), top_ids, top - log_total)


def score_if_wanted(logits: Float[Array, "rows width vocab"], tokens: Int[Array, "rows width"], rows: Rows) -> Logprobs:
    return lax.cond(rows.any(rows.settings.wants_logprobs), lambda: score(logits, tokens), lambda: unscored(logits))


def unscored(logits: Float[Array, "*tokens vocab"]) -> Logprobs:
    """Zeros in the shapes that `score` returns, for a branch in which no request wants logprobs."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(score, logits, jax.ShapeDtypeStruct(logits.shape[:-1], "int32")))


def _top_k(logits: Array, k: int) -> tuple[Array, Array]:
    """The k highest logits and their ids. Only the k chunks with the highest maxima can hold them."""
    chunks = in_chunks(logits)
    _, best = lax.top_k(chunks.max(axis=-1), min(k, chunks.shape[-2]))
    top, index = lax.top_k(jnp.take_along_axis(chunks, best[..., None], axis=-2).reshape(*logits.shape[:-1], -1), k)
    return top, jnp.take_along_axis(best, index // CHUNK, axis=-1) * CHUNK + index % CHUNK
