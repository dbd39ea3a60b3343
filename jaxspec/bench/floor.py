"""The least time that a step could take on this device."""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxspec.drafters.draft_model import DraftModel
from jaxspec.drafters.head import HeadDrafter
from jaxspec.models.config import ModelConfig
from jaxspec.step.state import Setup
from jaxspec_kernels.linear.reference import matmul


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    def seconds_for(self, num_bytes: int, flops: int) -> float:
        return max(num_bytes / self.bytes_per_second, flops / self.flops_per_second)


@functools.cache
def measure_ceilings(dtype: DTypeLike) -> Ceilings:
    on_cpu, key = jax.default_backend() == "cpu", jax.random.key(0)
    block = jnp.tile(jax.random.normal(key, (1 << 10, 4096), dtype), (32 if on_cpu else 512, 1))
    square = jax.random.normal(key, (1024 if on_cpu else 8192,) * 2, dtype)
    # Whichever reads faster: a reduction on a GPU, a product with a vector on a CPU.
    readers = (jnp.max, lambda x: matmul(x[:1], x, dtype) if on_cpu else jnp.sum(x, dtype=jnp.float32))
    read = min(_best_seconds(jax.jit(reader), block, calls=8 if on_cpu else 32) for reader in readers)
    multiply = _best_seconds(jax.jit(lambda x: matmul(x, x, dtype)), square)
    return Ceilings(block.nbytes / read, 2 * len(square) ** 3 / multiply)


def floor_seconds(
    setup: Setup, ceilings: Ceilings, dtype: DTypeLike, batch: int, context: int, depth: int, *, fp8: bool = False
) -> float:
    """The larger of bytes over bandwidth and operations over matmul rate, summed over the step's passes."""
    passes = [(setup.target, depth + 1)]
    if isinstance(setup.drafter, DraftModel):
        passes += [(setup.drafter.config, 1)] * depth
    elif isinstance(setup.drafter, HeadDrafter) and depth > 0:
        head = setup.drafter.config
        passes += [(head, depth + 1)] if head.drafts_blocks else [(head, 1)] * depth
    works = (_work(model, batch, width, context) for model, width in passes)
    weights, others, flops = map(sum, zip(*works, strict=True))
    if isinstance(setup.drafter, HeadDrafter):  # it fuses the target's features once a step
        weights += math.prod(setup.drafter.config.weight_shapes().get("fc.weight", (0,)))
    item_bytes = jnp.dtype(dtype).itemsize
    return ceilings.seconds_for(weights * (1 if fp8 else item_bytes) + others * item_bytes, flops)


def prefill_floor_seconds(model: ModelConfig, ceilings: Ceilings, dtype: DTypeLike, tokens: int) -> float:
    """A token sees half of the prompt on average, and only the last one needs logits."""
    weights, others, flops = _work(model, 1, tokens, tokens // 2)
    unneeded = 2 * (tokens - 1) * model.vocab_size * model.hidden_size
    return ceilings.seconds_for((weights + others) * jnp.dtype(dtype).itemsize, flops - unneeded)


def _work(model: ModelConfig, batch: int, width: int, context: int) -> tuple[int, int, int]:
    """The weights multiplied by, the other values read and the operations done in one pass."""
    sizes = {name: math.prod(shape) for name, shape in model.weight_shapes().items()}
    layers = sum(size for name, size in sizes.items() if name.startswith("layers."))
    weights = layers + sizes.get("head.weight", model.vocab_size * model.hidden_size)
    per_head = 2 * model.num_layers * model.head_dim * context * batch
    others = batch * width * model.hidden_size + per_head * model.num_kv_heads
    return weights, others, 2 * width * (batch * weights + per_head * model.num_heads)


def _best_seconds(function: Callable, argument: jax.Array, calls: int = 8) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready([function(argument) for _ in range(calls)])
        times.append((time.perf_counter() - start) / calls)
    return min(times)
