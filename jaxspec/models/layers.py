"""The layers of a Llama-style decoder. Each wraps the arrays that it finds under its name in `weights`.

Under `shard_map` a layer finds arrays smaller than its config says, and so knows to join its results with the others'.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxspec.models.config import ModelConfig
from jaxspec.models.shards import AXIS
from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import KVPages, Segments, paged_attention
from jaxspec_kernels.linear import Norm, Projection, linear
from jaxspec_kernels.qkv import Rotation, project_and_write, split_heads

Weights = dict[str, Array]
Hidden = Float[Array, "segments width hidden"]
Flat = Float[Array, "tokens hidden"]  # the segments' tokens end to end, then padding

nnx.register_data_type(Norm)


class Linear(nnx.Module):
    def __init__(self, weights: Weights, name: str, kernels: Kernels) -> None:
        scale, bias = weights.get(f"{name}.scale"), weights.get(f"{name}.bias")
        self.projection = nnx.data(Projection(weights[f"{name}.weight"], scale, bias))
        self.kernels = kernels

    def __call__(self, x: Float[Array, "*tokens inputs"], **fused: Any) -> Float[Array, "*tokens outputs"]:
        return linear(x, self.projection, kernels=self.kernels, **fused)


class LMHead(Linear):
    def logits(self, x: Float[Array, "*tokens inputs"], norm: Norm | None, vocab: int) -> Float[Array, "*tokens vocab"]:
        logits = self(x, norm=norm, dtype=jnp.float32)
        return lax.all_gather(logits, AXIS, axis=x.ndim - 1, tiled=True) if logits.shape[-1] < vocab else logits


def rms_norm(weights: Weights, name: str, config: ModelConfig) -> Norm:
    return Norm(weights[f"{name}.weight"], config.rms_norm_eps)


class Block(nnx.Module):
    """A layer but for its attention, which differs between the cache, training and the heads."""

    def __init__(self, weights: Weights, name: str, config: ModelConfig, kernels: Kernels) -> None:
        self.shards = config.intermediate_size // weights[f"{name}.mlp.down.weight"].shape[1]
        self.kv_heads, self.kernels = config.num_kv_heads // self.shards, kernels
        has_norm = f"{name}.attention_norm.weight" in weights  # EAGLE's first layer has none
        self.attention_norm = rms_norm(weights, f"{name}.attention_norm", config) if has_norm else None
        self.qkv = Linear(weights, f"{name}.attention.qkv", kernels)
        self.q_norm, self.k_norm = (
            rms_norm(weights, f"{name}.attention.{part}_norm", config) if config.qk_norm else None for part in "qk"
        )
        self.out = Linear(weights, f"{name}.attention.out", kernels)
        self.mlp_norm = rms_norm(weights, f"{name}.mlp_norm", config)
        self.gate_up = Linear(weights, f"{name}.mlp.gate_up", kernels)
        self.down = Linear(weights, f"{name}.mlp.down", kernels)

    @property
    def head_norms(self) -> tuple[Norm, Norm] | None:
        return None if self.q_norm is None or self.k_norm is None else (self.q_norm, self.k_norm)

    def project(self, x: Array, rotation: Rotation, *, is_normed: bool = False) -> tuple[Array, Array, Array]:
        """Queries, keys and values, each `[*tokens, heads, dim]`."""
        projected = self.qkv(x, norm=None if is_normed else self.attention_norm)
        return split_heads(projected, self.kv_heads, self.head_norms, rotation)

    def keys_and_values(self, normed: Array, rotation: Rotation) -> tuple[Array, Array]:
        queries = len(self.qkv.projection.weight) - 4 * self.kv_heads * rotation.cos.shape[-1]
        return split_heads(self.qkv(normed, skip=queries), self.kv_heads, self.head_norms, rotation)[1:]

    def finish(
        self, x: Float[Array, "*tokens hidden"], attended: Float[Array, "*tokens heads dim"]
    ) -> Float[Array, "*tokens hidden"]:
        x = self._add(x, self.out, attended.reshape(*x.shape[:-1], -1))
        return self._add(x, self.down, self.gate_up(x, norm=self.mlp_norm, gated=True))

    def _add(self, residual: Array, layer: Linear, x: Array) -> Array:
        if self.shards == 1:
            return layer(x, residual=residual)
        # Each shard has only its part of the product, and the bias and the residual must count once.
        bias = layer.projection.bias
        y = lax.psum(linear(x, layer.projection._replace(bias=None), kernels=self.kernels), AXIS)
        return residual + (y if bias is None else y + bias)


class DecoderLayer(Block):
    @functools.partial(jax.jit, static_argnames="width")  # traced and lowered once for all layers
    def __call__(
        self, x: Flat, pages: KVPages, segments: Segments, width: int, rotation: Rotation, places: Int[Array, "tokens"]
    ) -> tuple[Flat, KVPages]:
        assert self.attention_norm is not None
        q, pages = project_and_write(
            x, self.qkv.projection, self.attention_norm, self.head_norms, rotation, pages, places, kernels=self.kernels
        )
        return self.finish(x, paged_attention(q, pages, segments, width, kernels=self.kernels)), pages
