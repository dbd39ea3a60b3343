"""How XLA launches a program's kernels on a GPU.

Outside a CUDA graph, a `cond` makes the host wait for its predicate. So even the smallest run of XLA's own kernels is
captured, and no `cond` holds a kernel that is not.

Collectives are left out of the graphs, since a graph's loops and branches cannot hold all that NCCL may record. So no
`cond` holds one, and a draft loop that does is run by the host, which knows its count and so reads nothing back.
"""

from typing import Any

from jaxspec.drafters.draft_model import DraftModel
from jaxspec.drafters.head import HeadDrafter
from jaxspec.step.state import Setup
from jaxspec_kernels.linear import wants_kernels

# The whole program is one graph, or one between each two collectives, which is cheapest for the host.
ONE_GRAPH: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,DYNAMIC_SLICE_FUSION",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_enable_command_buffers_during_profiling": True,
}

# The host launches the Pallas kernels one by one. Only so can each start while the one before it still runs: a graph
# holds each in a subgraph of its own.
OVERLAPPED = ONE_GRAPH | {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CONDITIONAL,WHILE",
    "xla_gpu_enable_cub_radix_sort": False,  # it is launched as the Pallas kernels are, and logprobs sort in a `cond`
}

MIN_MLP_WEIGHTS = 100e6  # a smaller layer is over before the host has launched the next


def overlap_pays(setup: Setup, tokens: int) -> bool:
    drafter = setup.drafter
    packs = isinstance(drafter, HeadDrafter) and drafter.packs  # it has kernels in a `cond`
    if packs or not wants_kernels(tokens, setup.kernels):
        return False
    shards = 1 if setup.mesh is None else setup.mesh.size
    models = [(setup.target, shards)]
    if isinstance(drafter, DraftModel):
        models.append((drafter.config, shards if setup.splits_drafter else 1))
    return all(3 * model.hidden_size * model.intermediate_size / n >= MIN_MLP_WEIGHTS for model, n in models)
