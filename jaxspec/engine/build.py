"""From options to a running engine. Whatever can be refused is refused before the weights load."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxspec import checks
from jaxspec.config import MAX_DEPTH, EngineConfig, SpeculativeConfig
from jaxspec.drafters.base import Drafter
from jaxspec.drafters.block import BlockDrafter
from jaxspec.drafters.draft_model import DraftModel
from jaxspec.drafters.eagle import Eagle
from jaxspec.drafters.ngram import NgramLookup
from jaxspec.engine.depth import FIRST_DEPTH, LADDER
from jaxspec.engine.devices import choose_mesh, splits_drafter
from jaxspec.engine.kernel_choice import choose_kernels
from jaxspec.engine.loop import Loop, Policy
from jaxspec.engine.memory import plan_limits
from jaxspec.engine.runner import Runner
from jaxspec.engine.scheduler import DrafterNeeds
from jaxspec.engine.thread import Engine
from jaxspec.loading.checkpoint import Checkpoint, load_weights
from jaxspec.loading.placement import Placement
from jaxspec.loading.random import random_weights
from jaxspec.models.config import ModelConfig
from jaxspec.models.head_config import HeadConfig
from jaxspec.models.heads import with_borrowed
from jaxspec.models.layers import Weights
from jaxspec.sampling.verifiers import RejectionVerifier, SyntheticVerifier, Verifier
from jaxspec.step.state import Models, Setup
from jaxspec_kernels import Kernels


def build_engine(config: EngineConfig, target: Checkpoint, draft: Checkpoint | None) -> Engine:
    device = start_jax(config.gpu_memory_utilization)
    on_cpu, speculative = device.platform == "cpu", config.speculative_config
    dtype = config.dtype if config.dtype != "auto" else "float32" if on_cpu else "bfloat16"
    shapes = [checkpoint.config for checkpoint in (target, draft) if checkpoint is not None]
    head = draft.config if draft is not None and isinstance(draft.config, HeadConfig) else None
    kernels = choose_kernels(config, device, dtype, shapes)
    mesh = choose_mesh(config.tensor_parallel_size, target.config)
    placement = Placement(fp8=config.quantization == "fp8", mesh=mesh)
    draft_placement = replace(placement, splits=splits_drafter(config, None if draft is None else draft.config))
    max_depth, adapts = _depth(speculative, head)
    limits = plan_limits(
        config,
        shapes,
        dtype,
        max_depth=max_depth,
        adapts_depth=adapts,
        uses_xla_attention=kernels == "xla",
        device=device,
        placement=placement,
        draft_placement=draft_placement,
    )

    def load(checkpoint: Checkpoint, placement: Placement) -> Weights:
        if config.load_format == "dummy":
            return random_weights(checkpoint.config, dtype, seed=0, placement=placement)
        return load_weights(checkpoint, dtype, placement)

    weights = load(target, placement)
    is_twin = draft is not None and (draft.folder, draft_placement.shards) == (target.folder, placement.shards)
    draft_weights = {} if draft is None else weights if is_twin else load(draft, draft_placement)
    models = Models(weights, draft_weights if head is None else with_borrowed(draft_weights, weights))
    drafter = None if speculative is None else _drafter(speculative, kernels, *shapes)
    setup = Setup(
        target.config, drafter, _verifier(speculative), kernels, limits.page_size, mesh, draft_placement.shards > 1
    )
    # On a GPU a third step in flight rides out the host's hiccups. On a CPU it would only be wasted after a stop.
    steps_in_flight = 1 if not config.async_scheduling else 2 if on_cpu else 3
    needs = DrafterNeeds(
        draft is not None and max_depth > 0, observes=head is not None, looks_ahead=isinstance(drafter, Eagle)
    )
    policy = Policy(max_depth, adapts, needs, config.enable_prefix_caching, steps_in_flight)
    return Engine(Loop(Runner(setup, models, limits, dtype), policy))


def start_jax(gpu_memory_utilization: float = EngineConfig.gpu_memory_utilization) -> jax.Device:
    """Turns the persistent compile cache on, and lets JAX reserve the share of the GPU that was asked for."""
    if jax.config.jax_compilation_cache_dir is None:
        with contextlib.suppress(OSError, RuntimeError):  # a home that cannot be written only costs compile time
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxspec" / "programs"
            folder.mkdir(parents=True, exist_ok=True)
            compilation_cache.set_cache_dir(str(folder))
            compilation_cache.reset_cache()
    if {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        return jax.devices()[0]
    os.environ["XLA_CLIENT_MEM_FRACTION"] = str(gpu_memory_utilization)  # read once, when the backend starts
    try:
        return jax.devices()[0]
    finally:
        del os.environ["XLA_CLIENT_MEM_FRACTION"]


def _drafter(
    speculative: SpeculativeConfig, kernels: Kernels, target: ModelConfig, draft: ModelConfig | None = None
) -> Drafter:
    if draft is None:
        return NgramLookup(*speculative.lookup_range)
    if isinstance(draft, HeadConfig):
        kind = BlockDrafter if draft.drafts_blocks else Eagle
        return kind(draft, kernels, packs=speculative.disable_padded_drafter_batch)
    return DraftModel(draft, kernels, target.vocab_size)


def _depth(speculative: SpeculativeConfig | None, head: HeadConfig | None) -> tuple[int, bool]:
    """The greatest depth, and whether the engine may choose lower ones."""
    if speculative is None:
        return 0, False
    block_depth = min(head.max_depth, MAX_DEPTH) if head and head.max_depth else None
    if (depth := speculative.num_speculative_tokens) is not None:
        return checks.integer(
            "num_speculative_tokens, for this head's block size,", depth, 0, block_depth or depth
        ), False
    if speculative.rejection_sample_method == "standard":  # its text depends on the depth
        return block_depth or FIRST_DEPTH, False
    return block_depth or LADDER[-1], True


def _verifier(speculative: SpeculativeConfig | None) -> Verifier:
    if speculative is None:
        return Verifier()
    kinds = {"coupled": Verifier, "standard": RejectionVerifier, "synthetic": SyntheticVerifier}
    return kinds[speculative.rejection_sample_method](speculative.samples_drafts)
