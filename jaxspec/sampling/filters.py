"""Exact min-p, top-k and top-p without a sort. Each is a threshold on the logits, so ties survive together."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxspec.sampling.adjust import Logits
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.sums import fixed_point_sum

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
        mass = jnp.where(logits >= floor, jnp.exp(logits - top), 0)
        shares = jnp.round(mass * (WHOLE / fixed_point_sum(mass))).astype(jnp.int32)
        needed = s.top_p[:, None, None] * shares.sum(axis=-1, keepdims=True)
        return _highest_threshold(logits, shares, jnp.maximum(needed, 1))  # top_p may round to 0

    after_min_p = top + jnp.log(s.min_p)[:, None, None]
    after_top_k = raised(after_min_p, s.top_k > 0, lambda: _highest_threshold(logits, 1, s.top_k[:, None, None]))
    after_top_p = raised(after_top_k, s.top_p < 1, lambda: top_p_floor(after_top_k))
    return jnp.where(logits < after_top_p, -jnp.inf, logits)


def _highest_threshold(logits: Logits, weights: Array | int, needed: Array) -> Threshold:
    """The highest float that the logits reach with `needed` of the weight, bit by bit. NaN if none is finite."""
    sign = jnp.uint32(1 << 31)

    def as_float(rank: Array) -> Array:  # maps the integers onto the floats, in order
        return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)

    def try_bit(rank: Array, bit: Array) -> tuple[Array, None]:
        reached = jnp.where(logits >= as_float(rank | bit), weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where(reached >= needed, rank | bit, rank), None

    lowest = jnp.zeros((*logits.shape[:-1], 1), jnp.uint32)
    return as_float(lax.scan(try_bit, lowest, sign >> jnp.arange(32, dtype=jnp.uint32))[0])
