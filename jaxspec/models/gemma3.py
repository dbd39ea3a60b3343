"""Gemma 3: its norms multiply by 1 + weight, and its full layers differ from the sliding ones only in RoPE."""

from dataclasses import dataclass

from jaxspec import checks
from jaxspec.models.gemma import Gemma
from jaxspec.models.published import Json, text_config_of
from jaxspec.models.published_gemma import DEFAULTS, rope_of_kind, shared_fields

ARCHITECTURES = {"gemma3": "Gemma3ForConditionalGeneration", "gemma3_text": "Gemma3ForCausalLM"}  # by `model_type`

_DEFAULTS = DEFAULTS | {
    "vocab_size": 262208,
    "num_hidden_layers": 26,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}


@dataclass(frozen=True, kw_only=True)
class Gemma3(Gemma):
    @property
    def architecture(self) -> str:
        return ARCHITECTURES["gemma3_text"]


def parse(raw: Json, model_type: str) -> Gemma3:
    raw = _DEFAULTS | text_config_of(raw)
    if not isinstance(scaling := raw.get("rope_scaling") or {}, dict):
        checks.refuse("rope_scaling", "an object", scaling)
    sliding_rope = {"rope_theta": raw["rope_local_base_freq"]} | rope_of_kind(raw, "sliding_attention")
    full_rope = {"rope_theta": raw["rope_theta"]} | rope_of_kind(raw, "full_attention") | scaling
    scale = checks.number("query_pre_attn_scalar", raw["query_pre_attn_scalar"], 1e-6, 1e6) ** -0.5
    return Gemma3(**shared_fields(raw, sliding_rope, full_rope, {}), norms_add_one=True, score_scale=scale)
