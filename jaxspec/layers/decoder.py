"""A decoder layer: attention, then an MLP."""

import functools
from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import Array

from jaxspec.layers.attention import Attention, WriteIndices, attention_projections, qk_norm_weights
from jaxspec.layers.config import DecoderConfig
from jaxspec.layers.mlp import MLP, mlp_projections, real_rows
from jaxspec.specs.token_batch import Flat, Wanted
from jaxspec.specs.weights import Weights, WeightSpec
from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import KVPages, Segments, apply_gate
from jaxspec_kernels.qkv import Rotation


def decoder_layer_weights(
    layer: str, published_layer: str, config: DecoderConfig, *, qkv_inputs: int | None = None, has_norm: bool = True
) -> list[WeightSpec]:
    """Random weights are drawn in this order, so changing it would change the text for a seed."""
    hidden, norm_weight = config.hidden_size, config.norm_weight
    return [
        *([norm_weight(f"{layer}.attention_norm", f"{published_layer}.input_layernorm", hidden)] if has_norm else []),
        norm_weight(f"{layer}.mlp_norm", f"{published_layer}.post_attention_layernorm", hidden),
        *attention_projections(layer, published_layer, config, qkv_inputs or hidden),
        *mlp_projections(layer, published_layer, config),
        *qk_norm_weights(layer, published_layer, config),
    ]


class DecoderLayer(nnx.Module):
    def __init__(self, weights: Weights, layer: str, config: DecoderConfig, kernels: Kernels) -> None:
        self.attention = Attention(weights, layer, config, kernels)
        self.mlp = MLP(weights, layer, config, kernels)

    def attending(self, x: Array, rotation: Rotation, attend: Callable[[Array, Array, Array], Array]) -> Array:
        """The whole layer, with the caller's attention over its queries, keys and values."""
        q, k, v, gate = self.attention.heads(x, rotation)
        return self.project_out_and_mlp(x, apply_gate(attend(q, k, v), gate))

    def project_out_and_mlp(self, residual: Array, attended: Array) -> Array:
        """The rest of the layer, for a caller that has computed the attention itself."""
        return self.mlp(self.attention.project_out(residual, attended))


def decoder_layer(weights: Weights, layer: str, config: DecoderConfig, kernels: Kernels) -> Callable:
    """The layer with paged attention, as a function. All equal layers are built, traced and lowered only once."""
    own = {name.replace(layer, "layer", 1): array for name, array in weights.items() if name.startswith(f"{layer}.")}
    return functools.partial(_run_layer, own, config, kernels)


@functools.partial(jax.jit, static_argnames=("config", "kernels", "width"))
def _run_layer(
    weights: Weights,
    config: DecoderConfig,
    kernels: Kernels,
    x: Flat,
    pages: KVPages,
    segments: Segments,
    width: int,
    rotation: Rotation,
    write_indices: WriteIndices,
    wanted: Wanted | None = None,
) -> tuple[Flat, KVPages]:
    layer = DecoderLayer(weights, "layer", config, kernels)
    attended, pages = layer.attention.attend(x, pages, segments, width, rotation, write_indices)
    if wanted is not None and config.experts is None:  # Experts may have a loop, which a `cond` must not contain.
        return wanted.map(layer.project_out_and_mlp, x, attended), pages
    return layer.mlp(layer.attention.project_out(x, attended), real_rows(segments, width, len(x))), pages
