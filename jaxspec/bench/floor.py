"""The floor: the least time that a step could take, given the device's memory bandwidth and its matmul rate.

It counts only projections and caches. Norms, biases, embedding lookups and sampling are left out.

One token reads a known number of experts. For more tokens, the floor needs the count that `routing.py` measures.
"""

import functools
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxspec.drafters.base import Pass
from jaxspec.models.base import Model
from jaxspec.specs.caches import CacheSpec, PagedKV, bytes_per
from jaxspec.specs.weights import Weights, WeightSpec, projections_of
from jaxspec.step.state import EngineWeights, StepConfig
from jaxspec_kernels.linear.packed import packing_of
from jaxspec_kernels.linear.reference import matmul

# For a layer's number of experts and a pass's number of tokens, the mean number of experts that the layer reads.
Touched = Mapping[tuple[int, int], float]


class DeviceRates(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    def seconds_for(self, num_bytes: float, flops: float) -> float:
        return max(num_bytes / self.bytes_per_second, flops / self.flops_per_second)


@functools.cache
def measure_rates(dtype: DTypeLike) -> DeviceRates:
    on_cpu, key = jax.default_backend() == "cpu", jax.random.key(0)
    block = jnp.tile(jax.random.normal(key, (1 << 10, 4096), dtype), (32 if on_cpu else 512, 1))
    square = jax.random.normal(key, (1024 if on_cpu else 8192,) * 2, dtype)
    # Take the faster of two ways to read memory. That is usually a reduction on a GPU, and a product on a CPU.
    readers = (jnp.max, lambda x: matmul(x[:1], x, dtype) if on_cpu else jnp.sum(x, dtype=jnp.float32))
    read = min(_best_seconds(jax.jit(reader), block, calls=8 if on_cpu else 32) for reader in readers)
    multiply = _best_seconds(jax.jit(lambda x: matmul(x, x, dtype)), square)
    return DeviceRates(block.nbytes / read, 2 * len(square) ** 3 / multiply)


def floor_seconds(
    config: StepConfig,
    weights: EngineWeights,
    rates: DeviceRates,
    dtype: DTypeLike,
    batch: int,
    context: int,
    depth: int,
    touched: Touched | None = None,
) -> float | None:
    """Returns the floor of a decoding step, or None if it needs a count of experts that `touched` lacks."""
    passes, touched = step_passes(config, batch, depth), touched or {}
    if any(depends_on_routing(each, batch) - touched.keys() for each in passes):
        return None
    work = [
        _bytes_and_flops(each, weights.drafter if i else weights.target, dtype, batch, context, touched)
        for i, each in enumerate(passes)
    ]
    return rates.seconds_for(*map(sum, zip(*work, strict=True)))


def step_passes(config: StepConfig, batch: int, depth: int) -> list[Pass]:
    """The target's pass, and then the drafter's."""
    target = Pass(config.target.weights(), config.target.caches(), config.needs.token_budget(batch, depth) // batch)
    return [target, *([] if config.drafter is None else config.drafter.passes(depth))]


def prefill_floor_seconds(
    model: Model, weights: Weights, rates: DeviceRates, dtype: DTypeLike, tokens: int
) -> float | None:
    """Returns the floor of a prefill. A token attends to half the prompt on average, and only the last needs logits."""
    work = Pass(model.weights(), model.caches(), tokens)
    if depends_on_routing(work, 1):
        return None
    num_bytes, flops = _bytes_and_flops(work, weights, dtype, 1, tokens // 2, {})
    return rates.seconds_for(num_bytes, flops - 2 * (tokens - 1) * model.vocab_size * model.hidden_size)


def depends_on_routing(work: Pass, batch: int) -> set[tuple[int, int]]:
    """The keys of `Touched` that the floor of this pass needs."""
    tokens = batch * work.width
    return {(spec.num_experts, tokens) for spec in work.weights if spec.num_experts and tokens > 1}


def _share_read(spec: WeightSpec, tokens: int, touched: Touched) -> float:
    if spec.num_experts and tokens > 1:
        return touched[spec.num_experts, tokens] / spec.num_experts
    return spec.size_for_a_token / spec.size


def _stored_bytes(spec: WeightSpec, weights: Weights, dtype: DTypeLike) -> int:
    """The scales of FP8 are too few to count. Those of a 4-bit weight add 3% or more."""
    if spec.scale_name not in weights:
        return spec.size * jnp.dtype(dtype).itemsize
    values, scales = weights[spec.name], weights[spec.scale_name]
    return spec.size if packing_of(values, scales) is None else values.nbytes + scales.nbytes


def _cache_bytes(cache: CacheSpec, dtype: DTypeLike, context: int) -> int:
    """A row reads the positions that it can see. It reads and writes its recurrent state."""
    arrays, visible = cache.arrays(page_size=1), cache.visible(context) if isinstance(cache, PagedKV) else context
    return visible * bytes_per("page", arrays, dtype) + 2 * bytes_per("slot", arrays, dtype)


def _bytes_and_flops(
    work: Pass, weights: Weights, dtype: DTypeLike, batch: int, context: int, touched: Touched
) -> tuple[float, int]:
    matrices, tokens = projections_of(work.weights), batch * work.width
    weight_bytes = sum(_stored_bytes(spec, weights, dtype) * _share_read(spec, tokens, touched) for spec in matrices)
    cache_bytes = sum(_cache_bytes(cache, dtype, context) for cache in work.caches)
    cache_flops = sum(cache.operations_per_token(context) for cache in work.caches)
    token_flops = 2 * sum(spec.size_for_a_token for spec in matrices) + cache_flops
    return weight_bytes + batch * cache_bytes, tokens * token_flops


def _best_seconds(function: Callable, argument: jax.Array, calls: int = 8) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready([function(argument) for _ in range(calls)])
        times.append((time.perf_counter() - start) / calls)
    return min(times)
