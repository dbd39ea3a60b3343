"""Shortcuts that avoid the search for a filter's threshold (8 passes over the logits on a GPU, 32 on a CPU).

A token's score is its logit plus its Gumbel noise, and the sampled token is the one with the highest score that the
filters keep. With a small top-k, that token is among the highest logits, and nothing else needs filtering or noise.
Without top-k it is nearly always among the few highest scores, and one pass tells which of those are in the nucleus.

Each shortcut returns the token and whether it was found. If it was not, the caller must search the full vocabulary.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.sampling.adjust import Logits
from jaxspec.sampling.chunks import CHUNK, in_chunks, max_with_id, top_k
from jaxspec.sampling.filters import min_p_floor, nucleus_shares, shares_needed
from jaxspec.sampling.noise import Stream, gumbel
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.sums import sums_where

Chunks = Float[Array, "rows width chunks chunk"]

CANDIDATES = 8  # The chance that none is in the nucleus is at most (1 - top_p) ** CANDIDATES.
MAX_TOP_K = 64
HIGHEST = MAX_TOP_K + 16  # Top-k also keeps the tokens that tie with the last.


def has_small_top_k(rows: Rows) -> Bool[Array, "rows"]:
    s = rows.settings
    return (s.temperature == 0) | ((s.top_k > 0) & (s.top_k <= MAX_TOP_K))


def best_in_top_k(logits: Logits, rows: Rows) -> tuple[Int[Array, "rows width"], Bool[Array, "rows width"]]:
    """For the rows with a small top-k. The temperature must not have been applied."""
    s, (_, width, vocab) = rows.settings, logits.shape
    highest, ids = top_k(logits, HIGHEST, sizes=(CHUNK, 16))
    highest /= jnp.where(s.temperature > 0, s.temperature, 1)[:, None, None]
    top, last = highest[..., :1], jnp.clip(s.top_k - 1, 0, MAX_TOP_K - 1)[:, None, None]
    floor = jnp.fmax(min_p_floor(top, rows), jnp.take_along_axis(highest, last, axis=-1, mode="clip"))
    shares = nucleus_shares(highest, top, floor, vocab)
    above = jnp.where(highest[..., None, :] > highest[..., None], shares[..., None, :], 0).sum(axis=-1)
    inside = (highest >= floor) & _in_nucleus(above, shares.sum(axis=-1, keepdims=True), rows)
    noise = jnp.where(s.temperature[:, None, None] > 0, gumbel(s.key, Stream.TOKEN, rows.next_positions(width), ids), 0)
    _, tokens = max_with_id(jnp.where(inside, highest + noise, -jnp.inf), ids)
    has_all_kept = (highest[..., -1] < floor[..., 0]) | (highest[..., -1] == -jnp.inf)
    return tokens, has_all_kept & has_small_top_k(rows)[:, None]


def best_in_nucleus(
    logits: Logits, scores: Logits, rows: Rows
) -> tuple[Int[Array, "rows width"], Bool[Array, "rows width"]]:
    """For the rows without top-k. The temperature must have been applied."""
    chunks, lowest = in_chunks(scores, CANDIDATES), jnp.array(-jnp.inf, logits.dtype)
    max_scores, max_logits = lax.reduce(  # One reduction finds both maxima in a single pass.
        [chunks, in_chunks(logits, CANDIDATES)], [lowest] * 2, lambda a, b: list(map(lax.max, a, b)), [3]
    )
    top = max_logits.max(axis=-1, keepdims=True)
    floor, ids = min_p_floor(top, rows), _best_ids(chunks, max_scores)
    candidates = jnp.take_along_axis(logits, ids, axis=-1, mode="fill", fill_value=jnp.nan)
    shares = nucleus_shares(logits, top, floor)
    total, *above = sums_where([True, *(logits > candidates[..., i, None] for i in range(CANDIDATES))], shares)
    inside = (candidates >= floor) & _in_nucleus(jnp.concatenate(above, -1), total, rows)
    inside &= rows.settings.top_k[:, None, None] == 0
    return jnp.take_along_axis(ids, inside.argmax(axis=-1, keepdims=True), axis=-1)[..., 0], inside.any(axis=-1)


def _in_nucleus(shares_above: Array, total: Array, rows: Rows) -> Bool[Array, "rows width candidates"]:
    """A token is in the nucleus if the tokens with higher logits do not already add up to top_p."""
    return (shares_above < shares_needed(total, rows)) | (rows.settings.top_p[:, None, None] == 1)


def _best_ids(chunks: Chunks, max_scores: Float[Array, "rows width chunks"]) -> Int[Array, "rows width candidates"]:
    """The ids with the highest scores, best first. Only the chunks with the highest maxima can hold them."""
    best_chunks = lax.top_k(max_scores, CANDIDATES)[1]
    values = jnp.take_along_axis(chunks, best_chunks[..., None], axis=-2, mode="clip")
    which, offset = jnp.divmod(lax.top_k(values.reshape(*max_scores.shape[:-1], -1), CANDIDATES)[1], CHUNK)
    return jnp.take_along_axis(best_chunks, which, axis=-1) * CHUNK + offset
