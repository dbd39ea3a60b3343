"""Exact min-p, top-k and top-p, without sorting the vocabulary.

Each filter is a threshold on the logits, called its floor, and keeps the tokens at or above it. Tokens with equal
logits are therefore kept or removed together. The tokens that top-p keeps are called the nucleus.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxspec.sampling.adjust import Logits
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.sums import fixed_point_sum, sums_where

Threshold = Float[Array, "rows width 1"]

# Probabilities are scaled by this and rounded to integers, called shares. A sum of integers does not depend on the
# order of its terms, so the filters give the same result in every batch.
TOTAL_SHARES = 2.0**30


def wants_filtering(rows: Rows) -> Bool[Array, "rows"]:
    s = rows.settings
    return (s.min_p > 0) | (s.top_k > 0) | (s.top_p < 1)


def apply_filters(logits: Logits, rows: Rows) -> Logits:
    """Applies min-p, then top-k, then top-p, and sets the logits of the removed tokens to -inf."""
    s = rows.settings
    top = logits.max(axis=-1, keepdims=True)

    def raise_floor(floor: Threshold, wanted: Array, find: Callable[[], Threshold]) -> Threshold:
        """Raises the floor to `find()` in the rows that want a filter. The search is skipped if none does."""
        found = lax.cond(rows.any(wanted), find, lambda: floor)
        return jnp.where(wanted[:, None, None], jnp.fmax(floor, found), floor)

    def top_p_floor(floor: Threshold) -> Threshold:
        shares = nucleus_shares(logits, top, floor)
        return _highest_threshold(logits, shares, shares_needed(shares.sum(axis=-1, keepdims=True), rows))

    after_min_p = min_p_floor(top, rows)
    after_top_k = raise_floor(after_min_p, s.top_k > 0, lambda: _highest_threshold(logits, 1, s.top_k[:, None, None]))
    after_top_p = raise_floor(after_top_k, s.top_p < 1, lambda: top_p_floor(after_top_k))
    return jnp.where(logits < after_top_p, -jnp.inf, logits)


def min_p_floor(top: Threshold, rows: Rows) -> Threshold:
    """The lowest logit that min-p keeps, given the highest logit."""
    return top + jnp.log(rows.settings.min_p)[:, None, None]


def nucleus_shares(
    logits: Logits, top: Threshold, floor: Threshold, vocab: int | None = None
) -> Int[Array, "rows width vocab"]:
    """Each token's probability as a share. Tokens below `floor` get 0, and a row sums to about `TOTAL_SHARES`.

    If some of the tokens below `floor` are left out, `vocab` must be the size of the whole vocabulary.
    """
    mass = jnp.where(logits >= floor, jnp.exp(logits - top), 0)
    # A rough total is enough, because top-p is measured against the exact sum of the shares.
    rough_total = fixed_point_sum(mass, num_digits=2, vocab=vocab)
    return jnp.round(mass * (TOTAL_SHARES / rough_total)).astype(jnp.int32)


def shares_needed(total: Int[Array, "rows width 1"], rows: Rows) -> Float[Array, "rows width 1"]:
    """The shares that the nucleus must hold. This is at least 1, because a tiny top_p can round to 0."""
    return jnp.maximum(rows.settings.top_p[:, None, None] * total, 1)


def _highest_threshold(logits: Logits, weights: Array | int, needed: Array) -> Threshold:
    """The highest threshold at which the logits at or above it have a total weight of at least `needed`.

    With weights of 1 this is the top-k threshold, and with shares it is the top-p threshold. It is NaN if no threshold
    has that much weight.
    """
    search = functools.partial(_search, logits, weights, needed)
    # A CPU is limited by comparisons, so it makes one in each of 32 passes. A GPU is limited by reading the logits, so
    # it makes 15 in each of 8 passes.
    return lax.platform_dependent(cpu=lambda: search(bits=1), default=lambda: search(bits=4))


def _search(logits: Logits, weights: Array | int, needed: Array, bits: int) -> Threshold:
    """Finds the threshold `bits` bits at a time, from the most significant, with one pass over the logits for each.

    It searches for the threshold's rank, which is its index among all float32 values in ascending order.
    """

    def find_next_bits(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        rank, unit = carry
        candidates = [rank + digit * unit for digit in range(1, 2**bits)]
        totals = sums_where([logits >= _as_float(candidate) for candidate in candidates], weights)
        for candidate, total in zip(candidates, totals, strict=True):
            rank = jnp.where(total >= needed, candidate, rank)
        return (rank, unit >> bits), None

    start = jnp.zeros((*logits.shape[:-1], 1), jnp.uint32), jnp.uint32(1 << (32 - bits))
    return _as_float(lax.scan(find_next_bits, start, length=32 // bits)[0][0])


@jax.jit  # All candidates share one trace.
def _as_float(rank: UInt32[Array, "rows width 1"]) -> Threshold:
    sign = jnp.uint32(1 << 31)
    return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
