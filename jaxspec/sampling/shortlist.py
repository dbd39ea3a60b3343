"""A shortcut for top-p sampling that avoids the search for its threshold (8 passes on a GPU, 32 on a CPU).

A token's score is its logit plus its Gumbel noise, and the sampled token is the one with the highest score in the
nucleus. That token is nearly always among the few highest scores of the whole vocabulary. One pass over the logits is
enough to tell which of those few candidates are in the nucleus.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.sampling.adjust import Logits
from jaxspec.sampling.chunks import CHUNK, in_chunks
from jaxspec.sampling.filters import min_p_floor, nucleus_shares, shares_needed
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.sums import sums_where

Chunks = Float[Array, "rows width chunks chunk"]

CANDIDATES = 8  # The chance that none is in the nucleus is at most (1 - top_p) ** CANDIDATES.


def best_in_nucleus(
    logits: Logits, scores: Logits, rows: Rows
) -> tuple[Int[Array, "rows width"], Bool[Array, "rows width"]]:
    """Returns the token with the highest score among those that min-p and top-p keep, and whether it was found.

    Where it was not found, the token is meaningless and the caller must search the full vocabulary.
    """
    chunks, lowest = in_chunks(scores, CANDIDATES), jnp.array(-jnp.inf, logits.dtype)
    max_scores, max_logits = lax.reduce(  # One reduction finds both maxima in a single pass.
        [chunks, in_chunks(logits, CANDIDATES)], [lowest] * 2, lambda a, b: list(map(lax.max, a, b)), [3]
    )
    top = max_logits.max(axis=-1, keepdims=True)
    floor, ids = min_p_floor(top, rows), _best_ids(chunks, max_scores)
    candidates = jnp.take_along_axis(logits, ids, axis=-1, mode="fill", fill_value=jnp.nan)
    shares = nucleus_shares(logits, top, floor)
    # A candidate is in the nucleus if the tokens with higher logits do not already add up to top_p.
    total, *above = sums_where([True, *(logits > candidates[..., i, None] for i in range(CANDIDATES))], shares)
    keeps_all = rows.settings.top_p[:, None, None] == 1
    inside = (candidates >= floor) & ((jnp.concatenate(above, -1) < shares_needed(total, rows)) | keeps_all)
    return jnp.take_along_axis(ids, inside.argmax(axis=-1, keepdims=True), axis=-1)[..., 0], inside.any(axis=-1)


def _best_ids(chunks: Chunks, max_scores: Float[Array, "rows width chunks"]) -> Int[Array, "rows width candidates"]:
    """The ids with the highest scores, best first. Only the chunks with the highest maxima can hold them."""
    best_chunks = lax.top_k(max_scores, CANDIDATES)[1]
    values = jnp.take_along_axis(chunks, best_chunks[..., None], axis=-2, mode="clip")
    which, offset = jnp.divmod(lax.top_k(values.reshape(*max_scores.shape[:-1], -1), CANDIDATES)[1], CHUNK)
    return jnp.take_along_axis(best_chunks, which, axis=-1) * CHUNK + offset
