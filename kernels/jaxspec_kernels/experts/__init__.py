"""A mixture of experts: each token goes through a few of many gated MLPs, and their outputs are summed.

No token is dropped, however many choose one expert. Here `x` and the logits may have more rows than there are routes.
Those rows are the kernels' padding and have no output. Slicing them off first would take a kernel.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxspec_kernels import Kernels, linear
from jaxspec_kernels.experts import reference
from jaxspec_kernels.experts.operands import (
    EXPERTS_PER_BLOCK,
    GROUP_THREADS,
    WARP_THREADS,
    Chosen,
    Experts,
    Routes,
    Rule,
    route,
)
from jaxspec_kernels.experts.reference import PairOutputs, Tokens, scratch_bytes
from jaxspec_kernels.experts.tiles import group_into_tiles
from jaxspec_kernels.linear import Gate, Norm, Packing, Projection, Scaling

__all__ = [
    "Experts",
    "Routes",
    "Rule",
    "mix",
    "norm_and_logits",
    "route",
    "route_and_mix",
    "scratch_bytes",
    "sum_shares",
    "why_unsupported",
]

MIN_TILE, MAX_TILE = 8, 64  # A tile of the kernel has a multiple of the first, up to the second.
MAX_SMALL_BATCH = 32  # Up to this many tokens use the kernels of `router.py` and `whole_batch.py`.

Rows = Float[Array, "rows hidden"]
Logits = Float[Array, "rows experts"]


def why_unsupported(shape: tuple[int, ...], scaling: Scaling | None, num_experts: int) -> str | None:
    """Why the kernel cannot multiply by the experts of a stacked matrix of this shape, or None if it can."""
    if scaling is not None and not isinstance(scaling, Packing):
        scaling = (scaling[0] // num_experts, *scaling[1:])
    return linear.why_unsupported((shape[0] // num_experts, shape[1]), scaling)


def norm_and_logits(x: Rows, norm: Norm, projection: Projection, *, kernels: Kernels) -> tuple[Rows, Logits]:
    """Returns `norm(x)`, and the router's projection of that in float32."""
    count, hidden = projection.shape
    if kernels == "xla" or len(x) > MAX_SMALL_BATCH or count % EXPERTS_PER_BLOCK or hidden < GROUP_THREADS:
        return (x := norm(x)), linear.linear(x, projection, kernels="xla", dtype=jnp.float32)
    from jaxspec_kernels.experts import router  # needs a newer JAX than the reference does

    return router.norm_and_logits(x, norm, projection, interpret=kernels == "interpret")


def route_and_mix(
    x: Rows,
    experts: Experts,
    logits: Logits,
    is_real: Bool[Array, "tokens"],
    rule: Rule,
    *,
    kernels: Kernels,
    fp8_input: bool,
    gated: Gate = "silu",
) -> Tokens:
    """`mix` with the routes that `route` gives, in fewer kernels."""
    tokens, count, interpret = len(is_real), experts.num_experts, kernels == "interpret"
    mix_by = functools.partial(mix, x, experts, kernels=kernels, fp8_input=fp8_input, gated=gated)
    if not _uses_kernels(experts, kernels) or tokens > MAX_SMALL_BATCH or count % WARP_THREADS:
        return mix_by(route(logits[:tokens], is_real, rule.chosen, renormalize=rule.renormalizes))
    from jaxspec_kernels.experts import router, whole_batch  # need a newer JAX than the reference does

    flags = is_real.astype(jnp.int32)
    if tokens > 1:
        return mix_by(router.route(logits, flags, rule=rule, interpret=interpret))
    inner, routes = whole_batch.route_and_gate_up(
        _one_tile(x, tokens), experts.gate_up, logits, flags, rule=rule, gated=gated, interpret=interpret
    )
    outputs = whole_batch.down(inner, experts.down, routes.experts, num_experts=count, interpret=interpret)
    return sum_shares(outputs, routes, count)


def mix(
    x: Rows, experts: Experts, routes: Routes, *, kernels: Kernels, fp8_input: bool, gated: Gate = "silu"
) -> Tokens:
    """Padding gets zeros. As in `linear`, the few tokens of a kernel's tile are not rounded for `fp8_input`."""
    chosen = routes.experts
    if _uses_kernels(experts, kernels):
        in_kernels = _as_whole_batch if len(chosen) <= MAX_SMALL_BATCH else _in_sorted_tiles
        outputs = in_kernels(x, experts, chosen, gated, interpret=kernels == "interpret")
    else:
        outputs = reference.pair_outputs(x[: len(chosen)], experts, chosen, fp8_input=fp8_input, gated=gated)
    return sum_shares(outputs, routes, experts.num_experts)


def sum_shares(outputs: PairOutputs, routes: Routes, num_experts: int) -> Tokens:
    """Written as additions, the sum joins the kernel that adds the residual. XLA would give a reduction its own."""
    weighted = jnp.where(
        routes.experts[..., None] < num_experts, outputs.astype(jnp.float32) * routes.shares[..., None], 0
    )
    return functools.reduce(jnp.add, jnp.unstack(weighted, axis=1)).astype(outputs.dtype)


def _uses_kernels(experts: Experts, kernels: Kernels) -> bool:
    return kernels != "xla" and not any(why_unsupported(x.shape, x.scaling, experts.num_experts) for x in experts)


def _one_tile(x: Rows, tokens: int) -> Array:
    return linear.as_tokens(x[: tokens + -tokens % MIN_TILE], 1, "pallas")


def _as_whole_batch(x: Rows, experts: Experts, chosen: Chosen, gated: Gate, *, interpret: bool) -> PairOutputs:
    from jaxspec_kernels.experts import whole_batch  # needs a newer JAX than the reference does

    options = {"num_experts": experts.num_experts, "interpret": interpret}
    inner = whole_batch.gate_up(_one_tile(x, len(chosen)), experts.gate_up, chosen, gated=gated, **options)
    return whole_batch.down(inner, experts.down, chosen, **options)


def _in_sorted_tiles(x: Rows, experts: Experts, chosen: Chosen, gated: Gate, *, interpret: bool) -> PairOutputs:
    from jaxspec_kernels.experts import hopper  # needs a newer JAX than the reference does

    count = experts.num_experts
    # With room for twice an expert's mean share, most experts need one tile and are read once.
    tiles = group_into_tiles(chosen, count, min(MAX_TILE, MIN_TILE * -(-2 * chosen.size // (count * MIN_TILE))))
    project = functools.partial(hopper.grouped_linear, num_experts=count, interpret=interpret)
    inner = project(x[tiles.tokens.reshape(-1)], experts.gate_up, tiles.experts, gated=gated)
    return jnp.take(project(inner, experts.down, tiles.experts, gated=False), tiles.rows, axis=0, mode="clip")
