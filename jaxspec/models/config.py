"""The description of a model: everything that shapes its computation, and nothing else."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_max_positions: int
    attention_factor: float
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True


@dataclass(frozen=True)
class LinearScaling:
    factor: float


RopeScaling = Llama3Scaling | YarnScaling | LinearScaling


@dataclass(frozen=True)
class ModelConfig:
    """A Llama-style decoder. Hashable, so that it can be a static argument of a jitted function."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    tie_embeddings: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight by name. Projections are `[out, in]`; `qkv` and `gate_up` are joined along `out`."""
        hidden, inner = self.hidden_size, self.intermediate_size
        projections = {
            "attention.qkv": ((self.num_heads + 2 * self.num_kv_heads) * self.head_dim, hidden, self.qkv_bias),
            "attention.out": (hidden, self.num_heads * self.head_dim, self.out_bias),
            "mlp.gate_up": (2 * inner, hidden, self.mlp_bias),
            "mlp.down": (hidden, inner, self.mlp_bias),
        }
        layer: dict[str, tuple[int, ...]] = {"attention_norm.weight": (hidden,), "mlp_norm.weight": (hidden,)}
        for name, (outputs, inputs, has_bias) in projections.items():
            layer[f"{name}.weight"] = (outputs, inputs)
            if has_bias:
                layer[f"{name}.bias"] = (outputs,)
        if self.qk_norm:
            layer["attention.q_norm.weight"] = layer["attention.k_norm.weight"] = (self.head_dim,)

        shapes: dict[str, tuple[int, ...]] = {"embed.weight": (self.vocab_size, hidden), "norm.weight": (hidden,)}
        shapes |= {f"layers.{i}.{name}": shape for i in range(self.num_layers) for name, shape in layer.items()}
        if not self.tie_embeddings:
            shapes["head.weight"] = (self.vocab_size, hidden)
        return shapes
