"""The two programs of training a head: a step of descent, and a count of the drafts that would be accepted."""

import functools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from jaxspec.layers.vocabulary import EMBEDDING, LM_HEAD
from jaxspec.models.draft_config import TOKEN_IDS, DraftNetConfig
from jaxspec.specs.weights import Weights
from jaxspec.training.examples import Examples
from jaxspec.training.optimizer import TrainState, descend
from jaxspec.training.rounds import Anchors, at_columns, draft_logits
from jaxspec_kernels.linear.reference import matmul

DECAY = 0.8  # a draft matters only if those before it were accepted

_program = functools.partial(jax.jit, static_argnames=("config", "depth"))


@_program
def train_step(
    config: DraftNetConfig,
    depth: int,
    state: TrainState,
    frozen: Weights,
    examples: Examples,
    target_states: Array,
    anchors: Anchors,
    rate: Array,
) -> tuple[TrainState, Array]:
    """The loss is the cross-entropy against the target's own distribution over the draft vocabulary."""
    features, final = jnp.split(target_states, [len(config.taps) * config.target_hidden_size], axis=-1)
    offsets = jnp.arange(depth)
    labels = at_columns(jax.nn.softmax(matmul(final, frozen[LM_HEAD], jnp.float32)), anchors[..., None] + offsets)
    importance = DECAY**offsets * (offsets < at_columns(examples.remaining, anchors)[..., None])

    def loss_of(weights: Weights) -> Array:
        logits = draft_logits(config, depth, _assemble(weights, frozen), examples, features, anchors)
        return (importance * optax.softmax_cross_entropy(logits, labels)).sum() / jnp.maximum(importance.sum(), 1)

    return descend(state, loss_of, rate)


@_program
def count_right_drafts(
    config: DraftNetConfig,
    depth: int,
    weights: Weights,
    frozen: Weights,
    examples: Examples,
    target_states: Array,
    anchors: Anchors,
) -> Int[Array, "rows anchors"]:
    """How many greedy drafts from each anchor match the text, up to the first that does not."""
    features = target_states[..., : -config.target_hidden_size]
    drafts = draft_logits(config, depth, _assemble(weights, frozen), examples, features, anchors).argmax(axis=-1)
    if TOKEN_IDS in frozen:
        drafts = frozen[TOKEN_IDS][drafts]
    is_right = drafts == at_columns(examples.tokens, anchors[..., None] + 1 + jnp.arange(depth))
    return jnp.where(is_right, depth, jnp.arange(depth)).min(axis=-1)


def _assemble(weights: Weights, frozen: Weights) -> Weights:
    return frozen | {name: weight.astype(frozen[EMBEDDING].dtype) for name, weight in weights.items()}
