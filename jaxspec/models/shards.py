"""How a model is split among devices: attention by head, the MLP by width, and the LM head by token.

A device holds a shard of those weights and the whole of the others. Between layers, all hold the same states.
"""

import jax
from jax.sharding import PartitionSpec

from jaxspec.models.config import ModelConfig

AXIS = "shards"
WHOLE, BY_OUTPUT, BY_INPUT = PartitionSpec(), PartitionSpec(AXIS), PartitionSpec(None, AXIS)


def why_indivisible(config: ModelConfig, shards: int) -> str | None:
    sizes = {
        "number of attention heads": config.num_heads,
        "number of KV heads": config.num_kv_heads,
        "MLP width": config.intermediate_size,
    }
    return next((f"its {name} is {size}" for name, size in sizes.items() if size % shards), None)


def weight_spec(name: str, shape: tuple[int, ...], shards: int) -> PartitionSpec:
    """A bias or a scale goes with its projection's outputs."""
    if ".qkv." in name or ".gate_up." in name or (name.startswith("head.") and shape[0] % shards == 0):
        return BY_OUTPUT
    return BY_INPUT if name.endswith((".out.weight", ".down.weight")) else WHOLE


def state_spec(array: jax.ShapeDtypeStruct) -> PartitionSpec:
    """Pages, which alone have five axes, are split by KV head."""
    return PartitionSpec(None, AXIS) if array.ndim == 5 else WHOLE


def joined_sizes(config: ModelConfig, name: str) -> list[int]:
    """The outputs of each projection that a weight joins. Empty for any other weight."""
    if ".qkv." in name:
        return [heads * config.head_dim for heads in (config.num_heads, config.num_kv_heads, config.num_kv_heads)]
    return [config.intermediate_size] * 2 if ".gate_up." in name else []
