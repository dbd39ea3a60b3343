"""A router that scores each expert with a sigmoid, and lets a token choose from only its best groups of experts."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxspec import checks
from jaxspec.layers.config import DecoderConfig, ExpertConfig
from jaxspec.layers.linear import swiglu_weights
from jaxspec.layers.moe import Router, expert_weights, router_weight
from jaxspec.specs.token_batch import Flat
from jaxspec.specs.weights import Source, Weights, WeightSpec
from jaxspec_kernels.experts import Routes


@dataclass(frozen=True)
class GroupRouting:
    """Native checkpoints store these fields, so their names must never change."""

    groups: int  # of consecutive experts
    chosen_groups: int
    scale: float  # multiplies the shares

    def check(self, experts: ExpertConfig) -> None:
        """A group is ranked by its two best experts, and the chosen groups must have enough experts for a token."""
        size, left_over = divmod(experts.count, self.groups)
        if left_over or size < 2:
            checks.refuse("n_group", f"a divisor of the {experts.count} experts that leaves 2 in a group", self.groups)
        checks.integer("topk_group", self.chosen_groups, -(-experts.chosen // size), self.groups)


def grouped_moe_weights(name: str, module: str, config: DecoderConfig) -> list[WeightSpec]:
    """The bias stays in float32, since bfloat16 would round away the differences that decide between experts."""
    assert config.experts is not None
    bias = Source(f"{module}.gate.e_score_correction_bias", (config.experts.count,))
    shared = config.experts.shared_width
    return [
        router_weight(name, f"{module}.gate", config),
        WeightSpec(f"{name}.router.choice_bias", bias.shape, (bias,), "zeros", dtype="float32"),
        *expert_weights(name, module, config),
        *(swiglu_weights(f"{name}.shared", f"{module}.shared_experts", config.hidden_size, shared) if shared else ()),
    ]


class GroupRouter(Router):
    """A bias balances the load: it decides which experts are chosen, but is no part of their shares."""

    def __init__(self, weights: Weights, name: str, sizes: ExpertConfig, routing: GroupRouting) -> None:
        super().__init__(weights, name, sizes)
        self.routing, self.choice_bias = routing, nnx.data(weights[f"{name}.router.choice_bias"])

    def __call__(self, x: Flat, is_real: Bool[Array, "tokens"]) -> Routes:
        scores = jax.nn.sigmoid(self.projection(x, dtype=jnp.float32))
        _, experts = lax.top_k(self._in_best_groups(scores + self.choice_bias), self.sizes.chosen)
        shares = jnp.take_along_axis(scores, experts, axis=-1)
        if self.sizes.renormalizes:
            shares /= shares.sum(axis=-1, keepdims=True) + 1e-20
        return Routes(jnp.where(is_real[:, None], experts, self.sizes.count), shares * self.routing.scale)

    def _in_best_groups(self, scores: Float[Array, "tokens experts"]) -> Float[Array, "tokens experts"]:
        """Gives the experts of all other groups a score of minus infinity."""
        groups, chosen = self.routing.groups, self.routing.chosen_groups
        if chosen == groups:
            return scores
        grouped = scores.reshape(len(scores), groups, -1)
        _, best = lax.top_k(lax.top_k(grouped, 2)[0].sum(axis=-1), chosen)
        is_best = (best[:, None] == jnp.arange(groups)[:, None]).any(axis=-1, keepdims=True)
        return jnp.where(is_best, grouped, -jnp.inf).reshape(scores.shape)
