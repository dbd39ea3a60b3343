"""Sizes the pool of pages from the memory that is left, or says why nothing fits."""

import ctypes
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxspec.config import EngineConfig
from jaxspec.drafters.needs import DrafterNeeds
from jaxspec.engine.device.images import image_bytes
from jaxspec.engine.scheduling.depth import MAX_ADAPTIVE_TOKENS
from jaxspec.engine.scheduling.grammar_pool import POOL_BYTES
from jaxspec.engine.scheduling.limits import SEGMENT_WIDTH, Limits, WindowLimits
from jaxspec.loading.placement import DEFAULT_PLACEMENT, Placement
from jaxspec.models.base import Model
from jaxspec.specs.caches import ArraySpecs, arrays_of, bytes_per, sliding_arrays
from jaxspec.specs.weights import WeightSpec, projections_of
from jaxspec.step.prefill import SCORED_SEGMENTS
from jaxspec_kernels import experts
from jaxspec_kernels.linear import FP8

logger = logging.getLogger("jaxspec")

GIB = 2**30
CPU_POOL_BYTES = 2 * GIB  # a CPU's memory is shared with everything else on the machine
LOGIT_COPIES = 6  # the most float32 arrays the size of the logits that sampling holds at once
PENALTY_COPIES = 2  # beside those, the most arrays that hold a number for each row and token id
BYTES_PER_POSITION = 16  # for each position of a slot: token, predicted token, page number and scan scratch
MAX_SLOT_STATE_SHARE = 0.5  # without max_num_seqs, slot state gets at most this share of the free memory
SNAPSHOT_SHARE = 0.2  # snapshots get at most this share of the memory that would otherwise hold pages
SNAPSHOTS_PER_SLOT = 4
UNCONFIRMED_ROUNDS = 12  # a request's window has room for the tokens of this many rounds that are still in flight
TYPICAL_WINDOWS = 4  # the two pools serve equally many requests that are this many windows long
DEFAULT_SLOTS = {"cpu": 16, "gpu": 256}
DEFAULT_PREFILL_TOKENS = {"cpu": 512, "gpu": 2048}


class DrafterMemory(NamedTuple):
    weights: tuple[WeightSpec, ...] = ()  # only those that it does not share with the target
    state: ArraySpecs = ()
    placement: Placement = DEFAULT_PLACEMENT
    fp8_copies: tuple[WeightSpec, ...] = ()  # of the target's weights
    needs: DrafterNeeds = DrafterNeeds()


def plan_limits(
    config: EngineConfig,
    target: Model,
    dtype: DTypeLike,
    *,
    max_depth: int,
    adapts_depth: bool,
    uses_xla_attention: bool,
    device: jax.Device,
    placement: Placement = DEFAULT_PLACEMENT,
    drafter: DrafterMemory | None = None,
    max_image_tokens: int = 0,
    loaded_bytes: int = 0,
) -> Limits:
    """All sizes in bytes are those on one device. Once the weights are loaded, `loaded_bytes` is what they took."""
    drafter, on_cpu, page_size = drafter or DrafterMemory(), device.platform == "cpu", config.block_size
    platform = "cpu" if on_cpu else "gpu"
    max_len = config.max_model_len or target.max_positions
    if max_len > target.max_positions:
        raise ValueError(f"max_model_len is {max_len}, but the model has only {target.max_positions} positions")

    devices = [device] if placement.mesh is None else placement.mesh.devices.flat
    devices_per_memory = placement.shards if on_cpu else 1  # simulated devices have one memory between them
    available = min(available_bytes(each, config.gpu_memory_utilization) for each in devices) // devices_per_memory
    available += loaded_bytes
    copies = [spec for spec in drafter.fp8_copies if placement.scales_of(spec) is None]
    fixed = {
        "the target's weights": placement.size(target.weights(), dtype),
        "the drafter's weights": drafter.placement.size(drafter.weights, dtype) + placement.size(copies, FP8),
    }
    # The allocator gives an array a whole gap that is a little too large. Quantizing on the device leaves many gaps.
    fixed["gaps between weights"] = max(0, loaded_bytes - sum(fixed.values()))
    states = [(arrays_of(target.caches(), page_size), placement.shards), (drafter.state, drafter.placement.shards)]
    sliding = sliding_arrays(states[0][0])  # A drafter's sliding layers keep all their pages.
    window_page_bytes = bytes_per("page", sliding, dtype, placement.shards)
    page_bytes = max(1, sum(bytes_per("page", specs, dtype, shards) for specs, shards in states) - window_page_bytes)
    slot_bytes = sum(bytes_per("slot", specs, dtype, shards) for specs, shards in states)

    affordable_slots = int(MAX_SLOT_STATE_SHARE * (available - sum(fixed.values()))) // max(1, slot_bytes)
    slots = config.max_num_seqs or max(1, min(DEFAULT_SLOTS[platform], affordable_slots))
    prefill_tokens = config.max_num_batched_tokens or DEFAULT_PREFILL_TOKENS[platform]
    prefill_tokens = min(prefill_tokens, slots * -(-max_len // SEGMENT_WIDTH) * SEGMENT_WIDTH)
    step_tokens = slots * (max_depth + 1)
    if adapts_depth:
        step_tokens = min(step_tokens, max(MAX_ADAPTIVE_TOKENS, 2 * slots))

    tokens = max(step_tokens, prefill_tokens)
    activations = _activation_bytes(target, placement, dtype, tokens)
    activations += max(_expert_bytes(specs, dtype, tokens) for specs in (target.weights(), drafter.weights))
    if uses_xla_attention:
        sizes = max(slots, prefill_tokens // SEGMENT_WIDTH), SEGMENT_WIDTH, max_len, jnp.dtype(dtype).itemsize
        activations += max(cache.xla_scratch_bytes(*sizes) for cache in target.caches()) // placement.shards
    record_bytes = sum(cache.record_bytes(jnp.dtype(dtype).itemsize) for cache in target.caches())
    logit_rows = max(step_tokens, SCORED_SEGMENTS * SEGMENT_WIDTH) * LOGIT_COPIES + slots * PENALTY_COPIES
    fixed |= {
        "records": bool(max_depth) * step_tokens * record_bytes // placement.shards,
        "logits": logit_rows * target.vocab_size * 4,
        "activations": activations,
        "grammars": POOL_BYTES,
        "slots": slots * (max_len * BYTES_PER_POSITION + slot_bytes),
        "lookups": slots * drafter.needs.searches * (max_len + drafter.needs.searched_tokens) * 4,  # their scores
    }
    if target.vision is not None:
        largest_image = min(max_image_tokens, max_len)
        fixed["images"] = image_bytes(target.vision, largest_image, prefill_tokens, jnp.dtype(dtype).itemsize)
    pages_per_request = -(-max_len // page_size)
    least = pages_per_request if config.max_model_len else min(pages_per_request, -(-256 // page_size))
    num_pages, num_snapshots = config.num_gpu_blocks_override, 0
    snapshot_bytes = bytes_per("slot", states[0][0], dtype, placement.shards)
    if snapshot_bytes and config.enable_prefix_caching:
        spare = available - sum(fixed.values()) - (num_pages or least) * page_bytes
        spare = min(spare, CPU_POOL_BYTES // devices_per_memory) if on_cpu else spare
        num_snapshots = max(0, min(SNAPSHOTS_PER_SLOT * slots, int(SNAPSHOT_SHARE * spare) // snapshot_bytes))
        fixed["snapshots"] = num_snapshots * snapshot_bytes
    windows = WindowLimits()
    if sliding:
        windows = _least_windows(
            max(spec.window or 0 for spec in sliding), max_depth, max_len, prefill_tokens, page_size
        )
        spare = available - sum(fixed.values()) - (num_pages or least) * page_bytes
        spare = min(spare, CPU_POOL_BYTES // devices_per_memory) if on_cpu else spare
        typical_pages = 0 if num_pages else min(pages_per_request, TYPICAL_WINDOWS * windows.pages_per_request)
        request_bytes = windows.pages_per_request * window_page_bytes + typical_pages * page_bytes
        # Windows beyond those of the slots serve the prefix cache.
        most_windows = slots * (2 if config.enable_prefix_caching else 1)
        count = max(1, min(most_windows, (spare - windows.prefill_pages * window_page_bytes) // request_bytes))
        windows = replace(windows, shared_pages=count * windows.pages_per_request)
        fixed["sliding windows"] = windows.num_pages * window_page_bytes

    affordable = (available - sum(fixed.values())) // page_bytes
    if num_pages is None:
        most = CPU_POOL_BYTES // devices_per_memory // page_bytes if on_cpu else affordable
        num_pages = max(least, min(affordable, most, slots * pages_per_request))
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
    shape = max_len, slots, prefill_tokens, page_size, num_pages
    max_image_tokens = min(max_image_tokens, max_len)
    return Limits(*shape, not on_cpu, uses_xla_attention, num_snapshots, max_image_tokens, snapshot_bytes > 0, windows)


def warn_of_reductions(limits: Limits, config: EngineConfig, target: Model) -> None:
    """Says which defaults the memory was too small for."""
    if limits.has_slot_state and config.enable_prefix_caching and not limits.num_snapshots:
        logger.warning("prefix caching is off: no snapshot of the model's state fits in memory")
    if limits.max_model_len < (config.max_model_len or target.max_positions):
        message = "max_model_len is %d, which is what the cache holds; set it to ask for another"
        logger.warning(message, limits.max_model_len)


def bytes_in_use(device: jax.Device) -> int:
    """It is 0 on a CPU, whose allocator does not say."""
    return (device.memory_stats() or {}).get("bytes_in_use", 0)


def available_bytes(device: jax.Device, utilization: float) -> int:
    stats = device.memory_stats()
    if not stats or "bytes_limit" not in stats:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**62
    limit = stats["bytes_limit"]  # what JAX's allocator has reserved
    return int(min(limit, utilization * (_card_bytes(device) or limit))) - stats["bytes_in_use"]


def _card_bytes(device: jax.Device) -> int:
    """The card's total memory, or 0 if it is unknown. JAX does not report it, so this asks the CUDA driver."""
    size = ctypes.c_size_t(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(size), device.local_hardware_id)
    except OSError:
        return 0
    return size.value


def _least_windows(window: int, max_depth: int, max_len: int, prefill_tokens: int, page_size: int) -> WindowLimits:
    """A pool for one request. It has two extra pages, since a window and a chunk may each begin within a page."""
    longest = -(-max_len // page_size)
    per_request = min(longest, -(-(window + UNCONFIRMED_ROUNDS * (max_depth + 1)) // page_size) + 2)
    return WindowLimits(
        window, per_request, per_request, -(-prefill_tokens // page_size) if per_request < longest else 0
    )


def _activation_bytes(target: Model, placement: Placement, dtype: DTypeLike, tokens: int) -> int:
    size = tokens * 4 * (4 * target.intermediate_size // placement.shards + 8 * target.hidden_size)
    # XLA converts one FP8 matrix at a time to the engine's dtype.
    largest = max((spec.size for spec in projections_of(target.weights()) if placement.scales_of(spec)), default=0)
    return size + largest * jnp.dtype(dtype).itemsize // placement.shards


def _expert_bytes(specs: Iterable[WeightSpec], dtype: DTypeLike, tokens: int) -> int:
    """The temporary memory of one layer's experts. Most of it is for their outputs, which every device has whole."""
    stacks = {(spec.shape, spec.num_experts, spec.experts_per_token) for spec in specs if spec.num_experts}
    return sum(experts.scratch_bytes(tokens, *stack, jnp.dtype(dtype).itemsize) for stack in stacks)


def _out_of_memory(parts: dict[str, int], available: int, config: EngineConfig, on_cpu: bool) -> str:
    advice = ["lower max_model_len, max_num_seqs or max_num_batched_tokens"]
    advice += ["lower num_gpu_blocks_override"] if config.num_gpu_blocks_override else []
    advice += ["drop the drafter (--drafter none)"] if parts["the drafter's weights"] else []
    advice += ["use dtype='bfloat16'"] if on_cpu else ["raise gpu_memory_utilization"]
    breakdown = ", ".join(f"{size / GIB:.2f} for {name}" for name, size in parts.items() if size)
    where = " on each device" if config.tensor_parallel_size > 1 else ""
    return (
        f"not enough memory{where}: {sum(parts.values()) / GIB:.2f} GiB are needed ({breakdown}) and "
        f"{available / GIB:.2f} are available; {', '.join(advice)}, or use a smaller model"
    )
