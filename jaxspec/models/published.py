"""Reads the fields of a published config.json that all families spell alike."""

import math
from typing import Any, NamedTuple

from jaxspec import checks
from jaxspec.layers.rope import BandScaling, LinearScaling, ProportionalScaling, RopeScaling, YarnScaling

Json = dict[str, Any]

MAX_SIZE = 2**31 - 1  # positions and token ids are int32
MAX_LAYERS = 1024
MAX_EXPERTS = 4096
ROPE_SCALINGS = {
    "linear": LinearScaling,
    "llama3": BandScaling,
    "yarn": YarnScaling,
    "proportional": ProportionalScaling,
}  # native checkpoints use these too


class Rope(NamedTuple):
    theta: float
    scaling: RopeScaling | None
    max_positions: int
    share: float  # of a head's features, which it turns


def size(raw: Json, key: str, default: int | None = None) -> int:
    return checks.integer(key, default if raw.get(key) is None else raw[key], 1, MAX_SIZE)


def flag(raw: Json, key: str) -> bool:
    return raw.get(key) is not None and checks.boolean(key, raw[key])


def text_config_of(whole: Json) -> Json:
    """The language model's keys, from a multimodal config or from a text-only one."""
    if (text := whole.get("text_config")) is None:
        return whole
    if not isinstance(text, dict):
        checks.refuse("text_config", "an object", text)
    is_tied = whole.get("tie_word_embeddings")  # The LM head belongs to the outer model, so its config decides.
    return text if is_tied is None else text | {"tie_word_embeddings": is_tied}


def check_fixed(raw: Json, options: dict[str, list]) -> None:
    """Refuses an option that is present with none of the values that `options` lists for it."""
    for key, values in options.items():
        if raw.get(key) not in (None, *values):
            checks.refuse(key, " or ".join(map(repr, values)), raw[key])


def head_sizes(raw: Json) -> tuple[int, int, int]:
    """The number of query heads, the number of KV heads, and their size."""
    hidden_size, num_heads = size(raw, "hidden_size"), size(raw, "num_attention_heads")
    num_kv_heads = size(raw, "num_key_value_heads", default=num_heads)
    if num_heads % num_kv_heads:
        checks.refuse("num_key_value_heads", f"a divisor of num_attention_heads ({num_heads})", num_kv_heads)
    head_dim = size(raw, "head_dim", default=hidden_size // num_heads)
    if head_dim % 2:
        checks.refuse("head_dim", "even", head_dim)
    return num_heads, num_kv_heads, head_dim


def sliding_layers_in(raw: Json, num_layers: int) -> tuple[int, ...] | None:
    """The layers that `layer_types` calls sliding, or None if the config has no such list."""
    layer_types = checks.items("layer_types", raw.get("layer_types") or [], "layer types")
    for layer_type in layer_types:
        checks.choice("each of layer_types", layer_type, ["full_attention", "sliding_attention"])
    sliding = tuple(index for index, layer_type in enumerate(layer_types) if layer_type == "sliding_attention")
    if sliding and len(layer_types) != num_layers:
        checks.refuse("the length of layer_types", f"num_hidden_layers ({num_layers})", len(layer_types))
    return sliding if layer_types else None


def renamed(tensor_name: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        tensor_name = tensor_name.replace(old, new)
    return tensor_name


def is_in_a_layer(tensor_name: str) -> bool:
    """Whether a published tensor belongs to a decoder layer, as opposed to the embedding, the LM head or an `fc`."""
    return "layers" in tensor_name.split(".")


def parse_rope(raw: Json, may_be_partial: bool = False) -> Rope:
    rope, max_positions = rope_parameters_in(raw), size(raw, "max_position_embeddings")
    scaling = _rope_scaling(rope, max_positions)
    theta = checks.number("rope_theta", rope["rope_theta"], 1, 1e30, exclude_low=True)
    share = 1 if rope["partial_rotary_factor"] is None else rope["partial_rotary_factor"]
    if isinstance(scaling, ProportionalScaling):  # It pairs features across the whole head, and has its own share.
        share = 1
    if share != 1 and not may_be_partial:
        checks.refuse("partial_rotary_factor", "1", share)
    share = checks.number("partial_rotary_factor", share, 0, 1, exclude_low=True)
    return Rope(theta, scaling, min(_scaled_context(max_positions, scaling), MAX_SIZE), share)


def rope_parameters_of(theta: float, scaling: RopeScaling | None) -> Json:
    """The `rope_parameters` object that transformers and vLLM both read as this RoPE."""
    if scaling is None:
        return {"rope_theta": theta, "rope_type": "default"}
    rope_type = next(name for name, kind in ROPE_SCALINGS.items() if isinstance(scaling, kind))
    renamed = {"original_max_positions": "original_max_position_embeddings", "share": "partial_rotary_factor"}
    fields = {renamed.get(key, key): value for key, value in vars(scaling).items()}
    if isinstance(scaling, YarnScaling):  # vLLM reads the gain from attn_factor, not attention_factor
        fields["attn_factor"] = scaling.attention_factor / _yarn_gain(scaling.factor)
    return {"rope_theta": theta, "rope_type": rope_type} | fields


def rope_parameters_in(raw: Json) -> Json:
    """Merges the older keys (`rope_theta`, `rope_scaling`) and the newer `rope_parameters` into one object."""
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    given = raw.get(key) or {}
    if isinstance(given, dict):
        given = given.get("full_attention", given)
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        checks.refuse(key, "one object of RoPE parameters", given)
    # If a user adds rope_scaling to a newer config, keep the rope_theta from its rope_parameters.
    newer = raw.get("rope_parameters")
    theta = newer.get("rope_theta", raw["rope_theta"]) if isinstance(newer, dict) else raw["rope_theta"]
    rope = {"rope_theta": theta, "partial_rotary_factor": raw.get("partial_rotary_factor")} | given
    if raw.get("original_max_position_embeddings") is not None:
        rope["original_max_position_embeddings"] = raw["original_max_position_embeddings"]
    return rope


def _rope_scaling(rope: Json, max_positions: int) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", None if "factor" in rope else "default"))
    if checks.choice("rope_type", kind, ["default", *ROPE_SCALINGS]) == "default":
        return None
    if kind == "linear":
        return LinearScaling(_positive(rope, "factor"))
    if kind == "proportional":
        share = 1 if rope["partial_rotary_factor"] is None else rope["partial_rotary_factor"]
        share = checks.number("partial_rotary_factor", share, 0, 1, exclude_low=True)
        return ProportionalScaling(share, _positive(rope, "factor", default=1.0))
    original = size(rope, "original_max_position_embeddings", default=max_positions)
    if kind == "yarn":
        return _yarn_scaling(rope, _positive(rope, "factor", default=max_positions / original), original)
    low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
    if high < low:
        checks.refuse("high_freq_factor", f"at least low_freq_factor ({low:g})", high)
    return BandScaling(_positive(rope, "factor"), low, high, original)


def _yarn_gain(factor: float, mscale: float = 1.0) -> float:
    """The number by which YaRN multiplies cosines and sines, unless the config states another."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _yarn_scaling(rope: Json, factor: float, original_max_positions: int) -> YarnScaling:
    if rope.get("extrapolation_factor") not in (None, 1):  # engines disagree on whether it applies
        checks.refuse("extrapolation_factor", "1", rope["extrapolation_factor"])
    if rope.get("apply_yarn_scaling") not in (None, True):  # engines disagree on this too
        checks.refuse("apply_yarn_scaling", "true", rope["apply_yarn_scaling"])
    usual_gain = _yarn_gain(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        mscale, mscale_all_dim = _positive(rope, "mscale"), _positive(rope, "mscale_all_dim")
        usual_gain = _yarn_gain(factor, mscale) / _yarn_gain(factor, mscale_all_dim)
    # vLLM's attn_factor multiplies the usual gain, and transformers' attention_factor replaces it.
    attn_factor = _positive(rope, "attn_factor", default=1.0)
    gain = _positive(rope, "attention_factor", default=usual_gain * attn_factor)
    if attn_factor != 1 and not math.isclose(gain, usual_gain * attn_factor, rel_tol=1e-3):
        raise ValueError("attn_factor and attention_factor give different gains; remove one of them")
    return YarnScaling(
        factor=factor,
        original_max_positions=original_max_positions,
        attention_factor=gain,
        beta_fast=_positive(rope, "beta_fast", default=32.0),
        beta_slow=_positive(rope, "beta_slow", default=1.0),
        truncate=checks.boolean("truncate", rope.get("truncate", True)),
    )


def _scaled_context(max_positions: int, scaling: RopeScaling | None) -> int:
    """The longest context. Llama 3's configs state the scaled length, linear ones the original, and YaRN's either."""
    match scaling:
        case LinearScaling():
            return max(max_positions, round(max_positions * scaling.factor))
        case YarnScaling():
            return max(max_positions, round(scaling.original_max_positions * scaling.factor))
    return max_positions


def _positive(raw: Json, key: str, default: float | None = None) -> float:
    return checks.number(key, default if raw.get(key) is None else raw[key], 1e-6, 1e6)
