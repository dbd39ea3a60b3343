"""What the engine asks of a model. A model is a frozen, hashable description; its arrays are passed in."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxspec.layers.config import DecoderConfig, Fp8Use
from jaxspec.models.draft_config import MtpConfig
from jaxspec.models.vision import VisionTower
from jaxspec.specs.caches import Cache, Caches, CacheSpec, Records
from jaxspec.specs.token_batch import Features, Flat, Hidden, TokenBatch
from jaxspec.specs.weights import Weights, WeightSpec
from jaxspec_kernels import Kernels
from jaxspec_kernels.linear import Norm


class ForwardPass(NamedTuple):
    hidden: Hidden  # the input of `Model.logits`
    features: Features
    caches: Caches
    records: tuple[Records, ...]  # one entry for each cache, passed to `CacheSpec.commit`

    @staticmethod
    def from_states(
        batch: TokenBatch,
        states: Sequence[Flat],
        final_norm: Norm,
        taps: tuple[int, ...],
        caches: Sequence[Cache],
        records: Sequence[Records] = (),
    ) -> "ForwardPass":
        """`states` are each layer's input, and then the last layer's output. Only recurrent layers have records."""
        x = states[-1]
        tappable = [*states[:-1], final_norm(x)]
        features = jnp.concatenate([tappable[tap] for tap in taps] or [x[:, :0]], axis=-1)
        records = records or [None] * len(caches)
        return ForwardPass(batch.unflatten(x), batch.unflatten(features), tuple(caches), tuple(records))


@runtime_checkable
class Network(Protocol):
    """A model or a draft network: its sizes, weights and caches, for loading, sharding and the memory budget."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def intermediate_size(self) -> int: ...
    @property
    def num_layers(self) -> int: ...
    @property
    def max_positions(self) -> int: ...

    def weights(self) -> tuple[WeightSpec, ...]: ...

    def standard_name(self, name: str) -> str:
        """The name by which the weights' specs know a published tensor, where exports differ in it."""

    def ignores_tensor(self, name: str) -> bool:
        """Whether a published tensor that no weight uses may be skipped. Any other unused tensor is refused."""

    def caches(self) -> tuple[CacheSpec, ...]:
        """In the order in which `forward` takes and returns them; usually one for each layer."""

    def why_indivisible(self, shards: int) -> str | None:
        """Why the network cannot be split among this many devices, or None if it can."""


@runtime_checkable
class Model(Network, Protocol):
    """A language model, which can be the target or a draft model."""

    @property
    def architecture(self) -> str:
        """The name of the class in transformers that computes the same."""

    @property
    def vision(self) -> VisionTower | None:
        """Its vision tower, if it takes images. The tower's weights are among the model's."""

    def text_only(self) -> "Model":
        """The same model without its vision tower."""

    def using_fp8(self, use: Fp8Use) -> "Model": ...

    def decoder_config(self) -> DecoderConfig:
        """The shape of its attention layers, which a newly trained draft network copies."""

    def mtp_head(self) -> MtpConfig | None:
        """The draft network that its config says it was trained with, if any."""

    def forward(
        self, weights: Weights, caches: Caches, batch: TokenBatch, kernels: Kernels, taps: tuple[int, ...] = ()
    ) -> ForwardPass:
        """Runs the tokens through the layers, after the context that the caches hold.

        The features are the states that enter the layers in `taps`. The tap `num_layers` is the LM head's input.
        """

    def logits(
        self, weights: Weights, hidden: Float[Array, "*tokens hidden"], kernels: Kernels
    ) -> Float[Array, "*tokens vocab"]: ...
