"""Gemma 4: its full layers have larger heads, it norms its values, and a scalar multiplies each layer's output.

26B-A4B adds experts beside each MLP. E2B and E4B add an embedding for each layer, and their last layers borrow a cache.
"""

from dataclasses import dataclass, replace
from typing import Any

from jaxspec import checks
from jaxspec.models.gemma import Gemma
from jaxspec.models.published import Json, flag, size, text_config_of
from jaxspec.models.published_experts import parse_experts
from jaxspec.models.published_gemma import DEFAULTS, rope_of_kind, shared_fields

ARCHITECTURES = {"gemma4": "Gemma4ForConditionalGeneration", "gemma4_text": "Gemma4ForCausalLM"}  # by `model_type`

_DEFAULTS = DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
}
_SLIDING_ROPE: Json = {"rope_theta": 1e4}
_FULL_ROPE: Json = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


@dataclass(frozen=True, kw_only=True)
class Gemma4(Gemma):
    @property
    def architecture(self) -> str:
        return ARCHITECTURES["gemma4_text"]


def parse(raw: Json, model_type: str) -> Gemma4:
    model = parse_layers(text_config_of(raw))
    owners = range(model.num_layers - model.borrowing_layers)
    if set(map(model.slides, owners)) != set(map(model.slides, range(model.num_layers))):
        checks.refuse("num_kv_shared_layers", "so few that each of layer_types has a cache", model.borrowing_layers)
    return model


def parse_layers(raw: Json) -> Gemma4:
    """Reads a text config, which may also be that of an assistant."""
    raw = _DEFAULTS | raw
    if raw.get("rope_scaling"):
        checks.refuse("rope_scaling", "null, since rope_parameters holds each layer type's RoPE", raw["rope_scaling"])
    ropes = rope_of_kind(raw, "sliding_attention") or _SLIDING_ROPE, rope_of_kind(raw, "full_attention") or _FULL_ROPE
    model = Gemma4(
        **shared_fields(raw, *ropes, _full_sizes(raw)),
        score_scale=1.0,
        norms_values=True,
        values_from_keys=flag(raw, "attention_k_eq_v"),
        has_layer_scalars=True,
        borrowing_layers=checks.integer("num_kv_shared_layers", raw.get("num_kv_shared_layers") or 0, 0),
        doubles_borrowers_mlp=flag(raw, "use_double_wide_mlp"),
        layer_input_size=checks.integer("hidden_size_per_layer_input", raw["hidden_size_per_layer_input"] or 0, 0),
    )
    # As in transformers, the last layer is a full one whatever the config says.
    model = replace(model, sliding_layers=tuple(filter(model.slides, range(model.num_layers - 1))))
    full_layers = [index for index in range(model.num_layers) if not model.slides(index)]
    listed = list(raw.get("per_layer_config") or ())
    if listed and {int(key) if key.isdecimal() else key for key in listed} != set(full_layers):
        checks.refuse("the layers in per_layer_config", f"the full ones, {full_layers}", listed)
    if model.layer_input_size and size(raw, "vocab_size_per_layer_input") != model.vocab_size:
        checks.refuse("vocab_size_per_layer_input", "equal to vocab_size", raw["vocab_size_per_layer_input"])
    if not flag(raw, "enable_moe_block"):
        return model
    sizes = raw | {"num_experts_per_tok": size(raw, "top_k_experts")}
    return replace(model, experts=parse_experts(sizes, "moe_intermediate_size"))


def _full_sizes(raw: Json) -> Json:
    """Published configs state them once. transformers saves them for each full layer, in `per_layer_config`."""
    if "per_layer_config" not in raw:
        kv_heads = raw.get("num_global_key_value_heads") if flag(raw, "attention_k_eq_v") else None
        return {"head_dim": size(raw, "global_head_dim"), "num_key_value_heads": kv_heads or raw["num_key_value_heads"]}
    by_layer = raw["per_layer_config"] or {"": {}}
    first: Any
    first, *others = by_layer.values() if isinstance(by_layer, dict) else [None]
    has_only_sizes = isinstance(first, dict) and first.keys() <= {"head_dim", "num_key_value_heads"}
    if not has_only_sizes or any(other != first for other in others):
        checks.refuse("per_layer_config", "the same head_dim and num_key_value_heads for each full layer", by_layer)
    return first
