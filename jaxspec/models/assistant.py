"""Gemma 4's assistant: a draft network of a few narrow layers that read the target's caches and have none."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxspec import checks
from jaxspec.layers.linear import Linear, linear_weights
from jaxspec.layers.sandwich import SandwichLayer, scaled
from jaxspec.layers.sandwich_config import SandwichConfig, sandwich_weights
from jaxspec.layers.vocabulary import embed, lm_head_weight, lm_logits
from jaxspec.models import gemma4
from jaxspec.models.base import Model
from jaxspec.models.draft_config import DraftNetConfig
from jaxspec.models.published import Json, flag, size, text_config_of
from jaxspec.specs.caches import CacheSpec, PagedKV
from jaxspec.specs.token_batch import Flat
from jaxspec.specs.weights import Source, Weights, WeightSpec, stored_as
from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import Segments
from jaxspec_kernels.linear import as_tokens

MODEL_TYPE = "gemma4_assistant"
UNLIKELY = -1e4  # the logit of a token outside the chosen clusters; finite, since a grammar may allow only such tokens


@dataclass(frozen=True, kw_only=True)
class AssistantConfig(DraftNetConfig, SandwichConfig):
    method: Literal["assistant"] = "assistant"
    has_lm_head: bool = True
    has_fc: bool = False
    # If set, the vocabulary is divided into clusters, and drafts come from the likeliest few.
    num_clusters: int = 0
    chosen_clusters: int = 0

    def ignores_tensor(self, name: str) -> bool:
        """It embeds tokens as the target does, so it needs only one of its two tables."""
        return name == ("lm_head.weight" if self.tie_embeddings else "embed_tokens.weight")

    def caches(self) -> tuple[CacheSpec, ...]:
        return ()

    def weights(self) -> tuple[WeightSpec, ...]:
        hidden = self.hidden_size
        specs = [*self.layer_weights(), self.lm_head_weight(), self.norm_weight("norm", "norm", hidden)]
        if self.num_clusters:
            order = Source("masked_embedding.token_ordering", (self.vocab_size,))
            specs.append(WeightSpec("clusters.tokens", order.shape, (order,), "range", dtype="int32"))
            specs.append(stored_as("clusters.weight", "masked_embedding.centroids.weight", (self.num_clusters, hidden)))
        return tuple(specs)

    def layer_weights(self) -> list[WeightSpec]:
        """With the projections from and to the target's width, which every pass reads too."""
        return [
            *linear_weights("narrow", {"pre_projection": self.hidden_size}, 2 * self.target_hidden_size),
            *(spec for index in range(self.num_layers) for spec in sandwich_weights(self, index, f"layers.{index}")),
            *linear_weights("widen", {"post_projection": self.target_hidden_size}, self.hidden_size),
        ]

    def lm_head_weight(self) -> WeightSpec:
        return lm_head_weight("embed_tokens" if self.tie_embeddings else "lm_head", self.vocab_size, self.hidden_size)

    def fusion_weights(self) -> list[WeightSpec]:
        return []

    def borrowed_caches(self, target: Model) -> tuple[int, ...]:
        """The index of the cache that each layer reads: the target's last with the same window."""
        paged = {cache.window: (i, cache) for i, cache in enumerate(target.caches()) if isinstance(cache, PagedKV)}
        indices = []
        for layer in map(self.of_layer, range(self.num_layers)):
            index, cache = paged.get(layer.sliding_window, (0, None))
            if cache is None or (cache.kv_heads, cache.head_dim) != (layer.num_kv_heads, layer.head_dim):
                kind = f"a window of {layer.sliding_window}" if layer.sliding_window else "no window"
                raise ValueError(
                    f"it reads a cache with {layer.num_kv_heads} KV heads of size {layer.head_dim} and {kind}, "
                    "which the target lacks"
                )
            indices.append(index)
        return tuple(indices)

    def draft(
        self,
        weights: Weights,
        tokens: Int[Array, "rows"],
        states: Float[Array, "rows target_hidden"],
        contexts: list[tuple[Array, Segments]],
        kernels: Kernels,
    ) -> tuple[Float[Array, "rows vocab"], Float[Array, "rows target_hidden"]]:
        """The logits for the token after `tokens`, and the next states.

        `states` are those that gave `tokens`. `contexts` holds each layer's pages, and a segment of one token for each
        row, at the last position that they hold.
        """
        embedded = scaled(embed(weights, tokens), self.target_hidden_size**0.5)
        x = Linear(weights, "narrow", kernels)(as_tokens(jnp.concatenate([embedded, states], axis=-1), 1, kernels))
        for index, (pages, segments) in enumerate(contexts):
            rotation = self.of_layer(index).rotation(as_tokens(segments.starts, 1, kernels))
            x, _ = SandwichLayer(weights, self, index, kernels)(x, pages, segments, 1, rotation)
        x, norm = x[: len(tokens)], self.norm(weights, "norm")
        logits = lm_logits(weights, x, norm, self.vocab_size, kernels)
        if self.num_clusters:
            logits = jnp.where(self._in_likely_clusters(weights, norm(x)), logits, UNLIKELY)
        return logits, Linear(weights, "widen", kernels)(x, norm=norm)

    def _in_likely_clusters(self, weights: Weights, normed: Flat) -> Array:
        _, clusters = lax.top_k(Linear(weights, "clusters", "xla")(normed, dtype=jnp.float32), self.chosen_clusters)
        tokens = weights["clusters.tokens"].reshape(self.num_clusters, -1)[clusters]
        rows = jnp.arange(len(normed))[:, None, None]
        return jnp.zeros((len(normed), self.vocab_size), bool).at[rows, tokens].set(True, mode="drop")


def parse_assistant(raw: Json, target: Model) -> AssistantConfig:
    checks.choice("the model_type of an assistant", raw.get("model_type"), [MODEL_TYPE])
    layers = gemma4.parse_layers(text_config_of(raw))
    if layers.experts is not None:
        raise ValueError("an assistant cannot have enable_moe_block")
    if layers.layer_input_size:
        raise ValueError("an assistant cannot have hidden_size_per_layer_input")
    if layers.borrowing_layers not in (0, layers.num_layers):
        checks.refuse("num_kv_shared_layers", "num_hidden_layers", layers.borrowing_layers)
    fields: Json = vars(layers) | {"borrowing_layers": layers.num_layers, "max_positions": target.max_positions}
    del fields["logit_cap"]  # which transformers does not apply to an assistant
    if flag(raw, "use_ordered_embeddings"):
        count = fields["num_clusters"] = size(raw, "num_centroids", default=2048)
        if layers.vocab_size % count:
            checks.refuse("num_centroids", f"a divisor of vocab_size ({layers.vocab_size})", count)
        chosen = size(raw, "centroid_intermediate_top_k", default=32)
        fields["chosen_clusters"] = checks.integer("centroid_intermediate_top_k", chosen, 1, count)
    return AssistantConfig(**fields, taps=(target.num_layers,), target_hidden_size=size(raw, "backbone_hidden_size"))
