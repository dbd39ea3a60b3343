"""Reads the sizes of a mixture of experts from a published config.json."""

from dataclasses import replace

from jaxspec import checks
from jaxspec.layers.config import ExpertConfig
from jaxspec.models.published import MAX_EXPERTS, MAX_LAYERS, Json, size


def parse_experts(raw: Json, width_key: str, *, renormalizes: bool = True, has_shared: bool = False) -> ExpertConfig:
    # transformers reads the number of experts under either key, and may save it under the other.
    count_key = "num_local_experts" if "num_local_experts" in raw else "num_experts"
    count = checks.integer(count_key, raw.get(count_key), 1, MAX_EXPERTS)
    return ExpertConfig(
        count=count,
        chosen=checks.integer("num_experts_per_tok", raw.get("num_experts_per_tok"), 1, count),
        width=size(raw, width_key),
        renormalizes=renormalizes,
        shared_width=size(raw, "shared_expert_intermediate_size") if has_shared else 0,
    )


def with_dense_layers(experts: ExpertConfig, raw: Json) -> ExpertConfig:
    """Adds the layers that have a plain MLP instead, for the families whose configs can name some."""
    layers = range(checks.integer("num_hidden_layers", raw.get("num_hidden_layers"), 1, MAX_LAYERS))
    listed = checks.items("mlp_only_layers", raw.get("mlp_only_layers") or [], "layers", MAX_LAYERS)
    named = {checks.integer("each of mlp_only_layers", layer, 0) for layer in listed}
    step = size(raw, "decoder_sparse_step", default=1)
    return replace(experts, dense_layers=tuple(layer for layer in layers if layer in named or (layer + 1) % step))
