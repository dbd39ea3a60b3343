"""Grouped-query attention with RoPE, with the norm before it and the residual connection round it."""

from dataclasses import replace

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxspec.layers.config import DecoderConfig
from jaxspec.layers.linear import BY_INPUT, BY_OUTPUT, Linear, ResidualLinear, linear_weights
from jaxspec.specs.token_batch import Flat, TokenBatch, pack_tokens, unpack_tokens
from jaxspec.specs.weights import Weights, WeightSpec, stored_as
from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import KVPages, Segments, paged_attention
from jaxspec_kernels.linear import Norm
from jaxspec_kernels.qkv import PLAIN_VALUES, Heads, Rotation, Values, project_and_write, split_heads

WriteIndices = Int[Array, "tokens"]


def attention_projections(
    layer: str, published_layer: str, config: DecoderConfig, inputs: int, projected: str = "qkv"
) -> list[WeightSpec]:
    """`projected` says which of queries, keys and values the layer has."""
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    name, module = f"{layer}.attention", f"{published_layer}.self_attn"
    qkv = {f"{module}.{part}_proj": queries * (1 + config.has_gate) if part == "q" else keys for part in projected}
    out = {f"{module}.o_proj": config.hidden_size}
    sinks = stored_as(f"{name}.sinks", f"{module}.sinks", (config.num_heads,), "zeros")
    return [
        *linear_weights(f"{name}.qkv", qkv, inputs, bias=config.qkv_bias, shard_axis=BY_OUTPUT),
        *linear_weights(f"{name}.out", out, queries, bias=config.out_bias, shard_axis=BY_INPUT, init="residual"),
        *([replace(sinks, shard_axis=0)] if config.has_sinks else []),
    ]


def qk_norm_weights(layer: str, published_layer: str, config: DecoderConfig) -> list[WeightSpec]:
    return [
        config.norm_weight(f"{layer}.attention.{norm}", f"{published_layer}.self_attn.{norm}", config.head_dim)
        for norm in (("q_norm", "k_norm") if config.qk_norm else ())
    ]


def write_indices_of(batch: TokenBatch, pages: KVPages, kernels: Kernels) -> WriteIndices:
    """Where each flattened token's key goes in the pages. Padding points past their end, so it is not written."""
    indices = batch.segments.write_indices(batch.width, pages)
    return batch.flatten(indices, kernels, padding=pages.size // pages.shape[-1])


def addresses(batch: TokenBatch, pages: KVPages, window: int | None, kernels: Kernels) -> tuple[Segments, WriteIndices]:
    """Where a layer with this window finds its context, and where it writes the batch's keys."""
    if window is not None and batch.window_table is not None:
        batch = replace(batch, segments=batch.segments._replace(page_table=batch.window_table))
    return batch.segments, write_indices_of(batch, pages, kernels)


class Attention(nnx.Module):
    """Paged attention. Draft networks and training run their own attention between `heads` and `project_out`.

    `config` is that of one layer, from `DecoderConfig.of_layer`.
    """

    def __init__(
        self, weights: Weights, layer: str, config: DecoderConfig, kernels: Kernels, values: Values = PLAIN_VALUES
    ) -> None:
        has_norm = f"{layer}.attention_norm.weight" in weights  # not in EAGLE's layer 0
        self.norm = config.norm(weights, f"{layer}.attention_norm") if has_norm else None
        self.qkv = Linear(weights, f"{layer}.attention.qkv", kernels, config.fp8.activations)
        self.q_norm, self.k_norm = (
            config.norm(weights, f"{layer}.attention.{part}_norm") if config.qk_norm else None for part in "qk"
        )
        attended = config.num_heads * config.head_dim
        self.out = ResidualLinear(weights, f"{layer}.attention.out", attended, kernels, config.fp8.activations)
        self.kv_heads, self.head_dim, self.kernels = config.num_kv_heads // self.out.shards, config.head_dim, kernels
        self.has_gate, self.window, self.scale = config.has_gate, config.sliding_window, config.score_scale
        self.sinks = nnx.data(weights[f"{layer}.attention.sinks"]) if config.has_sinks else None
        self.values = values

    def attend(
        self, x: Flat, pages: KVPages, segments: Segments, width: int, rotation: Rotation, write_indices: WriteIndices
    ) -> tuple[Float[Array, "tokens heads dim"], KVPages]:
        """Everything before the output projection."""
        assert self.norm is not None
        operands = x, self.qkv.projection, self.norm, self._qk_norms, rotation, pages, write_indices
        q, gate, pages = project_and_write(
            *operands, has_gate=self.has_gate, values=self.values, fp8_input=self.qkv.fp8_input, kernels=self.kernels
        )
        q, gate = jax.tree.map(lambda each: unpack_tokens(each, segments, width, self.kernels), (q, gate))
        attended = paged_attention(
            q,
            pages,
            segments,
            width,
            gate=gate,
            window=self.window,
            scale=self.scale,
            sinks=self.sinks,
            kernels=self.kernels,
        )
        return pack_tokens(attended, segments, width, len(x)), pages

    def heads(self, x: Array, rotation: Rotation, *, is_normed: bool = False) -> Heads:
        return self._split(self.qkv(x, norm=None if is_normed else self.norm), rotation)

    def keys_and_values(self, normed: Array, rotation: Rotation) -> tuple[Array, Array]:
        query_rows = len(self.qkv.projection.weight) - 2 * self.kv_heads * self.head_dim
        return self._split(self.qkv(normed, skip=query_rows), rotation)[1:3]

    def project_out(
        self, residual: Float[Array, "*tokens hidden"], attended: Float[Array, "*tokens heads dim"]
    ) -> Float[Array, "*tokens hidden"]:
        return self.out.add_to(residual, attended.reshape(*residual.shape[:-1], -1))

    def _split(self, projected: Array, rotation: Rotation) -> Heads:
        vectors = projected.reshape(*projected.shape[:-1], -1, self.head_dim)
        return split_heads(vectors, self.kv_heads, self._qk_norms, rotation, has_gate=self.has_gate)

    @property
    def _qk_norms(self) -> tuple[Norm, Norm] | None:
        return None if self.q_norm is None or self.k_norm is None else (self.q_norm, self.k_norm)
