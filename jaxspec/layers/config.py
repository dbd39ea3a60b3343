"""The sizes and options of a stack of decoder layers."""

from dataclasses import dataclass

from jaxtyping import Array

from jaxspec.layers.rope import RopeScaling, rotation_at
from jaxspec.specs.caches import PagedKV
from jaxspec_kernels.qkv import Rotation


@dataclass(frozen=True)
class DecoderConfig:
    """Native checkpoints store these fields, so their names and defaults must never change."""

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

    @property
    def attention_cache(self) -> PagedKV:
        return PagedKV(self.num_heads, self.num_kv_heads, self.head_dim)

    def rotation(self, positions: Array) -> Rotation:
        return rotation_at(positions, self.head_dim, self.rope_theta, self.rope_scaling)

    def ignores_tensor(self, name: str) -> bool:
        """Older checkpoints store RoPE's frequencies, which `rotation` computes."""
        return name.endswith("rotary_emb.inv_freq")

    def why_indivisible(self, shards: int) -> str | None:
        """Attention is split among devices by head, and the MLP by width."""
        sizes = {
            "number of attention heads": self.num_heads,
            "number of KV heads": self.num_kv_heads,
            "MLP width": self.intermediate_size,
        }
        return next((f"its {name} is {size}" for name, size in sizes.items() if size % shards), None)
