"""The decoder-only transformer that serves as target and as draft model."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.models.config import ModelConfig
from jaxspec.models.layers import DecoderLayer, Flat, Hidden, LMHead, Weights, rms_norm
from jaxspec.models.rope import rotation_at
from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import Segments, empty_pages
from jaxspec_kernels.linear import as_tokens

Cache = tuple[Array, ...]  # one array of pages per layer


class Transformer(nnx.Module):
    """Built inside a trace, around weights that crossed the jit boundary as plain arrays."""

    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels) -> None:
        self.config, self.kernels = config, kernels
        self.embed = nnx.Param(weights["embed.weight"])
        self.layers = nnx.List(
            [DecoderLayer(weights, f"layers.{i}", config, kernels) for i in range(config.num_layers)]
        )
        self.norm = rms_norm(weights, "norm", config)
        self.head = LMHead(weights, "head" if "head.weight" in weights else "embed", kernels)

    def __call__(self, tokens: Int[Array, "segments width"], cache: Cache, segments: Segments) -> tuple[Hidden, Cache]:
        """Writes the tokens' keys and values to the cache, and returns their final states."""
        hidden, _, cache = self.with_features(tokens, cache, segments, taps=())
        return hidden, cache

    def with_features(
        self, tokens: Int[Array, "segments width"], cache: Cache, segments: Segments, taps: tuple[int, ...]
    ) -> tuple[Hidden, Float[Array, "segments width tapped"], Cache]:
        """Also returns, side by side, the states that enter the layers in `taps`; past the last, the normed final."""
        width = tokens.shape[1]

        def flat(values: Array, padding: int = 0) -> Array:
            return as_tokens(values, 2, self.kernels, padding)

        def by_segment(x: Flat) -> Array:
            return x[: tokens.size].reshape(*tokens.shape, x.shape[-1])

        x = jnp.take(self.embed[...], flat(tokens), axis=0, mode="clip")
        rotation = rotation_at(flat(segments.positions(width)), self.config)
        places = flat(segments.places(width, cache[0]), padding=cache[0].size // self.config.head_dim)
        states, written = [], []
        for layer, pages in zip(self.layers, cache, strict=True):
            states.append(x)
            x, pages = layer(x, pages, segments, width, rotation, places)
            written.append(pages)
        states.append(self.norm(x))
        features = jnp.concatenate([states[tap] for tap in taps] or [x[:, :0]], axis=-1)
        return by_segment(x), by_segment(features), tuple(written)

    def logits(self, hidden: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens vocab"]:
        return self.head.logits(hidden, self.norm, self.config.vocab_size)


def empty_cache(config: ModelConfig, num_pages: int, page_size: int, dtype: DTypeLike) -> Cache:
    return tuple(
        empty_pages(num_pages, config.num_kv_heads, page_size, config.head_dim, dtype) for _ in range(config.num_layers)
    )
