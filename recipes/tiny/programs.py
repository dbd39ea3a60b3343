"""Compiles every program of a run in the background, from shapes alone, while the earlier phases run."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxspec.models.base import Network
from jaxspec.models.draft_config import DraftNetConfig
from jaxspec.specs.weights import shapes_of
from jaxspec.training.examples import Examples
from jaxspec.training.optimizer import TrainState
from jaxspec.training.programs import count_matching_drafts, tapped_states, train_step
from tiny.hybrid import hybrid_step, joint_initial_weights
from tiny.language_model import generate_greedily, model_step
from tiny.recipe import ANSWER_TOKENS, DRAFT_NETS, PROMPT_TOKENS, TRAINING_DEPTHS, Recipe

Shape = jax.ShapeDtypeStruct


def compile_ahead(recipe: Recipe, phases: list[str]) -> dict[str, Future]:
    """Tracing holds the GIL and compiling does not, so one thread traces in the order of use and many compile."""
    tracer, compilers = ThreadPoolExecutor(1), ThreadPoolExecutor(16)
    programs: dict[str, Future] = {}
    for name, function, arguments in (program for phase in phases for program in _programs(recipe, phase)):
        if name not in programs:
            lowered = tracer.submit(function.lower, *arguments)
            programs[name] = compilers.submit(lambda ready: ready.result().compile(), lowered)
    return programs


def num_anchors(config: DraftNetConfig, width: int) -> int:
    return width // 4 if config.drafts_blocks else width * 3 // 4


def _programs(recipe: Recipe, phase: str) -> Iterator[tuple[str, Any, tuple]]:
    rate, target = Shape((), jnp.float32), recipe.target
    if phase in ("target", "draft"):
        config, (rows, width) = recipe.config(phase), recipe.model_batch
        yield phase, model_step, (config, _state_shapes(config), _int32_shape(rows, width + 1), rate)
        return
    if phase == "hybrid":
        state, (rows, width) = TrainState.start(joint_initial_weights(recipe.hybrid)), recipe.hybrid_batch
        yield phase, hybrid_step, (recipe.hybrid, state, _int32_shape(rows, width + 1), rate)
        return

    # Held-out figures are in float32, so that the engine reproduces them on any device.
    if phase == "held_out":
        prefix, dtype, text_rows = "held_out ", jnp.float32, recipe.candidates
        rows, width = recipe.candidates, PROMPT_TOKENS + ANSWER_TOKENS
    else:
        prefix, dtype, text_rows, (rows, width) = "", jnp.bfloat16, recipe.text_rows, recipe.net_batch
    weights, tokens, taps = _weight_shapes(target, dtype), _int32_shape(rows, width), recipe.draft_net("eagle3").taps
    yield f"{prefix}texts", generate_greedily, (target, weights, _int32_shape(text_rows, width), Shape((width,), bool))
    yield f"{prefix}states", tapped_states, (target, taps, weights, tokens)

    batch = Examples(*[tokens] * 4), Shape((rows, width, (len(taps) + 1) * target.hidden_size), dtype)
    for name in DRAFT_NETS:
        config = recipe.draft_net(name)
        inputs = _frozen_shapes(config, dtype), *batch
        if phase == "held_out":
            arguments = _weight_shapes(config, dtype), *inputs, _int32_shape(rows, ANSWER_TOKENS)
            yield f"{prefix}{name}", count_matching_drafts, (config, DRAFT_NETS[name].num_drafts, *arguments)
        elif phase == name:
            anchors = _int32_shape(rows, num_anchors(config, width))
            yield name, train_step, (config, TRAINING_DEPTHS[name], _state_shapes(config), *inputs, anchors, rate)


def _int32_shape(*shape: int) -> Shape:
    return Shape(shape, jnp.int32)


def _weight_shapes(config: Network, dtype: DTypeLike) -> dict[str, Shape]:
    return {name: Shape(shape, dtype) for name, shape in shapes_of(config.weights()).items() if name != "token_ids"}


def _state_shapes(config: Network) -> TrainState:
    return TrainState(_int32_shape(), *[_weight_shapes(config, jnp.float32)] * 3)


def _frozen_shapes(config: DraftNetConfig, dtype: DTypeLike) -> dict[str, Shape]:
    rows = {"embed.weight": config.vocab_size, "head.weight": config.draft_vocab_size or config.vocab_size}
    ids = {"token_ids": _int32_shape(config.draft_vocab_size)} if config.draft_vocab_size else {}
    return {name: Shape((count, config.hidden_size), dtype) for name, count in rows.items()} | ids
