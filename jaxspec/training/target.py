"""A model's pass over whole sequences, without a cache."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxspec.models.config import ModelConfig
from jaxspec.models.heads import Attend, Ids
from jaxspec.models.layers import Hidden, Weights
from jaxspec.models.rope import rotation_at
from jaxspec.models.transformer import Transformer
from jaxspec.training.attention import attend_causally


def hidden_states(config: ModelConfig, weights: Weights, tokens: Ids, positions: Ids, attend: Attend) -> list[Hidden]:
    """The state that enters each layer, then the final, normed one."""
    model, rotation = Transformer(config, weights, "xla"), rotation_at(positions, config)
    x, states = jnp.take(weights["embed.weight"], tokens, axis=0, mode="clip").astype(weights["norm.weight"].dtype), []
    for index, layer in enumerate(model.layers):
        states.append(x)
        x = layer.finish(x, attend(index, *layer.project(x, rotation)))
    return [*states, model.norm(x)]


@functools.partial(jax.jit, static_argnames=("config", "taps"))
def tapped_states(
    config: ModelConfig, taps: tuple[int, ...], weights: Weights, tokens: Ids, positions: Ids
) -> Float[Array, "rows width states"]:
    """All that training needs of the target: the taps side by side, then the final state, which gives the labels."""
    states = hidden_states(config, weights, tokens, positions, lambda _, q, k, v: attend_causally(q, k, v, positions))
    return jnp.concatenate([states[tap] for tap in (*taps, -1)], axis=-1)
