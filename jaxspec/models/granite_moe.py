"""Granite MoE: Llama with a mixture of experts in the place of each MLP, and with four multipliers.

No layer or kernel knows of the multipliers. The residual stream is kept divided by `residual_multiplier`, so that the
layers add to it as usual, and the attention's scale is applied with RoPE.
"""

import math
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxspec import checks
from jaxspec.models import llama
from jaxspec.models.base import ForwardPass
from jaxspec.models.published import Json, renamed
from jaxspec.models.published_experts import parse_experts
from jaxspec.specs.caches import Caches
from jaxspec.specs.token_batch import TokenBatch
from jaxspec.specs.weights import Weights
from jaxspec_kernels import Kernels
from jaxspec_kernels.linear import Norm
from jaxspec_kernels.qkv import Rotation

ARCHITECTURES = {"granitemoe": "GraniteMoeForCausalLM"}  # by `model_type`

_MULTIPLIERS = "embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"
_STANDARD_NAMES = {
    ".block_sparse_moe.": ".mlp.",
    ".router.layer.": ".gate.",
    ".router.": ".gate.",
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
}


@dataclass(frozen=True, kw_only=True)
class GraniteMoe(llama.Llama):
    embedding_multiplier: float
    residual_multiplier: float  # of the output of each attention and each MLP
    attention_multiplier: float  # of the scores, in the place of 1 / sqrt(head_dim)
    logits_scaling: float  # divides the logits

    @property
    def architecture(self) -> str:
        return ARCHITECTURES["granitemoe"]

    def standard_name(self, name: str) -> str:
        return renamed(name, _STANDARD_NAMES)

    def embed(self, weights: Weights, tokens: Int[Array, "tokens"]) -> Float[Array, "tokens hidden"]:
        return _scaled(super().embed(weights, tokens), self.embedding_multiplier / self.residual_multiplier)

    def norm(self, weights: Weights, name: str) -> Norm:
        """With its epsilon scaled too, a norm gives the same output for the divided stream."""
        return replace(super().norm(weights, name), eps=self.rms_norm_eps / self.residual_multiplier**2)

    def rotation(self, positions: Array) -> Rotation:
        """Queries and keys each get the square root of the factor by which the scores differ from the usual ones."""
        gain = math.sqrt(self.attention_multiplier * math.sqrt(self.head_dim))
        return Rotation(*(gain * part for part in super().rotation(positions)))

    def forward(
        self, weights: Weights, caches: Caches, batch: TokenBatch, kernels: Kernels, taps: tuple[int, ...] = ()
    ) -> ForwardPass:
        """The final tap includes `logits_scaling`, since drafters and training multiply it by the plain LM head."""
        result = super().forward(weights, caches, batch, kernels, taps)
        factors = [1 / self.logits_scaling if tap == self.num_layers else self.residual_multiplier for tap in taps]
        return result._replace(features=_scaled(result.features, np.repeat(factors, self.hidden_size)))

    def logits(
        self, weights: Weights, hidden: Float[Array, "*tokens hidden"], kernels: Kernels
    ) -> Float[Array, "*tokens vocab"]:
        return super().logits(weights, hidden, kernels) / self.logits_scaling


def parse(raw: Json, model_type: str) -> GraniteMoe:
    experts = parse_experts(raw, "intermediate_size")
    multipliers: Json = {key: checks.number(key, raw.get(key, 1.0), 1e-6, 1e6) for key in _MULTIPLIERS}
    dense = llama.parse(raw | {"mlp_bias": False}, "llama")
    return replace(GraniteMoe(**vars(dense), **multipliers), experts=experts, intermediate_size=experts.active_width)


def _scaled(x: Array, factor: float | np.ndarray) -> Array:
    """Multiplies in float32, since bfloat16 would round the factor."""
    return (x * jnp.asarray(factor, jnp.float32)).astype(x.dtype)
