"""The programs for the target and the draft model: a training step, and greedy generation for a batch."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxspec.layers.decoder import DecoderLayer
from jaxspec.layers.linear import rms_norm
from jaxspec.layers.vocabulary import embed
from jaxspec.models.draft_nets import Attend
from jaxspec.models.llama import Llama
from jaxspec.specs.weights import Weights
from jaxspec.training.attention import attend_causally, attention_weights, einsum_float32
from jaxspec.training.optimizer import TrainState, adamw_step
from jaxspec_kernels.linear.reference import matmul

Tokens = Int[Array, "rows width"]


def final_states(config: Llama, weights: Weights, tokens: Tokens, positions: Tokens, attend: Attend) -> Array:
    """The model's layers with the caller's attention, which is faster to train through than the engine's pages."""
    x, rotation = embed(weights, tokens).astype(weights["norm.weight"].dtype), config.rotation(positions)
    for index in range(config.num_layers):
        layer = DecoderLayer(weights, f"layers.{index}", config, "xla")
        x = layer.attending(x, rotation, functools.partial(attend, index))
    return rms_norm(weights, "norm", config.rms_norm_eps)(x)


@functools.partial(jax.jit, static_argnames="config")
def model_step(config: Llama, state: TrainState, windows: Array, rate: Array) -> tuple[TrainState, Array]:
    tokens, labels = windows[:, :-1], windows[:, 1:]
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)

    def loss_of(weights: Weights) -> Array:
        # The embedding stays in float32, because its gradient sums many small terms that bfloat16 would lose.
        cast = {name: x if name == "embed.weight" else x.astype(jnp.bfloat16) for name, x in weights.items()}
        states = final_states(config, cast, tokens, positions, lambda _, q, k, v: attend_causally(q, k, v, positions))
        logits = matmul(states, cast["head.weight"], jnp.float32)
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, config.vocab_size)).mean()

    return adamw_step(state, loss_of, rate)


@functools.partial(jax.jit, static_argnames="config")
def generate_greedily(config: Llama, weights: Weights, source: Tokens, is_given: Bool[Array, "width"]) -> Tokens:
    """Keeps the given columns of `source`, and generates the others. Unlike the engine, it runs without the host."""
    rows, width = source.shape

    def extend(carry: tuple[list, Array], column: tuple[Array, Array, Array]) -> tuple[tuple[list, Array], Array]:
        (cache, predicted), (position, given, keep) = carry, column
        token = jnp.where(keep, given, predicted)

        def attend(layer: int, q: Array, *new: Array) -> Array:
            keys, values = cache[layer] = [
                lax.dynamic_update_slice_in_dim(old, x.swapaxes(1, 2), position, axis=2)
                for old, x in zip(cache[layer], new, strict=True)
            ]
            probabilities = attention_weights(
                einsum_float32("rhd,rhkd->rhk", q[:, 0], keys), jnp.arange(width) <= position, values
            )
            return einsum_float32("rhk,rhkd->rhd", probabilities, values).astype(q.dtype)[:, None]

        final = final_states(config, weights, token[:, None], jnp.full((rows, 1), position), attend)
        return (cache, matmul(final[:, 0], weights["head.weight"], jnp.float32).argmax(axis=-1)), token

    empty_cache = jnp.zeros((rows, config.num_kv_heads, width, config.head_dim), weights["norm.weight"].dtype)
    start = [[empty_cache, empty_cache] for _ in range(config.num_layers)], source[:, 0]
    return lax.scan(extend, start, (jnp.arange(width), source.T, is_given))[1].T
