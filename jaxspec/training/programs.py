"""The compiled programs of training: the target's forward pass, a training step, and a count of matching drafts."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxspec.layers.vocabulary import EMBEDDING, LM_HEAD
from jaxspec.models.base import Model
from jaxspec.models.draft_config import TOKEN_IDS, DraftNetConfig
from jaxspec.specs.caches import CacheSizes, arrays_of, has_slot_state
from jaxspec.specs.token_batch import Ids, TokenBatch
from jaxspec.specs.weights import Weights
from jaxspec.training.examples import Examples
from jaxspec.training.optimizer import TrainState, adamw_step
from jaxspec.training.rounds import Anchors, draft_logits, take_columns
from jaxspec_kernels.attention import Segments
from jaxspec_kernels.linear.reference import matmul

MIN_PADDED_LENGTH = 64
RECURRENT_SEGMENT = 64  # A recurrent layer's work on a segment grows with the cube of its width.
DRAFT_LOSS_DECAY = 0.8  # Later drafts weigh less, since they count only if the earlier ones are accepted.

_jit = functools.partial(jax.jit, static_argnames=("config", "depth"))


@functools.partial(jax.jit, static_argnames=("target", "taps"))
def tapped_states(
    target: Model, taps: tuple[int, ...], weights: Weights, tokens: Ids
) -> Float[Array, "rows width all"]:
    """Returns the states at `taps` and then the final state, side by side. Each row is one sequence."""
    rows, length = tokens.shape
    width = RECURRENT_SEGMENT if has_slot_state(target.caches()) else length
    tokens = jnp.pad(tokens, [(0, 0), (0, -length % width)])
    sizes = CacheSizes(num_slots=rows, num_pages=rows, page_size=tokens.shape[1], dtype=weights[EMBEDDING].dtype)
    scratch = sizes.zeros(arrays_of(target.caches(), sizes.page_size))
    slots, starts = jnp.divmod(jnp.arange(0, tokens.size, width), sizes.page_size)
    segments = Segments(jnp.arange(rows)[:, None], slots, starts, counts=jnp.full_like(slots, width))
    batch = TokenBatch(tokens.reshape(-1, width), segments)
    states = target.forward(weights, scratch, batch, "xla", (*taps, target.num_layers)).features
    return states.reshape(*tokens.shape, -1)[:, :length]


def packed_row_states(
    target: Model, taps: tuple[int, ...], weights: Weights, tokens: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """Returns `tapped_states` for a row that holds several sequences end to end. The padding gets zeros."""
    width = len(tokens)
    states = np.zeros((width, (len(taps) + 1) * target.hidden_size), weights[EMBEDDING].dtype)
    for start, end in itertools.pairwise([*np.flatnonzero(positions == 0).tolist(), width]):
        length = end - start
        if length > 1:  # Each token of padding has position 0, and a real sequence has at least two tokens.
            # Lengths are rounded up to a power of two, so that few programs are compiled.
            padded = min(width, max(MIN_PADDED_LENGTH, 1 << (length - 1).bit_length()))
            sequence = np.pad(tokens[start:end], (0, padded - length))
            states[start:end] = np.asarray(tapped_states(target, taps, weights, sequence[None]))[0, :length]
    return states


@_jit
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
    features, final = jnp.split(target_states, [len(config.taps) * config.target_hidden_size], axis=-1)
    predicted = jax.nn.softmax(matmul(final, frozen[LM_HEAD], jnp.float32))

    def loss_of(weights: Weights) -> Array:
        return draft_loss(config, depth, _net_weights(weights, frozen), examples, features, predicted, anchors)

    return adamw_step(state, loss_of, rate)


def draft_loss(
    config: DraftNetConfig,
    depth: int,
    weights: Weights,
    examples: Examples,
    features: Array,
    predicted: Float[Array, "rows width draft_vocab"],
    anchors: Anchors,
) -> Array:
    """The cross-entropy of the drafts against `predicted`, the target's own distribution after each token."""
    offsets = jnp.arange(depth)
    logits = draft_logits(config, depth, weights, examples, features, anchors)
    losses = optax.softmax_cross_entropy(logits, take_columns(predicted, anchors[..., None] + offsets))
    loss_weights = DRAFT_LOSS_DECAY**offsets * (offsets < take_columns(examples.remaining, anchors)[..., None])
    return (loss_weights * losses).sum() / jnp.maximum(loss_weights.sum(), 1)


@_jit
def count_matching_drafts(
    config: DraftNetConfig,
    depth: int,
    weights: Weights,
    frozen: Weights,
    examples: Examples,
    target_states: Array,
    anchors: Anchors,
) -> Int[Array, "rows anchors"]:
    """Counts the greedy drafts from each anchor that match the text, up to the first that does not."""
    features = target_states[..., : -config.target_hidden_size]
    drafts = draft_logits(config, depth, _net_weights(weights, frozen), examples, features, anchors).argmax(axis=-1)
    if TOKEN_IDS in frozen:
        drafts = frozen[TOKEN_IDS][drafts]
    matches = drafts == take_columns(examples.tokens, anchors[..., None] + 1 + jnp.arange(depth))
    return jnp.where(matches, depth, jnp.arange(depth)).min(axis=-1)


def _net_weights(weights: Weights, frozen: Weights) -> Weights:
    return frozen | {name: weight.astype(frozen[EMBEDDING].dtype) for name, weight in weights.items()}
