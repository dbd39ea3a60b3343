"""DeepSeek-V3 and the models built on it: latent attention, and experts with a group router after a few dense layers.

DeepSeek-R1, Moonlight, Kimi-K2, the text model of Kimi-K2.5 and GLM-4.7-Flash belong to it.
"""

import math
from dataclasses import dataclass, replace

from jaxspec import checks
from jaxspec.layers.config import ExpertConfig
from jaxspec.layers.group_router import GroupRouting
from jaxspec.layers.latent_attention import LatentSizes
from jaxspec.layers.latent_decoder import LatentConfig, LatentLayer
from jaxspec.layers.rope import RopeScaling
from jaxspec.layers.vocabulary import with_embedding_and_lm_head
from jaxspec.models import llama
from jaxspec.models.base import ForwardPass
from jaxspec.models.latent_mtp import LatentMtpConfig
from jaxspec.models.published import (
    MAX_EXPERTS,
    MAX_LAYERS,
    Json,
    check_fixed,
    flag,
    rope_parameters_in,
    size,
    text_config_of,
)
from jaxspec.specs.caches import Caches
from jaxspec.specs.token_batch import TokenBatch
from jaxspec.specs.weights import Weights, WeightSpec
from jaxspec_kernels import Kernels

ARCHITECTURES = {  # by `model_type`
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "kimi_k2": "DeepseekV3ForCausalLM",
    "kimi_k25": "KimiK25ForConditionalGeneration",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
}

# What transformers assumes for a missing key. A missing size is refused.
_DEFAULTS: Json = {
    "rope_theta": 10000.0,
    "max_position_embeddings": 4096,
    "rope_interleave": True,
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "num_nextn_predict_layers": 1,
}
_GLM_DEFAULTS: Json = {"rms_norm_eps": 1e-5, "max_position_embeddings": 202752, "first_k_dense_replace": 1}
# transformers ignores these, and the models' own code does not. So only the values on which they agree are accepted.
_FIXED_OPTIONS: dict[str, list] = {"scoring_func": ["sigmoid"], "topk_method": ["noaux_tc"], "moe_layer_freq": [1]}
_VISION_PREFIXES = "vision_tower.", "mm_projector."


@dataclass(frozen=True, kw_only=True)
class DeepseekV3(LatentConfig, llama.Llama):
    mtp_layers: int = 0

    @property
    def architecture(self) -> str:
        return ARCHITECTURES["deepseek_v3"]

    def mtp_head(self) -> LatentMtpConfig | None:
        if not self.mtp_layers:
            return None
        if self.mtp_layers > 1:
            checks.refuse("num_nextn_predict_layers", "1", self.mtp_layers)
        experts = self.experts and replace(self.experts, dense_layers=())
        own = self.layer_fields(num_layers=1, tie_embeddings=False, experts=experts)
        own |= {"latent": self.latent, "routing": self.routing}
        return LatentMtpConfig(**own, taps=(self.num_layers,), target_hidden_size=self.hidden_size)

    def weights(self) -> tuple[WeightSpec, ...]:
        specs = [spec for i in range(self.num_layers) for spec in self.weights_of_layer(i, f"model.layers.{i}")]
        return with_embedding_and_lm_head(self, [*specs, self.norm_weight("norm", "model.norm", self.hidden_size)])

    def standard_name(self, name: str) -> str:
        return name.removeprefix("language_model.")

    def ignores_tensor(self, name: str) -> bool:
        heads = tuple(f"model.layers.{self.num_layers + index}." for index in range(self.mtp_layers))
        return name.startswith(heads + _VISION_PREFIXES) or super().ignores_tensor(name)

    def forward(
        self, weights: Weights, caches: Caches, batch: TokenBatch, kernels: Kernels, taps: tuple[int, ...] = ()
    ) -> ForwardPass:
        x = self.embed(weights, batch.flatten(batch.tokens, kernels))
        rotation = self.rotation(batch.flatten(batch.positions, kernels))
        states, updated = [], []
        for index, pages in enumerate(caches):
            states.append(x)
            x, pages = LatentLayer(weights, index, self, kernels)(x, pages, batch.segments, batch.width, rotation)
            updated.append(pages)
        return ForwardPass.from_states(batch, [*states, x], self.norm(weights, "norm"), taps, updated)


def parse(whole: Json, model_type: str) -> DeepseekV3:
    """Reads a published config.json, and refuses any option that `DeepseekV3` would compute wrongly."""
    raw = _DEFAULTS | (_GLM_DEFAULTS if model_type == "glm4_moe_lite" else {}) | text_config_of(whole)
    check_fixed(raw, _FIXED_OPTIONS | {"num_key_value_heads": [raw.get("num_attention_heads")]})
    plain = llama.parse(raw | {"head_dim": size(raw, "qk_rope_head_dim"), "mlp_bias": False}, "llama")
    latent = LatentSizes(
        rank=size(raw, "kv_lora_rank"),
        query_rank=None if raw.get("q_lora_rank") is None else size(raw, "q_lora_rank"),
        unrotated_dim=size(raw, "qk_nope_head_dim"),
        value_dim=size(raw, "v_head_dim"),
        pairs_neighbours=flag(raw, "rope_interleave"),
    )
    score_scale = _yarn_gain(raw, plain.rope_scaling) ** 2 / math.sqrt(latent.unrotated_dim + plain.head_dim)
    scale = checks.number("routed_scaling_factor", raw.get("routed_scaling_factor"), 1e-6, 1e6)
    return DeepseekV3(
        **vars(replace(plain, experts=_experts(raw, plain.num_layers), score_scale=score_scale)),
        latent=latent,
        routing=GroupRouting(size(raw, "n_group"), size(raw, "topk_group"), scale),
        mtp_layers=checks.integer("num_nextn_predict_layers", raw["num_nextn_predict_layers"] or 0, 0, MAX_LAYERS),
    )


def refuse_sparse_indexer(whole: Json) -> None:
    """Such a model has all of this family's keys, under an architecture of its own."""
    if text_config_of(whole).get("index_topk") is not None:
        raise ValueError(
            f"the sparse indexer (index_topk) of {whole.get('architectures') or whole.get('model_type')} is not "
            "supported; DeepSeek-V3.2 and GLM-5 attend only to the tokens that it picks, unlike DeepSeek-V3.1"
        )


def _yarn_gain(raw: Json, scaling: RopeScaling | None) -> float:
    """It multiplies all features of queries and keys, not only the rotary ones."""
    mscale = checks.number("mscale_all_dim", rope_parameters_in(raw).get("mscale_all_dim") or 0, 0, 1e6)
    return 1.0 if scaling is None else 1 + 0.1 * mscale * math.log(max(scaling.factor, 1))


def _experts(raw: Json, num_layers: int) -> ExpertConfig:
    count = checks.integer("n_routed_experts", raw.get("n_routed_experts"), 1, MAX_EXPERTS)
    dense, width = _dense_layers(raw, num_layers), size(raw, "moe_intermediate_size")
    if len(dense) == num_layers:
        raise ValueError("a model without any layer of experts is not supported; see first_k_dense_replace")
    return ExpertConfig(
        count=count,
        chosen=checks.integer("num_experts_per_tok", raw.get("num_experts_per_tok"), 1, count),
        width=width,
        renormalizes=flag(raw, "norm_topk_prob"),
        shared_width=width * checks.integer("n_shared_experts", raw["n_shared_experts"] or 0, 0, MAX_EXPERTS),
        dense_layers=dense,
    )


def _dense_layers(raw: Json, num_layers: int) -> tuple[int, ...]:
    if raw.get("mlp_layer_types") is None:
        return tuple(range(num_layers)[: checks.integer("first_k_dense_replace", raw.get("first_k_dense_replace"), 0)])
    kinds = checks.items("mlp_layer_types", raw["mlp_layer_types"], "layer types")
    if len(kinds) != num_layers:
        checks.refuse("the length of mlp_layer_types", f"num_hidden_layers ({num_layers})", len(kinds))
    kinds = [checks.choice("each of mlp_layer_types", kind, ["dense", "sparse"]) for kind in kinds]
    return tuple(index for index, kind in enumerate(kinds) if kind == "dense")
