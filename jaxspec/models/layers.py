"""The layers of a Llama-style decoder. Each wraps the arrays that it finds under its name in `weights`."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxspec.models.config import ModelConfig
from jaxspec.models.rope import Rotation
from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import KVPages, Segments, paged_attention, write_pages
from jaxspec_kernels.linear import linear

Weights = dict[str, Array]
Hidden = Float[Array, "segments width hidden"]


class Linear(nnx.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.bias = nnx.Param(weights[f"{name}.bias"]) if f"{name}.bias" in weights else None

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        y = linear(x, self.weight[...], x.dtype)
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, eps: float) -> None:
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.eps = eps

    def __call__(self, x: Float[Array, "*tokens features"]) -> Float[Array, "*tokens features"]:
        wide = x.astype(jnp.float32)
        normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return normed.astype(x.dtype) * self.weight[...]


class MLP(nnx.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        self.gate_up = Linear(weights, f"{name}.gate_up")
        self.down = Linear(weights, f"{name}.down")

    def __call__(self, x: Hidden) -> Hidden:
        gate, up = jnp.split(self.gate_up(x), 2, axis=-1)
        return self.down(jax.nn.silu(gate) * up)


class Attention(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: ModelConfig) -> None:
        self.config = config
        self.qkv = Linear(weights, f"{name}.qkv")
        self.out = Linear(weights, f"{name}.out")
        if config.qk_norm:
            self.q_norm = RMSNorm(weights, f"{name}.q_norm", config.rms_norm_eps)
            self.k_norm = RMSNorm(weights, f"{name}.k_norm", config.rms_norm_eps)

    def project(self, x: Float[Array, "segments width inputs"], rotation: Rotation) -> tuple[Array, Array, Array]:
        """Queries, keys and values, each `[segments, width, heads, dim]`."""
        config = self.config
        heads = self.qkv(x).reshape(*x.shape[:2], -1, config.head_dim)
        q, k, v = jnp.split(heads, [config.num_heads, config.num_heads + config.num_kv_heads], axis=2)
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return rotation.apply(q), rotation.apply(k), v

    def combine(self, attended: Float[Array, "segments width heads dim"]) -> Hidden:
        return self.out(attended.reshape(*attended.shape[:2], -1))


class DecoderLayer(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: ModelConfig, kernels: Kernels) -> None:
        self.kernels = kernels
        self.attention_norm = RMSNorm(weights, f"{name}.attention_norm", config.rms_norm_eps)
        self.attention = Attention(weights, f"{name}.attention", config)
        self.mlp_norm = RMSNorm(weights, f"{name}.mlp_norm", config.rms_norm_eps)
        self.mlp = MLP(weights, f"{name}.mlp")

    @jax.jit  # traced and lowered once for all layers; XLA inlines the calls
    def __call__(self, x: Hidden, pages: KVPages, segments: Segments, rotation: Rotation) -> tuple[Hidden, KVPages]:
        q, k, v = self.attention.project(self.attention_norm(x), rotation)
        pages = write_pages(pages, k, v, segments)
        x = x + self.attention.combine(paged_attention(q, pages, segments, kernels=self.kernels))
        return x + self.mlp(self.mlp_norm(x)), pages
