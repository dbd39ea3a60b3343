"""Whole programs lower for CUDA at the widths of published models. Lowering fails if a tiling does not fit."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.bench.models import folder_of
from jaxspec.engine.device import plans
from jaxspec.engine.device.launching import CONCURRENT, ONE_GRAPH, OVERLAPPED, rounds_per_launch
from jaxspec.engine.device.programs import Programs, Shape
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.loading.checkpoint import open_checkpoint
from jaxspec.loading.placement import Placement
from jaxspec.loading.random import random_weights
from jaxspec.sampling.verifiers import Verifier
from jaxspec.specs.caches import CacheSizes, arrays_of
from jaxspec.step.state import EngineWeights, State, StepConfig

LIMITS = Limits(max_model_len=256, num_slots=64, max_prefill_tokens=2048, page_size=64, num_pages=8)
LLAMA = open_checkpoint(folder_of("llama-3.1-8b")).config
SHAPES = "llama-3.2-1b", "qwen3-8b", "smollm2-135m", "qwen3.5-27b", "gemma-4-31b"
MODELS = {name: open_checkpoint(folder_of(name)).config for name in SHAPES} | {
    "llama-3.1-8b": LLAMA,
    "head size 256": replace(LLAMA, num_heads=16, num_kv_heads=4, head_dim=256),
    "head size 96": replace(LLAMA, num_heads=16, num_kv_heads=4, head_dim=96),
    "llama-3.1-70b": replace(LLAMA, hidden_size=8192, intermediate_size=28672, num_heads=64),
    "qwen2.5-7b": replace(
        LLAMA, vocab_size=152064, hidden_size=3584, intermediate_size=18944, num_heads=28, num_kv_heads=4, qkv_bias=True
    ),
}


def programs_of(model, fp8, kernels="invariant"):
    config = replace(MODELS[model], num_layers=4 if "27b" in model else 6 if "gemma" in model else 1)
    weights = jax.eval_shape(lambda: random_weights(config, jnp.bfloat16, 0, Placement(fp8=fp8)))
    caches = jax.eval_shape(lambda: CacheSizes(64, 8, 64, jnp.bfloat16).zeros(arrays_of(config.caches(), 64)))
    state = State(plans.blank_slots(64, 256), np.zeros((64, 4), np.int32), caches, ())
    step = StepConfig(config, None, Verifier(), kernels, 64)
    return Programs(step, LIMITS, jnp.bfloat16, EngineWeights(weights, {}), state, [])


def lowered(model, shape, fp8=False, kernels="invariant"):
    return programs_of(model, fp8, kernels).trace(shape).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("model", "fp8", "rows", "options"),
    [
        ("llama-3.1-8b", False, 1, OVERLAPPED),
        ("llama-3.1-8b", False, 32, OVERLAPPED),
        ("llama-3.1-8b", True, 1, ONE_GRAPH),
        ("llama-3.2-1b", False, 1, ONE_GRAPH),
        ("qwen3.5-27b", False, 1, OVERLAPPED),
        ("qwen3.5-27b", True, 1, CONCURRENT),
        ("gemma-4-31b", False, 1, OVERLAPPED),
    ],
)
def test_only_large_bf16_models_overlap_their_kernel_launches(model, fp8, rows, options):
    assert programs_of(model, fp8).launch_options(Shape("decode", rows, 4)) == options


@pytest.mark.parametrize(
    ("model", "fp8", "rounds"), [("llama-3.1-8b", False, 1), ("llama-3.1-8b", True, 4), ("llama-3.2-1b", False, 4)]
)
def test_only_short_steps_run_several_rounds_for_one_launch(model, fp8, rounds):
    weights = jax.eval_shape(lambda: random_weights(MODELS[model], jnp.bfloat16, 0, Placement(fp8=fp8)))
    assert rounds_per_launch(StepConfig(MODELS[model], None, Verifier(), "pallas", 64), weights) == rounds


@pytest.mark.parametrize("kind", ["prefill", "score_prompts"])
def test_a_prefill_with_an_odd_number_of_segments_lowers(kind):
    assert "mosaic_gpu" in lowered("llama-3.1-8b", Shape(kind, 21, 4))


def test_a_head_size_without_an_attention_kernel_keeps_the_projection_kernels():
    text = lowered("head size 96", Shape("decode", 1, 4))
    assert "mosaic_gpu" in text
    assert "stablehlo.dot_general" in text  # XLA's attention
    assert "stablehlo.dot_general" not in lowered("llama-3.1-8b", Shape("decode", 1, 4))


def test_sandwich_layers_with_two_head_sizes_run_on_kernels_alone():
    text = lowered("gemma-4-31b", Shape("decode", 1, 4), kernels="pallas")
    assert "stablehlo.dot_general" not in text and "stablehlo.rsqrt" not in text


def test_a_step_lowers_in_64_bit_mode():
    with jax.enable_x64():
        assert "mosaic_gpu" in lowered("llama-3.2-1b", Shape("decode", 1, 4))


@pytest.mark.slow
@pytest.mark.parametrize(("fp8", "kernels"), [(False, "invariant"), (True, "invariant"), (True, "pallas")])
@pytest.mark.parametrize("model", MODELS)
def test_every_model_lowers_at_every_batch_size(model, fp8, kernels):
    for shape in [Shape("decode", 1, 4), Shape("decode", 24, 4), Shape("decode", 64, 4), Shape("prefill", 128, 4)]:
        assert "mosaic_gpu" in lowered(model, shape, fp8, kernels)
