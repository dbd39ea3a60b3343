"""Reads the fields of a published config.json that Gemma 3 and Gemma 4 spell alike."""

from jaxspec import checks
from jaxspec.layers.sandwich_config import FullLayers
from jaxspec.models.published import MAX_LAYERS, Json, flag, head_sizes, parse_rope, size, sliding_layers_in

# What transformers assumes for a missing key in both generations. Published multimodal configs rely on it.
DEFAULTS: Json = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}


def rope_of_kind(raw: Json, kind: str) -> Json:
    """The `rope_parameters` that the config gives to one of its `layer_types`."""
    by_kind = raw.get("rope_parameters") or {}
    if not isinstance(by_kind, dict) or not all(isinstance(each, dict | None) for each in by_kind.values()):
        checks.refuse("rope_parameters", "an object for each of layer_types", by_kind)
    return by_kind.get(kind) or {}


def shared_fields(raw: Json, sliding_rope: Json, full_rope: Json, full_sizes: Json) -> Json:
    """The fields that both generations read alike. `full_sizes` are the keys that differ in the full layers."""
    checks.choice("hidden_activation", raw["hidden_activation"], ["gelu_pytorch_tanh"])
    if flag(raw, "attention_bias"):
        checks.refuse("attention_bias", "false", True)
    if raw.get("attn_logit_softcapping") is not None:
        checks.refuse("attn_logit_softcapping", "null", raw["attn_logit_softcapping"])
    # With "vision", only the tokens of an image see later ones.
    if raw.get("use_bidirectional_attention") not in (None, False, "vision"):
        checks.refuse("use_bidirectional_attention", "null, false or 'vision'", raw["use_bidirectional_attention"])
    num_layers = checks.integer("num_hidden_layers", raw.get("num_hidden_layers"), 1, MAX_LAYERS)
    if (sliding := sliding_layers_in(raw, num_layers)) is None:
        sliding = tuple(i for i in range(num_layers) if (i + 1) % size(raw, "sliding_window_pattern", default=6))
    max_positions = size(raw, "max_position_embeddings")
    rope, full = (
        parse_rope({"rope_theta": None, "rope_parameters": each, "max_position_embeddings": max_positions})
        for each in (sliding_rope, full_rope)
    )
    num_heads, num_kv_heads, head_dim = head_sizes(raw)
    _, full_kv_heads, full_head_dim = head_sizes(raw | full_sizes)
    cap = raw.get("final_logit_softcapping")
    return {
        "vocab_size": size(raw, "vocab_size"),
        "hidden_size": size(raw, "hidden_size"),
        "intermediate_size": size(raw, "intermediate_size"),
        "num_layers": num_layers,
        "num_heads": num_heads,
        "num_kv_heads": num_kv_heads,
        "head_dim": head_dim,
        "max_positions": max_positions,  # which already includes any scaling of RoPE
        "rms_norm_eps": checks.number("rms_norm_eps", raw["rms_norm_eps"], 0, 1, exclude_low=True),
        "rope_theta": rope.theta,
        "rope_scaling": rope.scaling,
        "tie_embeddings": flag(raw, "tie_word_embeddings"),
        "qk_norm": True,
        "mlp_gate": "gelu",
        "sliding_layers": sliding,
        "sliding_window": size(raw, "sliding_window"),
        "full": FullLayers(
            head_dim=full_head_dim, num_kv_heads=full_kv_heads, rope_theta=full.theta, rope_scaling=full.scaling
        ),
        "logit_cap": None if cap is None else checks.number("final_logit_softcapping", cap, 1e-6, 1e6),
    }
