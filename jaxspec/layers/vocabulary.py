"""The two ends of a model: the embedding of tokens, and the LM head that gives logits.

Every model uses these names for them, which lets a draft network borrow its target's.
"""

from collections.abc import Iterable
from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxspec.layers.config import DecoderConfig
from jaxspec.layers.linear import BY_OUTPUT, Linear, linear_weights
from jaxspec.specs.sharding import AXIS
from jaxspec.specs.weights import Weights, WeightSpec, stored_as
from jaxspec_kernels import Kernels
from jaxspec_kernels.linear import Norm

EMBEDDING, LM_HEAD, LM_HEAD_SCALE = "embed.weight", "head.weight", "head.scale"


def embedding_weight(published_module: str, vocab: int, hidden: int, tied: WeightSpec | None = None) -> WeightSpec:
    return replace(stored_as(EMBEDDING, f"{published_module}.weight", (vocab, hidden)), tied=tied)


def lm_head_weight(published_module: str, vocab: int, hidden: int) -> WeightSpec:
    return linear_weights("head", {published_module: vocab}, hidden, shard_axis=BY_OUTPUT)[0]


def with_embedding_and_lm_head(config: DecoderConfig, specs: Iterable[WeightSpec]) -> tuple[WeightSpec, ...]:
    """All of a model's weights. Random ones are drawn in this order, so changing it changes the text for a seed."""
    sizes = config.vocab_size, config.hidden_size
    lm_head = lm_head_weight("lm_head", *sizes)
    if config.tie_embeddings:
        return embedding_weight("model.embed_tokens", *sizes, tied=lm_head), *specs
    return embedding_weight("model.embed_tokens", *sizes), *specs, lm_head


def lm_head_arrays(weights: Weights) -> Weights:
    """A model's LM head under its usual names, also where it is tied to the embedding."""
    own = {name: weights[name] for name in (LM_HEAD, LM_HEAD_SCALE) if name in weights}
    return own or {LM_HEAD: weights[EMBEDDING]}


def embed(weights: Weights, tokens: Int[Array, "*tokens"]) -> Float[Array, "*tokens hidden"]:
    return jnp.take(weights[EMBEDDING], tokens, axis=0, mode="clip")


def lm_logits(
    weights: Weights, x: Float[Array, "*tokens hidden"], norm: Norm | None, vocab: int, kernels: Kernels
) -> Float[Array, "*tokens vocab"]:
    logits = Linear(lm_head_arrays(weights), "head", kernels)(x, norm=norm, dtype=jnp.float32)
    return lax.all_gather(logits, AXIS, axis=x.ndim - 1, tiled=True) if logits.shape[-1] < vocab else logits
