"""Mixtral: Mistral with a mixture of experts in the place of each MLP."""

from dataclasses import dataclass, replace

from jaxspec.models import llama
from jaxspec.models.published import Json, renamed
from jaxspec.models.published_experts import parse_experts

ARCHITECTURES = {"mixtral": "MixtralForCausalLM"}  # by `model_type`

# What transformers assumes for a missing key, where that differs from Mistral.
_DEFAULTS: Json = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
_STANDARD_NAMES = {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}


@dataclass(frozen=True)
class Mixtral(llama.Llama):
    @property
    def architecture(self) -> str:
        return ARCHITECTURES["mixtral"]

    def standard_name(self, name: str) -> str:
        return renamed(name, _STANDARD_NAMES)


def parse(raw: Json, model_type: str) -> Mixtral:
    experts = parse_experts(raw, "intermediate_size")
    dense = llama.parse(_DEFAULTS | raw | {"layer_types": None}, "mistral")
    return replace(Mixtral(**vars(dense)), experts=experts, intermediate_size=experts.active_width)
