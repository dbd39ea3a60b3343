"""Many rounds of drafting at once, one from each anchor, each seeing just what it would see in the engine."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.models.draft_config import DraftNetConfig
from jaxspec.models.draft_nets import BlockNet, EagleNet
from jaxspec.specs.token_batch import Features
from jaxspec.specs.weights import Weights
from jaxspec.training.attention import attend_causally, attend_from_anchors, earlier_columns
from jaxspec.training.examples import Examples

Anchors = Int[Array, "rows anchors"]
Outputs = Float[Array, "rows anchors depth hidden"]


def draft_logits(
    config: DraftNetConfig, depth: int, weights: Weights, examples: Examples, features: Features, anchors: Anchors
) -> Float[Array, "rows anchors depth draft_vocab"]:
    """The logits for the tokens after each anchor, given that the drafts before them were right."""
    if config.drafts_blocks:
        block_head = BlockNet(config, weights, "xla")
        return block_head.logits(_fill_blocks(block_head, depth, examples, features, anchors))
    head = EagleNet(config, weights, "xla")
    return head.logits(_unroll_chains(head, depth, examples, features, anchors))


def at_columns(array: Array, columns: Array) -> Array:
    """Indexes each row of `array` by the same row of `columns`."""
    rows = jnp.arange(len(array)).reshape(-1, *[1] * (columns.ndim - 1))
    return array.at[rows, columns].get(mode="clip")


def _unroll_chains(head: EagleNet, depth: int, examples: Examples, features: Features, anchors: Anchors) -> Outputs:
    """EAGLE-3's training-time test: after the first draft, the head works from its own states."""
    context: list[tuple[Array, Array]] = []
    chains: list[list[tuple[Array, Array]]] = [[] for _ in head.layers]
    columns, positions = anchors - 1, at_columns(examples.positions, anchors) - 1
    sees_context = earlier_columns(columns, positions, features.shape[1])

    def attend_context(layer: int, q: Array, k: Array, v: Array) -> Array:
        context.append((k, v))
        return attend_causally(q, k, v, examples.positions)

    def attend_chain(layer: int, q: Array, k: Array, v: Array) -> Array:
        chains[layer].append((k, v))
        keys, values = (jnp.stack(steps, axis=2) for steps in zip(*chains[layer], strict=True))
        return attend_from_anchors(q, context[layer], sees_context, (keys, values), jnp.ones(keys.shape[:3], bool))

    states = head.state_from_features(features)
    head(jnp.roll(examples.tokens, -1, axis=1), states, examples.positions, attend_context)
    state, outputs = at_columns(states, columns), []
    for step in range(depth):
        outputs.append(head(at_columns(examples.tokens, anchors + step), state, positions + step, attend_chain))
        state = head.state_from_output(outputs[-1])
    return jnp.stack(outputs, axis=2)


def _fill_blocks(head: BlockNet, depth: int, examples: Examples, features: Features, anchors: Anchors) -> Outputs:
    context, offsets = head.context(features, examples.positions), jnp.arange(depth + 1)
    positions, blocks = at_columns(examples.positions, anchors), (*anchors.shape, depth + 1)
    sees_context = earlier_columns(anchors, positions, features.shape[1])
    sees_block = offsets <= at_columns(examples.usable, anchors)[..., None]  # the engine shortens the last blocks

    def attend(layer: int, q: Array, k: Array, v: Array) -> Array:
        own = k.reshape(*blocks, *k.shape[2:]), v.reshape(*blocks, *v.shape[2:])
        return attend_from_anchors(q, context[layer], sees_context, own, sees_block)

    tokens = jnp.where(offsets == 0, at_columns(examples.tokens, anchors)[..., None], head.config.mask_token_id)
    output = head(tokens.reshape(len(anchors), -1), (positions[..., None] + offsets).reshape(len(anchors), -1), attend)
    return output.reshape(*blocks, -1)[:, :, 1:]
