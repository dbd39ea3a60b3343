"""The compiler options that decide how XLA launches a program's kernels on a GPU.

A `cond` makes the host wait for its predicate unless a CUDA graph contains it. So these options put every run of XLA's
own kernels into a graph, however short, and a `cond` must not contain anything that stays outside the graphs.

Collectives stay outside, because a graph's loops and branches cannot hold everything that NCCL may record. A draft loop
with collectives is therefore run by the host, which does not wait, since the number of iterations is fixed.
"""

from typing import Any

from jaxspec.engine.scheduling.limits import Limits
from jaxspec.models.base import Network
from jaxspec.specs.weights import Weights, WeightSpec
from jaxspec.step.state import StepConfig
from jaxspec_kernels.linear import wants_kernels

# The whole program is one graph, or one between each two collectives. This is the least work for the host.
ONE_GRAPH: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,DYNAMIC_SLICE_FUSION",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_enable_command_buffers_during_profiling": True,
}

# The host launches the Pallas kernels one by one, so that each can start before the previous one ends. In a graph they
# cannot, because XLA wraps each in a subgraph.
OVERLAPPED = ONE_GRAPH | {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CONDITIONAL,WHILE",
    "xla_gpu_enable_cub_radix_sort": False,  # this sort would stay outside the graphs, and logprobs sort in a `cond`
}

# Kernels that do not depend on each other run side by side. Recurrent layers have many short ones, such as the commits.
CONCURRENT = ONE_GRAPH | {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}

# Beside the Pallas kernels, XLA is left with large products, for which cuBLAS's own choice is as fast as any. Timing
# the alternatives would take most of the compile time, and memory that the pages may have taken.
NO_AUTOTUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

# A GPU reads this many bytes of weights in about 3 ms, which a slow host needs to launch a step and collect its result.
MAX_SHORT_STEP_BYTES = 10e9
ROUNDS_OF_SHORT_STEPS = 4  # so a program for such a model runs this many rounds
MIN_MLP_WEIGHTS = 100e6  # the GPU finishes a smaller layer before the host has launched the next one


def overlap_is_faster(config: StepConfig, tokens: int) -> bool:
    """Whether a decoding step of this many tokens is faster with OVERLAPPED than with ONE_GRAPH."""
    if config.needs.has_kernels_in_cond or not wants_kernels(tokens, config.kernels):
        return False
    networks: list[tuple[Network, int]] = [(config.target, config.target_shards)]
    # Draft networks (those with taps) are left out: they have too few layers to affect the choice.
    if config.drafter is not None and config.drafter.network is not None and not config.needs.taps:
        networks.append((config.drafter.network, config.drafter_shards))
    return all(3 * each.hidden_size * each.intermediate_size / shards >= MIN_MLP_WEIGHTS for each, shards in networks)


def mixing_pays(limits: Limits) -> bool:
    """A CPU gains nothing from sharing a read of the weights, and XLA's attention would need several programs."""
    return limits.padding_is_cheap and not limits.has_context_buckets


def rounds_per_launch(config: StepConfig, weights: Weights) -> int:
    """How many rounds of a small batch one program should run on a GPU."""

    def bytes_read(spec: WeightSpec) -> float:
        return spec.size_for_a_token / spec.size * weights[spec.name].size * weights[spec.name].dtype.itemsize

    read = sum(bytes_read(spec) for spec in config.target.weights() if spec.projection is not None)
    return ROUNDS_OF_SHORT_STEPS if read <= MAX_SHORT_STEP_BYTES and config.mesh is None else 1
