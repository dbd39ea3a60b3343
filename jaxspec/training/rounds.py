"""Runs one round of drafting from every anchor at once. Each attends only to what it would in the engine."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.models.draft_config import DraftNetConfig
from jaxspec.models.draft_nets import BlockNet, EagleNet
from jaxspec.specs.token_batch import Features
from jaxspec.specs.weights import Weights
from jaxspec.training.attention import attend_causally, attend_from_anchors, visible_context
from jaxspec.training.examples import Examples

Anchors = Int[Array, "rows anchors"]
Outputs = Float[Array, "rows anchors depth hidden"]


def draft_logits(
    config: DraftNetConfig, depth: int, weights: Weights, examples: Examples, features: Features, anchors: Anchors
) -> Float[Array, "rows anchors depth draft_vocab"]:
    """Returns the logits for the tokens after each anchor, assuming that the drafts before them were accepted."""
    if config.drafts_blocks:
        block_net = BlockNet(config, weights, "xla")
        return block_net.logits(_block_outputs(block_net, depth, examples, features, anchors))
    net = EagleNet(config, weights, "xla")
    return net.logits(_chain_outputs(net, depth, examples, features, anchors))


def take_columns(array: Array, columns: Array) -> Array:
    """Indexes each row of `array` by the same row of `columns`."""
    rows = jnp.arange(len(array)).reshape(-1, *[1] * (columns.ndim - 1))
    return array.at[rows, columns].get(mode="clip")


def _chain_outputs(net: EagleNet, depth: int, examples: Examples, features: Features, anchors: Anchors) -> Outputs:
    """Runs EAGLE-3's training-time test, in which each draft after the first uses the network's own last state."""
    context: list[tuple[Array, Array]] = []
    chains: list[list[tuple[Array, Array]]] = [[] for _ in net.layers]
    columns, positions = anchors - 1, take_columns(examples.positions, anchors) - 1
    sees_context = visible_context(columns, positions, features.shape[1])

    def attend_context(layer: int, q: Array, k: Array, v: Array) -> Array:
        context.append((k, v))
        return attend_causally(q, k, v, examples.positions)

    def attend_chain(layer: int, q: Array, k: Array, v: Array) -> Array:
        chains[layer].append((k, v))
        keys, values = (jnp.stack(steps, axis=2) for steps in zip(*chains[layer], strict=True))
        return attend_from_anchors(q, context[layer], sees_context, (keys, values), jnp.ones(keys.shape[:3], bool))

    states = net.state_from_features(features)
    net(jnp.roll(examples.tokens, -1, axis=1), states, examples.positions, attend_context)
    state, outputs = take_columns(states, columns), []
    for step in range(depth):
        outputs.append(net(take_columns(examples.tokens, anchors + step), state, positions + step, attend_chain))
        state = net.state_from_output(outputs[-1])
    return jnp.stack(outputs, axis=2)


def _block_outputs(net: BlockNet, depth: int, examples: Examples, features: Features, anchors: Anchors) -> Outputs:
    context, offsets = net.context(features, examples.positions), jnp.arange(depth + 1)
    positions, blocks = take_columns(examples.positions, anchors), (*anchors.shape, depth + 1)
    sees_context = visible_context(anchors, positions, features.shape[1])
    # The engine shortens a block that would pass the length limit.
    sees_block = offsets <= take_columns(examples.max_drafts, anchors)[..., None]

    def attend(layer: int, q: Array, k: Array, v: Array) -> Array:
        own = k.reshape(*blocks, *k.shape[2:]), v.reshape(*blocks, *v.shape[2:])
        return attend_from_anchors(q, context[layer], sees_context, own, sees_block)

    tokens = jnp.where(offsets == 0, take_columns(examples.tokens, anchors)[..., None], net.config.mask_token_id)
    output = net(tokens.reshape(len(anchors), -1), (positions[..., None] + offsets).reshape(len(anchors), -1), attend)
    return output.reshape(*blocks, -1)[:, :, 1:]
