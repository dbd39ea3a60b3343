"""Builds an engine from its options. The options and the memory budget are checked before the weights load."""

import functools
from dataclasses import replace

import jax

from jaxspec import checks
from jaxspec.config import MAX_DEPTH, EngineConfig, SpeculativeConfig
from jaxspec.drafters.methods import build_drafter
from jaxspec.drafters.needs import DrafterNeeds
from jaxspec.engine.control import Control
from jaxspec.engine.device.kernel_choice import choose_kernels, why_caches_use_xla
from jaxspec.engine.device.launching import mixing_pays, rounds_per_launch
from jaxspec.engine.device.memory import DrafterMemory, bytes_in_use, plan_limits, warn_of_reductions
from jaxspec.engine.device.runner import Runner
from jaxspec.engine.device.sharding import choose_mesh, splits_drafter
from jaxspec.engine.device.startup import default_dtype, start_jax
from jaxspec.engine.device.weights import LoadedWeights
from jaxspec.engine.loop import Loop, Policy
from jaxspec.engine.scheduling.depth import DEPTHS, FIRST_DEPTH, LOOKUP_DEPTH
from jaxspec.engine.thread import Engine
from jaxspec.layers.config import Fp8Use
from jaxspec.loading.checkpoint import Checkpoint, load_weights, stored_scales
from jaxspec.loading.placement import Placement
from jaxspec.loading.random import random_weights
from jaxspec.models.base import Model
from jaxspec.sampling.verifiers import RejectionVerifier, SyntheticVerifier, Verifier
from jaxspec.specs.caches import PagedKV, has_slot_state
from jaxspec.specs.weights import ScaleShapes, Weights
from jaxspec.step.state import EngineWeights, StepConfig
from jaxspec_kernels.linear import Packing

VERIFIERS = {"coupled": Verifier, "standard": RejectionVerifier, "synthetic": SyntheticVerifier}


def build_engine(
    config: EngineConfig, target: Checkpoint[Model], draft: Checkpoint | None, max_image_tokens: int
) -> Control:
    device, speculative, model = start_jax(config.gpu_memory_utilization), config.speculative_config, target.config
    dtype, networks = default_dtype(config, device), [each.config for each in (target, draft) if each is not None]
    scales = [stored_scales(each, random=config.load_format == "dummy") for each in (target, draft) if each is not None]
    model = model.using_fp8(_fp8_use(config, scales[0]))
    kernels = choose_kernels(config, device, dtype, networks, scales)
    draft_network = None if draft is None else draft.config
    drafter = None if speculative is None else build_drafter(speculative, draft_network, model, kernels)

    mesh = choose_mesh(config.tensor_parallel_size, model)
    placement = Placement(fp8=config.quantization == "fp8", mesh=mesh, stored_scales=scales[0])
    draft_placement = replace(placement, splits=splits_drafter(config, drafter), stored_scales=scales[-1])
    step = StepConfig(model, drafter, _verifier(config), kernels, config.block_size, mesh, draft_placement.shards)
    # A target that drafts for itself uses one copy of its weights for both.
    is_target = draft is not None and (draft.folder, draft.config) == (target.folder, target.config)
    drafts_for_itself = is_target and draft_placement.shards == placement.shards
    max_depth, adapts_depth = _depth(speculative, step.needs)
    plan = functools.partial(
        plan_limits,
        config,
        model,
        dtype,
        max_depth=max_depth,
        adapts_depth=adapts_depth,
        uses_xla_attention=kernels == "xla" or why_caches_use_xla(networks, config.block_size) is not None,
        device=device,
        placement=placement,
        drafter=DrafterMemory(
            weights=() if draft is None or drafts_for_itself else draft.config.weights(),
            state=() if drafter is None else drafter.state_arrays(config.block_size),
            placement=draft_placement,
            fp8_copies=() if drafter is None else drafter.fp8_copies,
            needs=step.needs,
        ),
        max_image_tokens=max_image_tokens,
    )
    plan()  # This refuses what cannot fit, before any weight is loaded.
    used_before = bytes_in_use(device)

    def load(checkpoint: Checkpoint, placement: Placement) -> Weights:
        if config.load_format == "dummy":
            return random_weights(checkpoint.config, dtype, seed=0, placement=placement)
        return load_weights(checkpoint, dtype, placement)

    target_weights = load(target, placement)
    own = {} if draft is None else target_weights if drafts_for_itself else load(draft, draft_placement)
    weights = EngineWeights(target_weights, {} if drafter is None else drafter.borrow(own, target_weights))
    jax.block_until_ready(weights)
    limits = plan(loaded_bytes=bytes_in_use(device) - used_before)
    # A step that verifies a large batch's drafts is limited by arithmetic, so it would gain nothing from a prompt.
    limits = replace(limits, has_mixed_steps=mixing_pays(limits) and drafter is None and _can_mix(model))
    warn_of_reductions(limits, config, model)
    runs_ahead_of_a_gpu = config.async_scheduling and device.platform != "cpu"
    policy = Policy(
        max_depth=max_depth,
        adapts_depth=adapts_depth,
        drafter=step.needs if max_depth > 0 else replace(step.needs, has_cache=False),
        caches_prefixes=limits.num_snapshots > 0 if has_slot_state(model.caches()) else config.enable_prefix_caching,
        # A third step keeps a GPU busy when the host is briefly late. On a CPU it would only be wasted after a stop.
        steps_in_flight=1 if not config.async_scheduling else 2 if device.platform == "cpu" else 3,
        rounds_per_launch=rounds_per_launch(step, target_weights) if runs_ahead_of_a_gpu else 1,
    )
    loaded = LoadedWeights(model, target_weights, dtype, placement)
    loaded_draft = loaded if drafts_for_itself else None
    if draft is not None and not drafts_for_itself:
        loaded_draft = LoadedWeights(draft.config, own, dtype, draft_placement)
    return Control(Engine(Loop(Runner(step, weights, limits, dtype), policy)), loaded, loaded_draft)


def _can_mix(model: Model) -> bool:
    """Only plain paged attention takes decoding rows and prompts in one pass."""
    return model.vision is None and all(isinstance(cache, PagedKV) for cache in model.caches())


def _fp8_use(config: EngineConfig, stored_scales: ScaleShapes) -> Fp8Use:
    if config.quantize_activations and not (config.quantization or stored_scales):
        raise ValueError("quantize_activations=True needs FP8 weights; add quantization='fp8'")
    if config.quantize_activations and any(isinstance(each, Packing) for each in stored_scales.values()):
        raise ValueError("quantize_activations=True needs FP8 weights, but this checkpoint has 4-bit ones")
    if config.quantize_activations and any(len(shape) > 1 for shape in stored_scales.values()):
        raise ValueError("quantize_activations=True needs a scale for each output, but this checkpoint scales by block")
    return Fp8Use(config.quantize_activations, config.kv_cache_dtype != "auto")


def _depth(speculative: SpeculativeConfig | None, needs: DrafterNeeds) -> tuple[int, bool]:
    """The greatest depth, and whether the engine may choose lower ones."""
    if speculative is None:
        return 0, False
    limit = needs.max_depth and min(needs.max_depth, MAX_DEPTH)
    if (depth := speculative.num_speculative_tokens) is not None:
        return checks.integer("num_speculative_tokens, for this head's block size,", depth, 0, limit or depth), False
    if speculative.rejection_sample_method == "standard":  # its text depends on the depth, so that must be fixed
        return limit or FIRST_DEPTH, False
    return limit or (LOOKUP_DEPTH if needs.rates_drafts else DEPTHS[-1]), True


def _verifier(config: EngineConfig) -> Verifier:
    speculative, scores_processed = config.speculative_config, config.logprobs_mode == "processed_logprobs"
    if speculative is None:
        return Verifier(scores_processed=scores_processed)
    return VERIFIERS[speculative.rejection_sample_method](speculative.samples_drafts, scores_processed)
