"""Translates a Hugging Face config.json, refusing whatever `Transformer` would compute wrongly."""

import math
from typing import Any

from jaxspec import checks
from jaxspec.models.config import LinearScaling, Llama3Scaling, ModelConfig, RopeScaling, YarnScaling

Json = dict[str, Any]

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# What transformers assumes for a missing key. A key that is null does not get these.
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

_MAX_SIZE = 2**31 - 1  # positions and token ids are int32
_MAX_LAYERS = 1024


def parse_config(raw: Json) -> ModelConfig:
    family = _family(raw)
    raw = _COMMON_DEFAULTS | _DEFAULTS[family] | raw
    checks.choice("hidden_act", raw["hidden_act"], ["silu", "swish"])
    if raw.get("quantization_config") or raw.get("quantization"):
        raise ValueError("quantized checkpoints (quantization_config) are not supported; use the unquantized model")

    hidden_size, num_heads = size(raw, "hidden_size"), size(raw, "num_attention_heads")
    num_kv_heads = size(raw, "num_key_value_heads", default=num_heads)
    if num_heads % num_kv_heads:
        checks.refuse("num_key_value_heads", f"a divisor of num_attention_heads ({num_heads})", num_kv_heads)
    head_dim = size(raw, "head_dim", default=hidden_size // num_heads)
    if head_dim % 2:
        checks.refuse("head_dim", "even", head_dim)

    rope, max_positions = _rope_parameters(raw), size(raw, "max_position_embeddings")
    scaling = _rope_scaling(rope, max_positions)
    attention_bias = family in ("llama", "qwen3") and flag(raw, "attention_bias")
    config = ModelConfig(
        vocab_size=size(raw, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size(raw, "intermediate_size"),
        num_layers=checks.integer("num_hidden_layers", raw.get("num_hidden_layers"), 1, _MAX_LAYERS),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_positions=min(_stretched(max_positions, scaling), _MAX_SIZE),
        rms_norm_eps=checks.number("rms_norm_eps", raw["rms_norm_eps"], 0, 1, exclude_low=True),
        rope_theta=checks.number("rope_theta", rope["rope_theta"], 1, 1e30, exclude_low=True),
        rope_scaling=scaling,
        tie_embeddings=flag(raw, "tie_word_embeddings"),
        qk_norm=family == "qwen3",
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=family == "llama" and flag(raw, "mlp_bias"),
    )
    if _slides(raw, family, config.num_layers) and (window := size(raw, "sliding_window")) < config.max_positions:
        raise ValueError(
            f"sliding-window attention is not supported, and sliding_window ({window}) is shorter than the context "
            f"({config.max_positions}); to run within the window, lower max_position_embeddings in a copy of the model"
        )
    return config


def _family(raw: Json) -> str:
    names = checks.items("architectures", raw.get("architectures") or [], "class names")
    if not names:
        return checks.choice("model_type", raw.get("model_type"), ARCHITECTURES)
    architecture = checks.choice("the architecture", names[0], ARCHITECTURES.values())
    family = next(family for family, name in ARCHITECTURES.items() if name == architecture)
    return checks.choice(f"the model_type of {architecture}", raw.get("model_type", family), [family])


def _slides(raw: Json, family: str, num_layers: int) -> bool:
    """Whether any layer uses `sliding_window`, which many configs carry to no effect."""
    layer_types = checks.items("layer_types", raw.get("layer_types") or [], "layer types")
    for layer_type in layer_types:
        checks.choice("each of layer_types", layer_type, ["full_attention", "sliding_attention"])
    if family == "llama" or raw["sliding_window"] is None:
        return False
    if family != "mistral" and not flag(raw, "use_sliding_window"):
        return False
    if layer_types:
        return "sliding_attention" in layer_types
    return family == "mistral" or checks.integer("max_window_layers", raw["max_window_layers"]) < num_layers


def _rope_parameters(raw: Json) -> Json:
    """Both generations of keys, as one object."""
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    given = raw.get(key) or {}
    if isinstance(given, dict):
        given = given.get("full_attention", given)
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        checks.refuse(key, "one object of RoPE parameters", given)
    # A user who adds rope_scaling to a newer config expects its base to stay.
    newer = raw.get("rope_parameters")
    theta = newer.get("rope_theta", raw["rope_theta"]) if isinstance(newer, dict) else raw["rope_theta"]
    rope = {"rope_theta": theta, "partial_rotary_factor": raw.get("partial_rotary_factor")} | given
    if raw.get("original_max_position_embeddings") is not None:
        rope["original_max_position_embeddings"] = raw["original_max_position_embeddings"]
    if rope["partial_rotary_factor"] not in (None, 1):
        checks.refuse("partial_rotary_factor", "1", rope["partial_rotary_factor"])
    return rope


def _rope_scaling(rope: Json, max_positions: int) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", None if "factor" in rope else "default"))
    if checks.choice("rope_type", kind, ["default", "linear", "llama3", "yarn"]) == "default":
        return None
    if kind == "linear":
        return LinearScaling(_positive(rope, "factor"))
    original = size(rope, "original_max_position_embeddings", default=max_positions)
    if kind == "yarn":
        return _yarn_scaling(rope, _positive(rope, "factor", default=max_positions / original), original)
    low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
    if high < low:
        checks.refuse("high_freq_factor", f"at least low_freq_factor ({low:g})", high)
    return Llama3Scaling(_positive(rope, "factor"), low, high, original)


def yarn_gain(factor: float, mscale: float = 1) -> float:
    """The number by which YaRN multiplies cosines and sines, unless the config states another."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _yarn_scaling(rope: Json, factor: float, original_max_positions: int) -> YarnScaling:
    if rope.get("extrapolation_factor") not in (None, 1):  # engines disagree on whether it applies
        checks.refuse("extrapolation_factor", "1", rope["extrapolation_factor"])
    if rope.get("apply_yarn_scaling") not in (None, True):  # likewise
        checks.refuse("apply_yarn_scaling", "true", rope["apply_yarn_scaling"])
    usual_gain = yarn_gain(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        mscale, mscale_all_dim = _positive(rope, "mscale"), _positive(rope, "mscale_all_dim")
        usual_gain = yarn_gain(factor, mscale) / yarn_gain(factor, mscale_all_dim)
    # vLLM's attn_factor multiplies the usual gain, and transformers' attention_factor replaces it.
    attn_factor = _positive(rope, "attn_factor", default=1)
    gain = _positive(rope, "attention_factor", default=usual_gain * attn_factor)
    if attn_factor != 1 and not math.isclose(gain, usual_gain * attn_factor, rel_tol=1e-3):
        raise ValueError("attn_factor and attention_factor give different gains; remove one of them")
    return YarnScaling(
        factor=factor,
        original_max_positions=original_max_positions,
        attention_factor=gain,
        beta_fast=_positive(rope, "beta_fast", default=32),
        beta_slow=_positive(rope, "beta_slow", default=1),
        truncate=checks.boolean("truncate", rope.get("truncate", True)),
    )


def _stretched(max_positions: int, scaling: RopeScaling | None) -> int:
    """The longest context. Llama 3's configs state it stretched, linear ones do not, and YaRN's do either."""
    match scaling:
        case LinearScaling():
            return max(max_positions, round(max_positions * scaling.factor))
        case YarnScaling():
            return max(max_positions, round(scaling.original_max_positions * scaling.factor))
    return max_positions


def size(raw: Json, key: str, default: int | None = None) -> int:
    return checks.integer(key, default if raw.get(key) is None else raw[key], 1, _MAX_SIZE)


def _positive(raw: Json, key: str, default: float | None = None) -> float:
    return checks.number(key, default if raw.get(key) is None else raw[key], 1e-6, 1e6)


def flag(raw: Json, key: str) -> bool:
    return raw.get(key) is not None and checks.boolean(key, raw[key])
