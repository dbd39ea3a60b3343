"""The least time that a step could take on this device."""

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


def measure_ceilings(dtype: DTypeLike) -> Ceilings:
    on_cpu, key = jax.default_backend() == "cpu", jax.random.key(0)
    block = jnp.tile(jax.random.normal(key, (1 << 10, 4096), dtype), (32 if on_cpu else 512, 1))
    square = jax.random.normal(key, (1024 if on_cpu else 8192,) * 2, dtype)
    # Whichever reads faster: a reduction on a GPU, a product with a vector on a CPU.
    readers = (jnp.max, lambda x: matmul(x[:1], x, dtype))
    read = min(_best_seconds(jax.jit(reader), block) for reader in readers)
    multiply = _best_seconds(jax.jit(lambda x: matmul(x, x, dtype)), square)
    return Ceilings(block.nbytes / read, 2 * len(square) ** 3 / multiply)


def floor_seconds(setup: Setup, ceilings: Ceilings, dtype: DTypeLike, batch: int, context: int, depth: int) -> float:
    """The larger of bytes over bandwidth and operations over matmul rate, summed over the step's passes."""
    passes = [(setup.target, depth + 1)]
    if isinstance(setup.drafter, DraftModel):
        passes += [(setup.drafter.config, 1)] * depth
    elif isinstance(setup.drafter, HeadDrafter) and depth > 0:
        head = setup.drafter.config
        passes += [(head, depth + 1)] if head.drafts_blocks else [(head, 1)] * depth
    values, flops = map(sum, zip(*(_work(model, batch, width, context) for model, width in passes), strict=True))
    if isinstance(setup.drafter, HeadDrafter):  # it fuses the target's features once a step
        values += math.prod(setup.drafter.config.weight_shapes().get("fc.weight", (0,)))
    return max(values * jnp.dtype(dtype).itemsize / ceilings.bytes_per_second, flops / ceilings.flops_per_second)


def _work(model: ModelConfig, batch: int, width: int, context: int) -> tuple[int, int]:
    """The values read and the operations done in one pass."""
    sizes = {name: math.prod(shape) for name, shape in model.weight_shapes().items()}
    layers = sum(size for name, size in sizes.items() if name.startswith("layers."))
    weights = layers + sizes.get("head.weight", model.vocab_size * model.hidden_size)
    per_head = 2 * model.num_layers * model.head_dim * context * batch
    values = weights + batch * width * model.hidden_size + per_head * model.num_kv_heads
    return values, 2 * width * (batch * weights + per_head * model.num_heads)


def _best_seconds(function: Callable, argument: jax.Array, calls: int = 8) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready([function(argument) for _ in range(calls)])
        times.append((time.perf_counter() - start) / calls)
    return min(times)
