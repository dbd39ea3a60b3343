"""The decoder-only transformer that serves as target and as draft model."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.models.config import ModelConfig
from jaxspec.models.layers import DecoderLayer, Hidden, RMSNorm, Weights
from jaxspec.models.rope import Rotation
from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import Segments, empty_pages
from jaxspec_kernels.linear import linear

Cache = tuple[Array, ...]  # one array of pages per layer


class Transformer(nnx.Module):
    """Built inside a trace, around weights that crossed the jit boundary as plain arrays."""

    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels) -> None:
        self.config = config
        self.embed = nnx.Param(weights["embed.weight"])
        self.layers = nnx.List(
            [DecoderLayer(weights, f"layers.{i}", config, kernels) for i in range(config.num_layers)]
        )
        self.norm = RMSNorm(weights, "norm", config.rms_norm_eps)
        self.head = self.embed if config.tie_embeddings else nnx.Param(weights["head.weight"])

    def __call__(self, tokens: Int[Array, "segments width"], cache: Cache, segments: Segments) -> tuple[Hidden, Cache]:
        """Writes the tokens' keys and values to the cache, and returns their final, normed states."""
        hidden, _, cache = self.with_features(tokens, cache, segments, taps=())
        return hidden, cache

    def with_features(
        self, tokens: Int[Array, "segments width"], cache: Cache, segments: Segments, taps: tuple[int, ...]
    ) -> tuple[Hidden, Float[Array, "segments width tapped"], Cache]:
        """Also returns, side by side, the states that enter the layers in `taps`; past the last, the final one."""
        x = jnp.take(self.embed[...], tokens, axis=0, mode="clip")
        rotation = Rotation.at(segments.positions(tokens.shape[1]), self.config)
        states, written = [], []
        for layer, pages in zip(self.layers, cache, strict=True):
            states.append(x)
            x, pages = layer(x, pages, segments, rotation)
            written.append(pages)
        states.append(self.norm(x))
        return states[-1], jnp.concatenate([states[tap] for tap in taps] or [x[..., :0]], axis=-1), tuple(written)

    def logits(self, hidden: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens vocab"]:
        return linear(hidden, self.head[...], jnp.float32)


def empty_cache(config: ModelConfig, num_pages: int, page_size: int, dtype: DTypeLike) -> Cache:
    return tuple(
        empty_pages(num_pages, config.num_kv_heads, page_size, config.head_dim, dtype) for _ in range(config.num_layers)
    )
