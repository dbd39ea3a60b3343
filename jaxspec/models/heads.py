"""The maths of EAGLE, EAGLE-3, DFlash and DSpark.

Attention is passed in: drafting attends over pages, and training over whole sequences.
"""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxspec.models.head_config import HeadConfig
from jaxspec.models.layers import Block, Hidden, Linear, LMHead, Weights, rms_norm
from jaxspec.models.rope import rotation_at
from jaxspec_kernels import Kernels
from jaxspec_kernels.qkv import Rotation

Features = Float[Array, "segments width tapped"]
Ids = Int[Array, "segments width"]
# From a layer's index and its queries, keys and values, to what the queries attend to. All are [..., heads, dim].
Attend = Callable[[int, Array, Array, Array], Array]


def with_borrowed(head: Weights, target: Weights) -> Weights:
    """A head without an embedding or an LM head of its own uses the target's."""
    embed = target["embed.weight"]
    lm_head = {"head.weight": embed} | {name: x for name, x in target.items() if name.startswith("head.")}
    return {"embed.weight": embed} | ({} if "head.weight" in head else lm_head) | head


class Head(nnx.Module):
    def __init__(self, config: HeadConfig, weights: Weights, kernels: Kernels) -> None:
        self.config = config
        self.embedding = nnx.Param(weights["embed.weight"])
        self.head = LMHead(weights, "head", kernels)
        self.layers = nnx.List([Block(weights, f"layers.{i}", config, kernels) for i in range(config.num_layers)])
        if config.has_fc:
            self.fc = Linear(weights, "fc", kernels)
        if config.method != "eagle":
            self.hidden_norm = rms_norm(weights, "hidden_norm", config)
            self.norm = rms_norm(weights, "norm", config)

    def embed(self, tokens: Ids) -> Hidden:
        return jnp.take(self.embedding[...], tokens, axis=0, mode="clip")

    def through_layers(self, x: Hidden, rotation: Rotation, attend: Attend, first: int = 0) -> Hidden:
        for index, layer in list(enumerate(self.layers))[first:]:
            x = layer.finish(x, attend(index, *layer.project(x, rotation)))
        return x

    def logits(self, output: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens draft_vocab"]:
        norm = None if self.config.method == "eagle" else self.norm
        return self.head.logits(output, norm, self.config.draft_vocab_size or self.config.vocab_size)


class EagleHead(Head):
    """Position i takes the target's features at i and the token at i + 1, and predicts the token at i + 2."""

    def __init__(self, config: HeadConfig, weights: Weights, kernels: Kernels) -> None:
        super().__init__(config, weights, kernels)
        per_tap = [f"fc_norm.{i}" for i in range(len(config.taps))]
        names = ["input_norm"] if config.norm_before_fc else per_tap if config.fc_norm else []
        self.feature_norms = nnx.List([rms_norm(weights, name, config) for name in names])

    def state_from_features(self, features: Features) -> Hidden:
        if self.feature_norms:
            parts = jnp.split(features, len(self.feature_norms), axis=-1)
            features = jnp.concatenate([norm(x) for norm, x in zip(self.feature_norms, parts, strict=True)], axis=-1)
        return self.fc(features) if self.config.method == "eagle3" and self.config.has_fc else features

    def state_from_output(self, output: Hidden) -> Hidden:
        """What stands in for the target's features at positions that the target has not seen."""
        return self.norm(output) if self.config.norm_output else output

    def __call__(self, tokens: Ids, state: Hidden, positions: Ids, attend: Attend) -> Hidden:
        rotation, embedded = rotation_at(positions, self.config), self.embed(tokens)
        if self.config.method == "eagle":
            return self.through_layers(self.fc(jnp.concatenate([embedded, state], axis=-1)), rotation, attend)
        first, normed = self.layers[0], self.hidden_norm(state)
        assert first.attention_norm is not None
        joined = jnp.concatenate([first.attention_norm(embedded), normed], axis=-1)
        attended = attend(0, *first.project(joined, rotation, is_normed=True))
        x = first.finish(normed if self.config.norm_before_residual else state, attended)
        return self.through_layers(x, rotation, attend, first=1)


class BlockHead(Head):
    """Fills in a block of mask tokens in one pass. Its context is the target's features, as keys and values."""

    def __init__(self, config: HeadConfig, weights: Weights, kernels: Kernels) -> None:
        super().__init__(config, weights, kernels)
        if config.markov_rank:
            self.markov_embed = nnx.Param(weights["markov_embed.weight"])
            self.markov_head = Linear(weights, "markov_head", kernels)

    def context(self, features: Features, positions: Ids) -> list[tuple[Array, Array]]:
        """Each layer's keys and values."""
        fused, rotation = self.hidden_norm(self.fc(features)), rotation_at(positions, self.config)
        return [layer.keys_and_values(fused, rotation) for layer in self.layers]

    def __call__(self, tokens: Ids, positions: Ids, attend: Attend) -> Hidden:
        """A block's tokens are the last known one, then masks. Each sees the context before it, and the whole block."""
        return self.through_layers(self.embed(tokens), rotation_at(positions, self.config), attend)

    def markov_logits(self, previous: Int[Array, "*tokens"]) -> Float[Array, "*tokens draft_vocab"]:
        """DSpark's addition to a position's logits, from the token chosen before it."""
        return self.markov_head(jnp.take(self.markov_embed[...], previous, axis=0, mode="clip"), dtype=jnp.float32)
