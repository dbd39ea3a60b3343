"""The router of a small batch in Mosaic GPU: its logits with the norm before them, and its choice of experts.

In XLA these take a sort and several small kernels, which together last about as long as reading a token's experts.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxspec_kernels import mosaic
from jaxspec_kernels.experts.operands import EXPERTS_PER_BLOCK, GROUP_THREADS, WARP_THREADS, Routes, Rule
from jaxspec_kernels.linear import Norm, Projection
from jaxspec_kernels.mosaic import Ref

Choice = tuple[Array, Array]  # an expert and its share, as scalars

# Every warp holds the whole vector, so a reduction needs neither shared memory nor a barrier.
_WARP_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((WARP_THREADS,), (1,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)
_LOWEST = jnp.iinfo(jnp.int32).min


@mosaic.lowered_once
def norm_and_logits(
    x: Float[Array, "tokens hidden"], norm: Norm, router: Projection, *, interpret: bool
) -> tuple[Float[Array, "tokens hidden"], Float[Array, "tokens experts"]]:
    """A block takes one token and a few experts. The projections' loop would keep only a few multiprocessors busy."""
    (tokens, hidden), num_experts = x.shape, len(router.weight)
    # The threads must share a vector evenly. So a remainder is read as the last 128 features, some of them repeated.
    remainder = hidden % GROUP_THREADS
    pieces = [pl.ds(0, hidden - remainder)] + [pl.ds(hidden - GROUP_THREADS, GROUP_THREADS)] * (remainder > 0)
    layouts = [plgpu.Layout.WG_STRIDED((each.size,), math.gcd(each.size // GROUP_THREADS, 4)) for each in pieces]

    def load(ref: Ref) -> list[Array]:
        return [
            plgpu.load(ref.at[piece], layout=layout, optimized=False).astype(jnp.float32)
            for piece, layout in zip(pieces, layouts, strict=True)
        ]

    def dot(a: list[Array], b: list[Array]) -> Array:
        total = (a[0] * b[0]).sum()
        if remainder:
            place = plgpu.broadcasted_iota(jnp.int32, (GROUP_THREADS,), 0, layout=layouts[1])
            total += jnp.where(place >= GROUP_THREADS - remainder, a[1] * b[1], 0).sum()
        return total

    def rounded(values: Array) -> Array:
        return values.astype(x.dtype).astype(jnp.float32)

    def with_gain(values: Array, gain: Array) -> Array:
        return rounded(values * (1 + gain) if norm.adds_one else rounded(values) * gain)  # as `Norm` rounds

    def score_block(x_ref: Ref, norm: Norm, router: Projection, normed_ref: Ref, logits_ref: Ref) -> None:
        token, first = lax.axis_index("token"), lax.axis_index("experts") * EXPERTS_PER_BLOCK
        mosaic.start_next_kernel(interpret)
        gains, rows = load(norm.gain), [load(router.weight.at[first + i]) for i in range(EXPERTS_PER_BLOCK)]
        biases = [0.0 if router.bias is None else router.bias[first + i].astype(jnp.float32) for i in range(len(rows))]
        mosaic.await_inputs(interpret)
        values = load(x_ref.at[token])
        factor = lax.rsqrt(dot(values, values) / hidden + norm.eps)
        normed = [with_gain(each * factor, gain) for each, gain in zip(values, gains, strict=True)]
        for i, (row, bias) in enumerate(zip(rows, biases, strict=True)):
            logits_ref[token, first + i] = dot(normed, row) + bias

        @pl.when(first == 0)
        def _() -> None:
            for piece, each in zip(pieces, normed, strict=True):
                normed_ref[token, piece] = each.astype(x.dtype)

    grid = {"token": tokens, "experts": num_experts // EXPERTS_PER_BLOCK}
    out_type = [jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct((tokens, num_experts), jnp.float32)]
    return tuple(mosaic.kernel(score_block, "router_logits", grid, interpret, out_type=out_type)(x, norm, router))


@mosaic.lowered_once
def route(
    logits: Float[Array, "rows experts"], is_real: Int[Array, "tokens"], *, rule: Rule, interpret: bool
) -> Routes:
    """`operands.route` for the first rows of the logits. A block takes one token."""

    def route_block(logits_ref: Ref, real_ref: Ref, *routes: Ref) -> None:
        token = lax.axis_index("token")
        mosaic.start_next_kernel(interpret)
        mosaic.await_inputs(interpret)
        for place, choice in enumerate(choose(logits_ref, real_ref, token, rule)):
            store_choice(routes, token, place, choice)

    grid, out_type = {"token": len(is_real)}, routes_type(len(is_real), rule)
    return Routes(*mosaic.kernel(route_block, "route", grid, interpret, out_type=out_type)(logits, is_real))


def choose(logits_ref: Ref, real_ref: Ref, token: Array | int, rule: Rule) -> list[Choice]:
    """Takes a token's highest logit, again and again. Of equal logits it takes the first, as `lax.top_k` does."""
    logits, is_real = plgpu.load(logits_ref.at[token], layout=_WARP_LAYOUT, optimized=False), real_ref[token] != 0
    # A warp finds the maximum of integers in one instruction. Integers also give a NaN a place in the order.
    keys = _flip_negative(lax.bitcast_convert_type(logits, jnp.int32))
    negated_index = -plgpu.broadcasted_iota(jnp.int32, logits.shape, 0, layout=_WARP_LAYOUT)
    experts, highest = [], []
    for _ in range(rule.chosen):
        key = keys.max()
        best = jnp.where(keys == key, negated_index, _LOWEST).max()
        # The scalar must come last. Otherwise Mosaic takes the result for unsigned, which the interpreter does not.
        keys = jnp.where(negated_index != best, keys, _LOWEST)
        experts.append(jnp.where(is_real, -best, len(logits)))
        highest.append(lax.bitcast_convert_type(_flip_negative(key), jnp.float32))
    weights = [jnp.exp(logit - highest[0]) for logit in highest]
    total = sum(weights) if rule.renormalizes else jnp.exp(logits - highest[0]).sum()
    return [(expert, weight / total) for expert, weight in zip(experts, weights, strict=True)]


def routes_type(tokens: int, rule: Rule) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((tokens, rule.chosen), dtype) for dtype in (jnp.int32, jnp.float32)]


def store_choice(routes: Sequence[Ref], token: Array | int, place: Array | int, choice: Choice) -> None:
    for ref, value in zip(routes, choice, strict=True):
        ref[token, place] = value


def _flip_negative(bits: Array) -> Array:
    """Turns the bits of floats into integers in the same order, and back."""
    return jnp.where(bits < 0, bits ^ ~_LOWEST, bits)
