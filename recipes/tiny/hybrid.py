"""The training step of the hybrid target, which learns together with its MTP head."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array

from jaxspec.layers.decoder import DecoderLayer
from jaxspec.layers.delta_net import RecurrentLayer
from jaxspec.layers.vocabulary import EMBEDDING, LM_HEAD, embed
from jaxspec.models.draft_config import MTP_PREFIX, MtpConfig
from jaxspec.models.qwen3_5 import Qwen35
from jaxspec.specs.caches import CacheSizes
from jaxspec.specs.weights import Weights
from jaxspec.training.attention import attend_causally
from jaxspec.training.examples import Examples
from jaxspec.training.optimizer import TrainState, adamw_step, initial_weights
from jaxspec.training.programs import draft_loss
from jaxspec_kernels.attention import Segments
from jaxspec_kernels.delta import DeltaState, chunked, reference
from jaxspec_kernels.linear.reference import matmul
from tiny.language_model import Tokens

CHUNK_TOKENS = 128
MTP_DEPTH, MTP_LOSS_WEIGHT = 3, 0.3
ANCHOR_STRIDE = 4  # The head drafts from every nth token of a window.


def head_of(config: Qwen35) -> MtpConfig:
    head = config.mtp_head()
    assert head is not None
    return head


def joint_initial_weights(config: Qwen35) -> dict[str, np.ndarray]:
    """The head's names get a prefix. Recurrent heads start with half-lives from a few tokens to over a hundred."""
    weights = initial_weights(config, seed=0)
    log_rates = np.linspace(-5, -1, config.recurrent.value_heads, dtype=np.float32)
    weights |= {name: log_rates for name in weights if name.endswith("log_rate")}
    return weights | {MTP_PREFIX + name: x for name, x in initial_weights(head_of(config), seed=1).items()}


def split_weights(config: Qwen35, joint: dict) -> tuple[dict, dict]:
    """The target's weights and the head's, in the types that they are stored in."""
    target, head = (
        {spec.name: joint[prefix + spec.name].astype(spec.dtype or jnp.bfloat16) for spec in network.weights()}
        for prefix, network in (("", config), (MTP_PREFIX, head_of(config)))
    )
    return target, head


@functools.partial(jax.jit, static_argnames="config")
def hybrid_step(config: Qwen35, state: TrainState, windows: Array, rate: Array) -> tuple[TrainState, Array]:
    """The head learns the target's own predictions, and its loss also shapes the states that it reads."""
    tokens, labels = windows[:, :-1], windows[:, 1:]
    width = tokens.shape[1]
    positions = jnp.broadcast_to(jnp.arange(width), tokens.shape)
    examples = Examples(tokens, positions, width - 1 - positions, width - positions)
    anchors = positions[:, 1::ANCHOR_STRIDE]

    def loss_of(joint: Weights) -> Array:
        target, head = split_weights(config, joint)
        # The embedding is read in float32, because its gradient sums many small terms that bfloat16 would lose.
        states = _final_states(config, target, embed(joint, tokens).astype(jnp.bfloat16), positions)
        logits = matmul(states, target[LM_HEAD], jnp.float32)
        loss = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, config.vocab_size)).mean()
        head |= lax.stop_gradient({name: target[name] for name in (EMBEDDING, LM_HEAD)})
        predicted = lax.stop_gradient(jax.nn.softmax(logits))
        return loss + MTP_LOSS_WEIGHT * draft_loss(
            head_of(config), MTP_DEPTH, head, examples, states, predicted, anchors
        )

    return adamw_step(state, loss_of, rate)


def _final_states(config: Qwen35, weights: Weights, x: Array, positions: Tokens) -> Array:
    rotation, attend = config.rotation(positions), functools.partial(attend_causally, positions=positions)
    for index in range(config.num_layers):
        if index in config.attention_layers:
            x = DecoderLayer(weights, f"layers.{index}", config, "xla").attending(x, rotation, attend)
        else:
            x = _recur(config, RecurrentLayer(weights, f"layers.{index}", config, config.recurrent, "xla"), x)
    return config.norm(weights, "norm")(x)


def _recur(config: Qwen35, layer: RecurrentLayer, x: Array) -> Array:
    """Runs all rows side by side. The engine's prefill would run one after another."""
    (rows, width, hidden), slots = x.shape, jnp.arange(len(x))
    segments = Segments(page_table=slots[:, None], rows=slots, starts=0 * slots, counts=jnp.full(rows, width))
    sizes = CacheSizes(num_slots=rows, num_pages=0, page_size=width, dtype=x.dtype)
    empty, flat = DeltaState(*sizes.zeros(config.recurrent.arrays(width))), x.reshape(-1, hidden)

    inputs = layer.project_in(flat)
    updates, _ = reference.prepare(inputs, layer.parameters, empty, segments, width)
    chunks = jax.tree.map(lambda x: x.reshape(rows, -1, CHUNK_TOKENS, *x.shape[2:]).swapaxes(0, 1), updates.by_head())
    _, outputs = lax.scan(jax.vmap(jax.vmap(chunked.add_chunk, (0, 1), (0, 1))), empty.matrix, chunks)
    outputs = outputs.swapaxes(0, 1).reshape(updates.v.shape)
    return layer.project_out_and_mlp(flat, reference.finish(outputs, inputs, layer.parameters, segments)).reshape(
        x.shape
    )
