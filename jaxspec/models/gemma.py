"""What Gemma 3 and Gemma 4 share: a stack of sandwich layers, most of them sliding, that runs as a text model."""

import re
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.layers.attention import addresses
from jaxspec.layers.config import DecoderConfig
from jaxspec.layers.linear import Linear, linear_weights
from jaxspec.layers.sandwich import SandwichLayer, scaled
from jaxspec.layers.sandwich_config import SandwichConfig, sandwich_weights
from jaxspec.layers.vocabulary import embed, lm_logits, with_embedding_and_lm_head
from jaxspec.models.base import ForwardPass
from jaxspec.specs.caches import Caches, CacheSpec
from jaxspec.specs.token_batch import Flat, TokenBatch
from jaxspec.specs.weights import Weights, WeightSpec, stored_as
from jaxspec_kernels import Kernels

_TEXT_PREFIX = re.compile(r"^language_model\.(?=model\.|lm_head\.)|(?<=^model\.)language_model\.")
_OTHER_MODALITIES = re.compile(r"(model\.)?((vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\.")
_KEYS_AND_VALUES = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


@dataclass(frozen=True, kw_only=True)
class Gemma(SandwichConfig):
    """Implements `Model`, except for `architecture`."""

    logit_cap: float | None = None  # logits are cap * tanh(z / cap)

    @property
    def vision(self) -> None:
        return None

    def text_only(self) -> Any:
        return self

    def decoder_config(self) -> DecoderConfig:
        return self.plain_layers(norms_add_one=False)

    def mtp_head(self) -> None:
        return None

    def standard_name(self, name: str) -> str:
        return _TEXT_PREFIX.sub("", name)

    def ignores_tensor(self, name: str) -> bool:
        """Some files keep the unused keys and values of the layers that borrow a cache."""
        if match := _KEYS_AND_VALUES.match(name):
            return self.borrows_cache(int(match[1])) and int(match[1]) < self.num_layers
        return bool(_OTHER_MODALITIES.match(name)) or super().ignores_tensor(name)

    def weights(self) -> tuple[WeightSpec, ...]:
        specs = [self.norm_weight("norm", "model.norm", self.hidden_size)]
        if width := self.num_layers * self.layer_input_size:
            specs += [
                stored_as("inputs.embed.weight", "model.embed_tokens_per_layer.weight", (self.vocab_size, width)),
                *linear_weights("inputs.project", {"model.per_layer_model_projection": width}, self.hidden_size),
                self.norm_weight("inputs.norm", "model.per_layer_projection_norm", self.layer_input_size),
            ]
        for index in range(self.num_layers):
            specs += sandwich_weights(self, index, f"model.layers.{index}")
        return with_embedding_and_lm_head(self, specs)

    def caches(self) -> tuple[CacheSpec, ...]:
        return tuple(self.of_layer(index).attention_cache for index in range(self.num_layers - self.borrowing_layers))

    def forward(
        self, weights: Weights, caches: Caches, batch: TokenBatch, kernels: Kernels, taps: tuple[int, ...] = ()
    ) -> ForwardPass:
        tokens, positions = batch.flatten(batch.tokens, kernels), batch.flatten(batch.positions, kernels)
        x = scaled(embed(weights, tokens), self.hidden_size**0.5)
        states, updated, by_window = [], list(caches), {}
        latest: dict[int | None, Array] = {}  # by window
        for index, embedded in enumerate(self._layer_inputs(weights, tokens, x, kernels)):
            states.append(x)
            config, layer = self.of_layer(index), SandwichLayer(weights, self, index, kernels)
            if (window := config.sliding_window) not in by_window:
                by_window[window] = config.rotation(positions), *addresses(batch, caches[index], window, kernels)
            rotation, segments, write_indices = by_window[window]
            if self.borrows_cache(index):  # It reads that of the last layer of its kind that has one.
                x, _ = layer(x, latest[window], segments, batch.width, rotation, embedded=embedded)
            else:
                x, updated[index] = layer(x, caches[index], segments, batch.width, rotation, write_indices, embedded)
                latest[window] = updated[index]
        return ForwardPass.from_states(batch, [*states, x], self.norm(weights, "norm"), taps, updated)

    def logits(
        self, weights: Weights, hidden: Float[Array, "*tokens hidden"], kernels: Kernels
    ) -> Float[Array, "*tokens vocab"]:
        logits = lm_logits(weights, hidden, self.norm(weights, "norm"), self.vocab_size, kernels)
        return logits if self.logit_cap is None else self.logit_cap * jnp.tanh(logits / self.logit_cap)

    def _layer_inputs(
        self, weights: Weights, tokens: Int[Array, "tokens"], x: Flat, kernels: Kernels
    ) -> list[Array | None]:
        """Each layer's own embedding of the tokens: a row of a table, plus a projection of the shared embedding."""
        if not self.layer_input_size:
            return [None] * self.num_layers
        shape = len(tokens), self.num_layers, self.layer_input_size
        stored = scaled(jnp.take(weights["inputs.embed.weight"], tokens, axis=0, mode="clip"), shape[-1] ** 0.5)
        projected = Linear(weights, "inputs.project", kernels)(x).reshape(shape) * self.hidden_size**-0.5
        return list(((self.norm(weights, "inputs.norm")(projected) + stored.reshape(shape)) * 0.5**0.5).swapaxes(0, 1))
