"""Which devices an engine runs on, and which of its models are split among them."""

import jax
from jax.sharding import Mesh

from jaxspec.config import EngineConfig
from jaxspec.models.config import ModelConfig
from jaxspec.models.head_config import HeadConfig
from jaxspec.models.shards import AXIS, why_indivisible


def choose_mesh(shards: int, target: ModelConfig) -> Mesh | None:
    """None for one device, whose programs need no `shard_map`."""
    if shards == 1:
        return None
    if reason := why_indivisible(target, shards):
        raise ValueError(f"tensor_parallel_size={shards} does not divide the model: {reason}")
    devices = jax.devices()
    if shards > len(devices):
        found = f"{len(devices)} ({devices[0].device_kind})"
        raise ValueError(f"tensor_parallel_size={shards} needs as many devices, and JAX finds {found}")
    return Mesh(devices[:shards], (AXIS,))


def splits_drafter(config: EngineConfig, drafter: ModelConfig | None) -> bool:
    """If not, every device runs the whole drafter."""
    speculative = config.speculative_config
    if speculative is None or drafter is None or speculative.draft_tensor_parallel_size == 1:
        return False
    if speculative.disable_padded_drafter_batch and isinstance(drafter, HeadConfig) and not drafter.drafts_blocks:
        return False  # EAGLE's layers then run inside a `cond`, where no collective may be
    return why_indivisible(drafter, config.tensor_parallel_size) is None
