"""The compiler options that decide how XLA launches a program's kernels on a GPU.

A `cond` makes the host wait for its predicate unless a CUDA graph contains it. So these options put every run of XLA's
own kernels into a graph, however short, and a `cond` must not contain anything that stays outside the graphs.

Collectives stay outside, because a graph's loops and branches cannot hold everything that NCCL may record. A draft loop
with collectives is therefore run by the host, which does not wait, since the number of iterations is fixed.
"""

from typing import Any

from jaxspec.models.base import Network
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
