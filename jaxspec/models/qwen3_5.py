"""The dense Qwen3.5 family, which Qwen3.6 and Qwen3.8 belong to: most of its layers are recurrent.

The others have gated attention with partial RoPE. Published checkpoints also hold an MTP head and a vision tower.
"""

from dataclasses import dataclass, replace

from jaxtyping import Array, Float

from jaxspec import checks
from jaxspec.layers.attention import write_indices_of
from jaxspec.layers.config import DecoderConfig
from jaxspec.layers.decoder import decoder_layer, decoder_layer_weights
from jaxspec.layers.delta_net import RecurrentLayer, recurrent_layer_weights
from jaxspec.layers.vocabulary import lm_logits, with_embedding_and_lm_head
from jaxspec.models.base import ForwardPass, Model
from jaxspec.models.draft_config import MTP_PREFIX, MtpConfig
from jaxspec.models.published import (
    MAX_LAYERS,
    Json,
    check_fixed,
    flag,
    parse_rope,
    rope_parameters_in,
    size,
    text_config_of,
)
from jaxspec.models.vision import PUBLISHED_PREFIX, VisionTower, embed_and_rotate, parse_tower
from jaxspec.specs.caches import Caches, CacheSpec
from jaxspec.specs.recurrent import DeltaCache
from jaxspec.specs.token_batch import TokenBatch
from jaxspec.specs.weights import Weights, WeightSpec
from jaxspec_kernels import Kernels

ARCHITECTURES = {"qwen3_5": "Qwen3_5ForConditionalGeneration", "qwen3_5_text": "Qwen3_5ForCausalLM"}  # by `model_type`

# What transformers assumes for a missing key.
_DEFAULTS: Json = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
# The values that each option may have, if it is present. Any other would change what the model computes.
_FIXED_OPTIONS: dict[str, list] = {
    "hidden_act": ["silu", "swish"],
    "output_gate_type": ["silu", "swish"],
    "attn_output_gate": [True],
    "mtp_use_dedicated_embeddings": [False],
}


@dataclass(frozen=True, kw_only=True)
class Qwen35(DecoderConfig):
    """Implements `Model`."""

    attention_layers: tuple[int, ...]  # all other layers are recurrent
    recurrent: DeltaCache
    mtp_layers: int = 0
    vision: VisionTower | None = None

    @property
    def architecture(self) -> str:
        return ARCHITECTURES["qwen3_5_text"]

    def text_only(self) -> Model:
        return replace(self, vision=None)

    def decoder_config(self) -> DecoderConfig:
        """Other engines build a draft network from plain layers, so it copies none of this family's own options."""
        return DecoderConfig(**self.layer_fields(rotary_dim=None, has_gate=False, norms_add_one=False, experts=None))

    def mtp_head(self) -> MtpConfig | None:
        if not self.mtp_layers:
            return None
        if self.mtp_layers > 1:
            checks.refuse("mtp_num_hidden_layers", "1", self.mtp_layers)
        own = self.of_layer(0).layer_fields(num_layers=1, tie_embeddings=False)
        return MtpConfig(**own, taps=(self.num_layers,), target_hidden_size=self.hidden_size)

    def weights(self) -> tuple[WeightSpec, ...]:
        specs = [self.norm_weight("norm", "model.norm", self.hidden_size)]
        for index in range(self.num_layers):
            layer = f"layers.{index}", f"model.layers.{index}", self.of_layer(index)
            is_attention = index in self.attention_layers
            specs += decoder_layer_weights(*layer) if is_attention else recurrent_layer_weights(*layer, self.recurrent)
        specs += self.vision.weights() if self.vision else []
        return with_embedding_and_lm_head(self, specs)

    def standard_name(self, name: str) -> str:
        return name.replace("model.language_model.", "model.", 1)

    def ignores_tensor(self, name: str) -> bool:
        is_unused_tower = self.vision is None and name.startswith(PUBLISHED_PREFIX)
        return is_unused_tower or name.startswith(MTP_PREFIX) or super().ignores_tensor(name)

    def caches(self) -> tuple[CacheSpec, ...]:
        layers = range(self.num_layers)
        return tuple(self.attention_cache if index in self.attention_layers else self.recurrent for index in layers)

    def why_indivisible(self, shards: int) -> str | None:
        if self.recurrent.key_heads % shards:
            return f"its number of recurrent key heads is {self.recurrent.key_heads}"
        return super().why_indivisible(shards)

    def forward(
        self, weights: Weights, caches: Caches, batch: TokenBatch, kernels: Kernels, taps: tuple[int, ...] = ()
    ) -> ForwardPass:
        x, rotation = embed_and_rotate(self, self.vision, weights, batch, kernels)
        write_indices = write_indices_of(batch, caches[self.attention_layers[0]], kernels)
        states, updated, records = [], [], []
        for index, cache in enumerate(caches):
            states.append(x)
            name, config, record = f"layers.{index}", self.of_layer(index), None
            if index in self.attention_layers:
                layer = decoder_layer(weights, name, config, kernels)
                x, cache = layer(x, cache, batch.segments, batch.width, rotation, write_indices)
            else:
                recurrent = RecurrentLayer(weights, name, config, self.recurrent, kernels)
                x, cache, record = recurrent(x, cache, batch.segments, batch.width, batch.has_drafts)
            updated.append(cache)
            records.append(record)
        return ForwardPass.from_states(batch, [*states, x], self.norm(weights, "norm"), taps, updated, records)

    def logits(
        self, weights: Weights, hidden: Float[Array, "*tokens hidden"], kernels: Kernels
    ) -> Float[Array, "*tokens vocab"]:
        return lm_logits(weights, hidden, self.norm(weights, "norm"), self.vocab_size, kernels)


def parse(whole: Json, model_type: str) -> Qwen35:
    """Reads a published config.json, and refuses any option that `Qwen35` would compute wrongly."""
    raw = _DEFAULTS | text_config_of(whole)
    check_fixed(raw, _FIXED_OPTIONS)
    num_heads, num_kv_heads = _grouped_heads(raw, "num_attention_heads", "num_key_value_heads")
    value_heads, key_heads = _grouped_heads(raw, "linear_num_value_heads", "linear_num_key_heads")
    num_layers = checks.integer("num_hidden_layers", raw.get("num_hidden_layers"), 1, MAX_LAYERS)
    head_dim, rope = size(raw, "head_dim"), parse_rope(raw, may_be_partial=True)
    rotary_dim = int(head_dim * rope.share)
    if rotary_dim % 2 or not rotary_dim:
        checks.refuse("head_dim times partial_rotary_factor", "even and positive", rotary_dim)
    taps = checks.integer("linear_conv_kernel_dim", raw["linear_conv_kernel_dim"], 2, 16)
    model = Qwen35(
        vocab_size=size(raw, "vocab_size"),
        hidden_size=size(raw, "hidden_size"),
        intermediate_size=size(raw, "intermediate_size"),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_positions=rope.max_positions,
        rms_norm_eps=checks.number("rms_norm_eps", raw["rms_norm_eps"], 0, 1, exclude_low=True),
        rope_theta=rope.theta,
        rope_scaling=rope.scaling,
        tie_embeddings=flag(raw, "tie_word_embeddings"),
        qk_norm=True,
        qkv_bias=flag(raw, "attention_bias"),
        out_bias=flag(raw, "attention_bias"),
        rotary_dim=rotary_dim,
        has_gate=True,
        norms_add_one=True,
        attention_layers=_attention_layers(raw, num_layers),
        recurrent=DeltaCache(
            key_heads, value_heads, size(raw, "linear_key_head_dim"), size(raw, "linear_value_head_dim"), taps
        ),
        mtp_layers=checks.integer("mtp_num_hidden_layers", raw.get("mtp_num_hidden_layers") or 0, 0, MAX_LAYERS),
    )
    has_tower = model_type == "qwen3_5" and whole.get("vision_config") is not None
    return replace(model, vision=parse_tower(whole, model, rope_parameters_in(raw))) if has_tower else model


def _grouped_heads(raw: Json, heads: str, groups: str) -> tuple[int, int]:
    if size(raw, heads) % size(raw, groups):
        checks.refuse(groups, f"a divisor of {heads} ({raw[heads]})", raw[groups])
    return size(raw, heads), size(raw, groups)


def _attention_layers(raw: Json, num_layers: int) -> tuple[int, ...]:
    if raw.get("layer_types") is None:
        interval = size(raw, "full_attention_interval")
        layers = tuple(range(interval - 1, num_layers, interval))
    else:
        kinds = checks.items("layer_types", raw["layer_types"], "layer types")
        for kind in kinds:
            checks.choice("each of layer_types", kind, ["full_attention", "linear_attention"])
        if len(kinds) != num_layers:
            checks.refuse("the length of layer_types", f"num_hidden_layers ({num_layers})", len(kinds))
        layers = tuple(index for index, kind in enumerate(kinds) if kind == "full_attention")
    if not layers:
        raise ValueError("a model without any layer of full attention is not supported")
    return layers
