"""The gated MLP (SwiGLU), with the norm before it and the residual connection round it."""

from flax import nnx
from jaxtyping import Array, Float

from jaxspec.layers.config import DecoderConfig
from jaxspec.layers.linear import BY_INPUT, BY_OUTPUT, Linear, ResidualLinear, linear_weights
from jaxspec.specs.weights import Weights, WeightSpec
from jaxspec_kernels import Kernels


def mlp_projections(layer: str, published_layer: str, config: DecoderConfig) -> list[WeightSpec]:
    hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
    gate_up = {f"{published_layer}.mlp.{part}_proj": inner for part in ("gate", "up")}
    down = {f"{published_layer}.mlp.down_proj": hidden}
    return [
        *linear_weights(f"{layer}.mlp.gate_up", gate_up, hidden, bias=bias, shard_axis=BY_OUTPUT),
        *linear_weights(f"{layer}.mlp.down", down, inner, bias=bias, shard_axis=BY_INPUT, init="residual"),
    ]


class MLP(nnx.Module):
    def __init__(self, weights: Weights, layer: str, config: DecoderConfig, kernels: Kernels) -> None:
        self.norm = config.norm(weights, f"{layer}.mlp_norm")
        self.gate_up = Linear(weights, f"{layer}.mlp.gate_up", kernels, config.fp8.activations)
        self.down = ResidualLinear(
            weights, f"{layer}.mlp.down", config.intermediate_size, kernels, config.fp8.activations
        )

    def __call__(self, x: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens hidden"]:
        return self.down.add_to(x, self.gate_up(x, norm=self.norm, gated=True))
