"""Sizes the pool of pages from the memory that is left, or says why nothing fits."""

import ctypes
import logging
import math
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxspec.config import EngineConfig
from jaxspec.engine.depth import MAX_ADAPTIVE_TOKENS
from jaxspec.engine.limits import SEGMENT_WIDTH, Limits
from jaxspec.loading.placement import AS_STORED, Placement
from jaxspec.models.config import ModelConfig
from jaxspec.step.prefill import SCORED_SEGMENTS
from jaxspec_kernels.attention.reference import MAX_GATHERED_POSITIONS

logger = logging.getLogger("jaxspec")

GIB = 2**30
CPU_POOL_BYTES = 2 * GIB  # a CPU's memory is shared with everything else
LOGIT_COPIES = 6  # the most float32 arrays the size of the logits that sampling holds at once
DEFAULT_SLOTS = {"cpu": 16, "gpu": 256}
DEFAULT_PREFILL_TOKENS = {"cpu": 512, "gpu": 2048}


def plan_limits(
    config: EngineConfig,
    models: Sequence[ModelConfig],
    dtype: DTypeLike,
    *,
    max_depth: int,
    adapts_depth: bool,
    uses_xla_attention: bool,
    device: jax.Device,
    placement: Placement = AS_STORED,
    draft_placement: Placement = AS_STORED,
) -> Limits:
    """`models` are the target, then the drafter if it has weights. All sizes are those on one device."""
    shards = placement.shards
    target, on_cpu, page_size = models[0], device.platform == "cpu", config.block_size
    platform, item_bytes = "cpu" if on_cpu else "gpu", jnp.dtype(dtype).itemsize
    max_len = config.max_model_len or target.max_positions
    if max_len > target.max_positions:
        raise ValueError(f"max_model_len is {max_len}, but the model has only {target.max_positions} positions")
    slots = config.max_num_seqs or DEFAULT_SLOTS[platform]
    prefill_tokens = config.max_num_batched_tokens or DEFAULT_PREFILL_TOKENS[platform]
    prefill_tokens = min(prefill_tokens, slots * -(-max_len // SEGMENT_WIDTH) * SEGMENT_WIDTH)

    step_tokens = slots * (max_depth + 1)
    if adapts_depth:
        step_tokens = min(step_tokens, max(MAX_ADAPTIVE_TOKENS, 2 * slots))
    logit_rows = max(step_tokens, SCORED_SEGMENTS * SEGMENT_WIDTH)
    token_bytes = 4 * (4 * target.intermediate_size // shards + 8 * target.hidden_size)
    activations = max(step_tokens, prefill_tokens) * token_bytes
    if placement.fp8:  # XLA widens one matrix at a time
        activations += max(math.prod(shape) for shape in target.weight_shapes().values()) * item_bytes // shards
    if uses_xla_attention:
        segments = max(slots, prefill_tokens // SEGMENT_WIDTH)
        activations += _gathered_bytes(target, max_len, segments, item_bytes) // shards
    fixed = {
        "the target's weights": placement.size(target, item_bytes),
        "the drafter's weights": sum(draft_placement.size(model, item_bytes) for model in models[1:]),
        "logits": logit_rows * target.vocab_size * 4 * LOGIT_COPIES,
        "activations": activations,
        "slots": slots * max_len * 4 * 4,
    }
    splits = zip(models, (shards, draft_placement.shards), strict=False)
    page_bytes = page_size * item_bytes * sum(2 * m.num_layers * m.num_kv_heads * m.head_dim // n for m, n in splits)
    devices = [device] if placement.mesh is None else placement.mesh.devices.flat
    sharers = shards if on_cpu else 1  # simulated devices have one memory between them
    available = min(available_bytes(each, config.gpu_memory_utilization) for each in devices) // sharers
    affordable = (available - sum(fixed.values())) // page_bytes

    pages_per_request = -(-max_len // page_size)
    least = pages_per_request if config.max_model_len else min(pages_per_request, -(-256 // page_size))
    num_pages = config.num_gpu_blocks_override
    if num_pages is None:
        modest = CPU_POOL_BYTES // sharers // page_bytes if on_cpu else affordable
        num_pages = max(least, min(affordable, modest, slots * pages_per_request))
    elif config.max_model_len and num_pages < pages_per_request:
        raise ValueError(
            f"a request of max_model_len={max_len} needs {pages_per_request} pages of {page_size} tokens, but "
            f"num_gpu_blocks_override is {num_pages}; raise that, or lower max_model_len"
        )
    if num_pages > affordable:
        parts = fixed | {f"a cache of {num_pages * page_size} tokens": num_pages * page_bytes}
        raise ValueError(_out_of_memory(parts, available, config, on_cpu))
    if num_pages < pages_per_request:
        max_len = max(2, num_pages * page_size)
        logger.warning("max_model_len is %d, which is what the cache holds; set it to ask for another", max_len)
    return Limits(max_len, slots, prefill_tokens, page_size, num_pages, not on_cpu, uses_xla_attention)


def available_bytes(device: jax.Device, utilization: float) -> int:
    stats = device.memory_stats()
    if not stats or "bytes_limit" not in stats:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**62
    limit = stats["bytes_limit"]  # what JAX's allocator has reserved
    return int(min(limit, utilization * (_card_bytes(device) or limit))) - stats["bytes_in_use"]


def _card_bytes(device: jax.Device) -> int:
    """The card's whole memory, which JAX does not tell; 0 if CUDA does not either."""
    size = ctypes.c_size_t(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(size), device.local_hardware_id)
    except OSError:
        return 0
    return size.value


def _gathered_bytes(model: ModelConfig, context: int, segments: int, item_bytes: int) -> int:
    """The XLA attention holds two copies of the keys and values that it gathers, and two of their scores."""
    positions = min(segments * context, max(context, MAX_GATHERED_POSITIONS))
    return positions * 2 * (2 * model.num_kv_heads * model.head_dim * item_bytes + SEGMENT_WIDTH * model.num_heads * 4)


def _out_of_memory(parts: dict[str, int], available: int, config: EngineConfig, on_cpu: bool) -> str:
    advice = ["lower max_model_len, max_num_seqs or max_num_batched_tokens"]
    advice += ["lower num_gpu_blocks_override"] if config.num_gpu_blocks_override else []
    advice += ["use dtype='bfloat16'"] if on_cpu else ["raise gpu_memory_utilization"]
    breakdown = ", ".join(f"{size / GIB:.2f} for {name}" for name, size in parts.items() if size)
    where = " on each device" if config.tensor_parallel_size > 1 else ""
    return (
        f"not enough memory{where}: {sum(parts.values()) / GIB:.2f} GiB are needed ({breakdown}) and "
        f"{available / GIB:.2f} are available; {', '.join(advice)}, or use a smaller model"
    )
