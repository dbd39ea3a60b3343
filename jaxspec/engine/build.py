"""From options to a running engine. Whatever can be refused is refused before the weights load."""

import contextlib
import functools
import logging
import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxspec.config import EngineConfig, SpeculativeConfig
from jaxspec.drafters.base import Drafter
from jaxspec.drafters.draft_model import DraftModel
from jaxspec.drafters.ngram import NgramLookup
from jaxspec.engine.depth import FIRST_DEPTH, LADDER
from jaxspec.engine.loop import Engine, Policy
from jaxspec.engine.memory import plan_limits
from jaxspec.engine.runner import Runner
from jaxspec.engine.scheduler import DrafterNeeds
from jaxspec.loading.checkpoint import Checkpoint, load_weights
from jaxspec.loading.random import random_weights
from jaxspec.models.config import ModelConfig
from jaxspec.models.layers import Weights
from jaxspec.sampling.verifiers import RejectionVerifier, SyntheticVerifier, Verifier
from jaxspec.step.state import Models, Setup
from jaxspec_kernels import Kernels
from jaxspec_kernels.support import why_unsupported

logger = logging.getLogger("jaxspec")


def build_engine(config: EngineConfig, target: Checkpoint, draft: Checkpoint | None) -> Engine:
    device = start_jax(config.gpu_memory_utilization)
    on_cpu, speculative = device.platform == "cpu", config.speculative_config
    dtype = config.dtype if config.dtype != "auto" else "float32" if on_cpu else "bfloat16"
    shapes = [checkpoint.config for checkpoint in (target, draft) if checkpoint is not None]
    kernels = _choose_kernels(config, device, dtype, shapes)
    max_depth, adapts = _depth(speculative)
    limits = plan_limits(
        config,
        shapes,
        dtype,
        max_depth=max_depth,
        adapts_depth=adapts,
        uses_xla_attention=kernels == "xla",
        device=device,
    )

    drafter: Drafter | None = None
    if draft is not None:
        drafter = DraftModel(draft.config, kernels, target.config.vocab_size)
    elif speculative is not None:
        drafter = NgramLookup(*speculative.lookup_range)

    def load(checkpoint: Checkpoint) -> Weights:
        if config.load_format == "dummy":
            return random_weights(checkpoint.config, dtype, seed=0)
        return load_weights(checkpoint, dtype)

    weights = load(target)
    models = Models(weights, {} if draft is None else weights if draft.folder == target.folder else load(draft))
    setup = Setup(target.config, drafter, _verifier(speculative), kernels, limits.page_size)
    # On a GPU a third step in flight rides out the host's hiccups. On a CPU it would only be wasted after a stop.
    steps_in_flight = 1 if not config.async_scheduling else 2 if on_cpu else 3
    needs = DrafterNeeds(has_cache=draft is not None and max_depth > 0)
    policy = Policy(max_depth, adapts, needs, config.enable_prefix_caching, steps_in_flight)
    return Engine(Runner(setup, models, limits, dtype), policy)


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


def _choose_kernels(config: EngineConfig, device: jax.Device, dtype: str, models: list[ModelConfig]) -> Kernels:
    if config.kernels == "xla":
        return "xla"
    reason = next(filter(None, (why_unsupported(device, dtype, m.head_dim, config.block_size) for m in models)), None)
    if reason is None:
        return "pallas"
    if config.kernels == "pallas":
        raise ValueError(f"kernels='pallas' cannot be used: {reason}; use 'auto' or 'xla'")
    if device.platform != "cpu":
        _warn_once(f"using XLA attention, which is slower than the Pallas kernels: {reason}")
    return "xla"


def _depth(speculative: SpeculativeConfig | None) -> tuple[int, bool]:
    """The greatest depth, and whether the engine may choose lower ones."""
    if speculative is None:
        return 0, False
    if speculative.num_speculative_tokens is not None:
        return speculative.num_speculative_tokens, False
    if speculative.rejection_sample_method == "standard":  # its text depends on the depth
        return FIRST_DEPTH, False
    return LADDER[-1], True


def _verifier(speculative: SpeculativeConfig | None) -> Verifier:
    if speculative is None:
        return Verifier()
    kinds = {"coupled": Verifier, "standard": RejectionVerifier, "synthetic": SyntheticVerifier}
    return kinds[speculative.rejection_sample_method](speculative.samples_drafts)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
