"""Qwen3-Next: it computes what Qwen3.5-MoE does, but its files join a recurrent layer's projections by key head."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxspec.models import qwen3_5
from jaxspec.models.published import Json, flag
from jaxspec.models.published_experts import parse_experts, with_dense_layers
from jaxspec.specs.weights import Source, WeightSpec

ARCHITECTURES = {"qwen3_next": "Qwen3NextForCausalLM"}  # by `model_type`

# What transformers assumes for a missing key, where that differs from Qwen3.5. The configs do not mention the MTP head.
_DEFAULTS: Json = {"num_key_value_heads": 2, "norm_topk_prob": True, "mtp_num_hidden_layers": 1}


@dataclass(frozen=True, kw_only=True)
class Qwen3Next(qwen3_5.Qwen35):
    @property
    def architecture(self) -> str:
        return ARCHITECTURES["qwen3_next"]

    def weights(self) -> tuple[WeightSpec, ...]:
        return tuple(map(self._as_published, super().weights()))

    def _as_published(self, spec: WeightSpec) -> WeightSpec:
        if spec.name.endswith(".delta.in.weight"):
            return self._joined_by_key_head(spec, "in_proj_qkvz", order=(0, 1, 2, 3))
        if spec.name.endswith(".delta.gates.weight"):  # The weight has a and then b.
            return self._joined_by_key_head(spec, "in_proj_ba", order=(1, 0))
        return spec

    def _joined_by_key_head(self, spec: WeightSpec, projection: str, order: Sequence[int]) -> WeightSpec:
        """The tensor holds each key head's rows of every part. `order` gives each of `spec.parts` its place there."""
        heads, module = self.recurrent.key_heads, spec.sources[0].name.rsplit(".", 2)[0]
        sizes = [spec.parts[order.index(place)] // heads for place in range(len(order))]
        starts = [0, *itertools.accumulate(sizes)]
        head_starts = range(0, spec.shape[0], starts[-1])
        runs = tuple(range(head + starts[place], head + starts[place + 1]) for place in order for head in head_starts)
        return replace(spec, sources=(Source(f"{module}.{projection}.weight", spec.shape),), row_order=runs)


def parse(raw: Json, model_type: str) -> Qwen3Next:
    raw = _DEFAULTS | raw
    experts = parse_experts(raw, "moe_intermediate_size", renormalizes=flag(raw, "norm_topk_prob"), has_shared=True)
    return replace(Qwen3Next(**vars(qwen3_5.parse(raw, "qwen3_5_text"))), experts=with_dense_layers(experts, raw))
