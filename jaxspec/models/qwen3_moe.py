"""Qwen3-MoE: Qwen3 with a mixture of experts in the place of most or all of its MLPs."""

from dataclasses import dataclass, replace

from jaxspec.models import llama
from jaxspec.models.published import Json, flag
from jaxspec.models.published_experts import parse_experts, with_dense_layers

ARCHITECTURES = {"qwen3_moe": "Qwen3MoeForCausalLM"}  # by `model_type`

# What transformers assumes for a missing key, where that differs from Qwen3.
_DEFAULTS: Json = {"num_key_value_heads": 4, "head_dim": None}


@dataclass(frozen=True)
class Qwen3Moe(llama.Llama):
    @property
    def architecture(self) -> str:
        return ARCHITECTURES["qwen3_moe"]


def parse(raw: Json, model_type: str) -> Qwen3Moe:
    experts = parse_experts(raw, "moe_intermediate_size", renormalizes=flag(raw, "norm_topk_prob"))
    # Unlike in Qwen3, `use_sliding_window` applies to every layer.
    dense = llama.parse(_DEFAULTS | raw | {"max_window_layers": 0, "layer_types": None}, "qwen3")
    return replace(Qwen3Moe(**vars(dense)), experts=with_dense_layers(experts, raw))
