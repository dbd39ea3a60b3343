"""The maths of EAGLE, EAGLE-3, DFlash and DSpark.

Attention is passed in: drafting attends over pages, and training over whole sequences.
"""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxspec.models.head_config import HeadConfig
from jaxspec.models.layers import MLP, Attention, Hidden, Linear, RMSNorm, Weights
from jaxspec.models.rope import Rotation
from jaxspec_kernels.linear import linear

Features = Float[Array, "segments width tapped"]
Ids = Int[Array, "segments width"]
# From a layer's index and its queries, keys and values, to what the queries attend to. All are [..., heads, dim].
Attend = Callable[[int, Array, Array, Array], Array]


def with_borrowed(head: Weights, target: Weights) -> Weights:
    """A head without an embedding or an LM head of its own uses the target's."""
    embed = target["embed.weight"]
    return {"embed.weight": embed, "head.weight": target.get("head.weight", embed)} | head


class HeadLayer(nnx.Module):
    def __init__(self, weights: Weights, index: int, config: HeadConfig) -> None:
        name, eps, self.index = f"layers.{index}", config.rms_norm_eps, index
        has_norm = f"{name}.attention_norm.weight" in weights
        self.attention_norm = RMSNorm(weights, f"{name}.attention_norm", eps) if has_norm else lambda x: x
        self.attention = Attention(weights, f"{name}.attention", config)
        self.mlp_norm = RMSNorm(weights, f"{name}.mlp_norm", eps)
        self.mlp = MLP(weights, f"{name}.mlp")

    def __call__(self, x: Hidden, rotation: Rotation, attend: Attend, normed: Array | None = None) -> Hidden:
        normed = self.attention_norm(x) if normed is None else normed
        x = x + self.attention.combine(attend(self.index, *self.attention.project(normed, rotation)))
        return x + self.mlp(self.mlp_norm(x))


class Head(nnx.Module):
    def __init__(self, config: HeadConfig, weights: Weights) -> None:
        self.config = config
        self.embedding = nnx.Param(weights["embed.weight"])
        self.head = nnx.Param(weights["head.weight"])
        self.layers = nnx.List([HeadLayer(weights, i, config) for i in range(config.num_layers)])
        if config.has_fc:
            self.fc = Linear(weights, "fc")
        if config.method != "eagle":
            self.hidden_norm = RMSNorm(weights, "hidden_norm", config.rms_norm_eps)
            self.norm = RMSNorm(weights, "norm", config.rms_norm_eps)

    def embed(self, tokens: Ids) -> Hidden:
        return jnp.take(self.embedding[...], tokens, axis=0, mode="clip")

    def logits(self, output: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens draft_vocab"]:
        return linear(output if self.config.method == "eagle" else self.norm(output), self.head[...], jnp.float32)


class EagleHead(Head):
    """Position i takes the target's features at i and the token at i + 1, and predicts the token at i + 2."""

    def __init__(self, config: HeadConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        per_tap = [f"fc_norm.{i}" for i in range(len(config.taps))]
        names = ["input_norm"] if config.norm_before_fc else per_tap if config.fc_norm else []
        self.feature_norms = nnx.List([RMSNorm(weights, name, config.rms_norm_eps) for name in names])

    def state_from_features(self, features: Features) -> Hidden:
        if self.feature_norms:
            parts = jnp.split(features, len(self.feature_norms), axis=-1)
            features = jnp.concatenate([norm(x) for norm, x in zip(self.feature_norms, parts, strict=True)], axis=-1)
        return self.fc(features) if self.config.method == "eagle3" and self.config.has_fc else features

    def state_from_output(self, output: Hidden) -> Hidden:
        """What stands in for the target's features at positions that the target has not seen."""
        return self.norm(output) if self.config.norm_output else output

    def __call__(self, tokens: Ids, state: Hidden, positions: Ids, attend: Attend) -> Hidden:
        rotation, embedded = Rotation.at(positions, self.config), self.embed(tokens)
        first, *others = self.layers
        if self.config.method == "eagle":
            x = first(self.fc(jnp.concatenate([embedded, state], axis=-1)), rotation, attend)
        else:
            normed = self.hidden_norm(state)
            joined = jnp.concatenate([first.attention_norm(embedded), normed], axis=-1)
            x = first(normed if self.config.norm_before_residual else state, rotation, attend, joined)
        for layer in others:
            x = layer(x, rotation, attend)
        return x


class BlockHead(Head):
    """Fills in a block of mask tokens in one pass. Its context is the target's features, as keys and values."""

    def __init__(self, config: HeadConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        if config.markov_rank:
            self.markov_embed = nnx.Param(weights["markov_embed.weight"])
            self.markov_head = nnx.Param(weights["markov_head.weight"])

    def context(self, features: Features, positions: Ids) -> list[tuple[Array, Array]]:
        """Each layer's keys and values."""
        fused, rotation = self.hidden_norm(self.fc(features)), Rotation.at(positions, self.config)
        return [layer.attention.project(fused, rotation)[1:] for layer in self.layers]

    def __call__(self, tokens: Ids, positions: Ids, attend: Attend) -> Hidden:
        """A block's tokens are the last known one, then masks. Each sees the context before it, and the whole block."""
        x, rotation = self.embed(tokens), Rotation.at(positions, self.config)
        for layer in self.layers:
            x = layer(x, rotation, attend)
        return x

    def markov_logits(self, previous: Int[Array, "*tokens"]) -> Float[Array, "*tokens draft_vocab"]:
        """DSpark's addition to a position's logits, from the token chosen before it."""
        return linear(
            jnp.take(self.markov_embed[...], previous, axis=0, mode="clip"), self.markov_head[...], jnp.float32
        )
