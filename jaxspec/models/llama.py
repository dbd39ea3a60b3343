"""The Llama family: dense decoders with grouped-query attention and a SwiGLU MLP.

Mistral, Qwen2, Qwen3 and SmolLM2 belong to it. They differ only in biases, in norms on queries and keys, in sliding
windows, and in the defaults of their configs.
"""

from dataclasses import dataclass, replace

from jaxtyping import Array, Float, Int

from jaxspec import checks
from jaxspec.layers.attention import addresses
from jaxspec.layers.config import DecoderConfig
from jaxspec.layers.decoder import decoder_layer, decoder_layer_weights
from jaxspec.layers.linear import norm_weight
from jaxspec.layers.vocabulary import embed, lm_logits, with_embedding_and_lm_head
from jaxspec.models.base import ForwardPass, Model
from jaxspec.models.draft_config import MtpConfig
from jaxspec.models.published import MAX_LAYERS, Json, flag, head_sizes, parse_rope, size, sliding_layers_in
from jaxspec.specs.caches import Caches, CacheSpec
from jaxspec.specs.token_batch import TokenBatch
from jaxspec.specs.weights import Weights, WeightSpec
from jaxspec_kernels import Kernels

ARCHITECTURES = {  # by `model_type`
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# What transformers assumes for a missing key. A key that is present and null does not get these.
_COMMON_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, Json] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}


@dataclass(frozen=True)
class Llama(DecoderConfig):
    """Implements `Model`."""

    @property
    def architecture(self) -> str:
        plain = "mistral" if self.sliding_layers else "llama"
        return ARCHITECTURES["qwen3" if self.qk_norm else "qwen2" if self.qkv_bias and not self.out_bias else plain]

    @property
    def vision(self) -> None:
        return None

    def text_only(self) -> Model:
        return self

    def decoder_config(self) -> DecoderConfig:
        return self.plain_layers()

    def mtp_head(self) -> MtpConfig | None:
        return None

    def weights(self) -> tuple[WeightSpec, ...]:
        specs = [norm_weight("norm", "model.norm", self.hidden_size)]
        for index in range(self.num_layers):
            specs += decoder_layer_weights(f"layers.{index}", f"model.layers.{index}", self.of_layer(index))
        return with_embedding_and_lm_head(self, specs)

    def caches(self) -> tuple[CacheSpec, ...]:
        return tuple(self.of_layer(index).attention_cache for index in range(self.num_layers))

    def embed(self, weights: Weights, tokens: Int[Array, "tokens"]) -> Float[Array, "tokens hidden"]:
        return embed(weights, tokens)

    def forward(
        self, weights: Weights, caches: Caches, batch: TokenBatch, kernels: Kernels, taps: tuple[int, ...] = ()
    ) -> ForwardPass:
        x = self.embed(weights, batch.flatten(batch.tokens, kernels))
        rotation = self.rotation(batch.flatten(batch.positions, kernels))
        states, updated, by_window = [], [], {}
        for index, pages in enumerate(caches):
            states.append(x)
            config = self.of_layer(index)
            if (window := config.sliding_window) not in by_window:
                by_window[window] = addresses(batch, pages, window, kernels)
            segments, write_indices = by_window[window]
            layer = decoder_layer(weights, f"layers.{index}", config, kernels)
            is_last = index == self.num_layers - 1 and self.num_layers not in taps
            x, pages = layer(
                x, pages, segments, batch.width, rotation, write_indices, batch.wanted if is_last else None
            )
            updated.append(pages)
        return ForwardPass.from_states(batch, [*states, x], self.norm(weights, "norm"), taps, updated)

    def logits(
        self, weights: Weights, hidden: Float[Array, "*tokens hidden"], kernels: Kernels
    ) -> Float[Array, "*tokens vocab"]:
        return lm_logits(weights, hidden, self.norm(weights, "norm"), self.vocab_size, kernels)


def parse(raw: Json, model_type: str) -> Llama:
    """Reads a published config.json, and refuses any option that `Llama` would compute wrongly."""
    raw = _COMMON_DEFAULTS | _DEFAULTS[model_type] | raw
    checks.choice("hidden_act", raw["hidden_act"], ["silu", "swish"])
    num_heads, num_kv_heads, head_dim = head_sizes(raw)
    rope = parse_rope(raw)
    attention_bias = model_type in ("llama", "qwen3") and flag(raw, "attention_bias")
    model = Llama(
        vocab_size=size(raw, "vocab_size"),
        hidden_size=size(raw, "hidden_size"),
        intermediate_size=size(raw, "intermediate_size"),
        num_layers=checks.integer("num_hidden_layers", raw.get("num_hidden_layers"), 1, MAX_LAYERS),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_positions=rope.max_positions,
        rms_norm_eps=checks.number("rms_norm_eps", raw["rms_norm_eps"], 0, 1, exclude_low=True),
        rope_theta=rope.theta,
        rope_scaling=rope.scaling,
        tie_embeddings=flag(raw, "tie_word_embeddings"),
        qk_norm=model_type == "qwen3",
        qkv_bias=attention_bias or model_type == "qwen2",
        out_bias=attention_bias,
        mlp_bias=model_type == "llama" and flag(raw, "mlp_bias"),
    )
    sliding = _sliding_layers(raw, model_type, model.num_layers)
    if sliding and (window := size(raw, "sliding_window")) < model.max_positions:
        return replace(model, sliding_layers=sliding, sliding_window=window)
    return model


def _sliding_layers(raw: Json, model_type: str, num_layers: int) -> tuple[int, ...]:
    """The layers that use `sliding_window`. Many configs have the key although no layer does."""
    listed = sliding_layers_in(raw, num_layers)
    if model_type == "llama" or raw["sliding_window"] is None:
        return ()
    if model_type != "mistral" and not flag(raw, "use_sliding_window"):
        return ()
    if listed is not None:
        return listed
    first = 0 if model_type == "mistral" else checks.integer("max_window_layers", raw["max_window_layers"])
    return tuple(range(max(first, 0), num_layers))
