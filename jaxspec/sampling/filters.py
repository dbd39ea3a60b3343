"""Exact min-p, top-k and top-p without a sort. Each is a threshold on the logits, so ties survive together."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.sampling.adjust import Logits
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.sums import fixed_point_sum, sums_where

Threshold = Float[Array, "rows width 1"]

WHOLE = 2.0**30  # probabilities are summed as integers, whose order does not matter


def wants_filtering(rows: Rows) -> Bool[Array, "rows"]:
    s = rows.settings
    return (s.min_p > 0) | (s.top_k > 0) | (s.top_p < 1)


def apply_filters(logits: Logits, rows: Rows) -> Logits:
    s = rows.settings
    top = logits.max(axis=-1, keepdims=True)

    def raised(floor: Threshold, wanted: Array, find: Callable[[], Threshold]) -> Threshold:
        found = lax.cond(rows.any(wanted), find, lambda: floor)
        return jnp.where(wanted[:, None, None], jnp.fmax(floor, found), floor)

    def top_p_floor(floor: Threshold) -> Threshold:
        shares = nucleus_shares(logits, top, floor)
        return _highest_threshold(logits, shares, shares_needed(shares.sum(axis=-1, keepdims=True), rows))

    after_min_p = min_p_floor(top, rows)
    after_top_k = raised(after_min_p, s.top_k > 0, lambda: _highest_threshold(logits, 1, s.top_k[:, None, None]))
    after_top_p = raised(after_top_k, s.top_p < 1, lambda: top_p_floor(after_top_k))
    return jnp.where(logits < after_top_p, -jnp.inf, logits)


def min_p_floor(top: Threshold, rows: Rows) -> Threshold:
    return top + jnp.log(rows.settings.min_p)[:, None, None]


def nucleus_shares(logits: Logits, top: Threshold, floor: Threshold) -> Int[Array, "rows width vocab"]:
    """The probabilities of the tokens that reach `floor`, as parts of about `WHOLE`."""
    mass = jnp.where(logits >= floor, jnp.exp(logits - top), 0)
    roughly = fixed_point_sum(mass, places=2)  # a share is only ever compared with the shares' own sum
    return jnp.round(mass * (WHOLE / roughly)).astype(jnp.int32)


def shares_needed(total: Int[Array, "rows width 1"], rows: Rows) -> Float[Array, "rows width 1"]:
    return jnp.maximum(rows.settings.top_p[:, None, None] * total, 1)  # top_p may round to 0


def _highest_threshold(logits: Logits, weights: Array | int, needed: Array) -> Threshold:
    """The highest float that the logits reach with `needed` of the weight. NaN if none is finite."""
    search = functools.partial(_search, logits, weights, needed)
    # A pass costs a CPU its comparisons, and a GPU its reading.
    return lax.platform_dependent(cpu=lambda: search(bits=1), default=lambda: search(bits=4))


def _search(logits: Logits, weights: Array | int, needed: Array, bits: int) -> Threshold:
    """Each pass over the logits settles `bits` more of the threshold's bits."""
    sign = jnp.uint32(1 << 31)

    def as_float(rank: Array) -> Array:  # maps the integers onto the floats, in order
        return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)

    def settle(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        rank, unit = carry
        tries = [rank + digit * unit for digit in range(1, 2**bits)]
        for each, reached in zip(tries, sums_where([logits >= as_float(each) for each in tries], weights), strict=True):
            rank = jnp.where(reached >= needed, each, rank)
        return (rank, unit >> bits), None

    start = jnp.zeros((*logits.shape[:-1], 1), jnp.uint32), sign >> (bits - 1)
    return as_float(lax.scan(settle, start, length=32 // bits)[0][0])
