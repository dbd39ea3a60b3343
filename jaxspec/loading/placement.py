"""Puts weights on the devices one at a time, in the form that the engine runs them in."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxspec.models.config import ModelConfig
from jaxspec.models.layers import Weights
from jaxspec.models.shards import WHOLE, joined_sizes, weight_spec

FP8 = jnp.float8_e4m3fn


@dataclass(frozen=True)
class Placement:
    fp8: bool = False
    mesh: Mesh | None = None  # None is the default device
    splits: bool = True  # if not, each device of the mesh gets the whole model

    @property
    def shards(self) -> int:
        return self.mesh.size if self.mesh is not None and self.splits else 1

    def place(self, config: ModelConfig, name: str, weight: ArrayLike) -> Weights:
        if self.shards > 1 and (sizes := joined_sizes(config, name)):
            weight = _by_shard(np.asarray(weight), sizes, self.shards)
        placed = {name: self._put(name, weight)}
        if stem := self._quantized_as(config, name, placed[name].ndim):
            # Outside `shard_map`, so a scale is that of a whole row even where the row is split.
            for part, array in zip((f"{stem}.weight", f"{stem}.scale"), quantize(placed[name]), strict=True):
                placed[part] = self._put(part, array)
        return jax.block_until_ready(placed)  # or the copies before this one would pile up

    def size(self, config: ModelConfig, item_bytes: int) -> int:
        """The bytes that a model's weights take on each device."""
        sizes = {}
        for name, shape in config.weight_shapes().items():
            sizes[name] = self._elements(name, shape) * item_bytes
            if stem := self._quantized_as(config, name, len(shape)):
                sizes[f"{stem}.weight"] = self._elements(f"{stem}.weight", shape)
                sizes[f"{stem}.scale"] = self._elements(f"{stem}.scale", shape[:1]) * 4
        return sum(sizes.values())

    def _put(self, name: str, weight: ArrayLike) -> Array:
        return jax.device_put(weight, self._sharding(name, np.shape(weight)))

    def _elements(self, name: str, shape: tuple[int, ...]) -> int:
        sharding = self._sharding(name, shape)
        return math.prod(shape if sharding is None else sharding.shard_shape(shape))

    def _sharding(self, name: str, shape: tuple[int, ...]) -> NamedSharding | None:
        if self.mesh is None:
            return None
        return NamedSharding(self.mesh, weight_spec(name, shape, self.shards) if self.splits else WHOLE)

    def _quantized_as(self, config: ModelConfig, name: str, ndim: int) -> str | None:
        """Embeddings are only looked up, so they stay as they are. One that is also the LM head gets a copy."""
        if not self.fp8 or ndim != 2:
            return None
        if name == "embed.weight" and config.tie_embeddings:
            return "head"
        return None if "embed" in name else name.removesuffix(".weight")


AS_STORED = Placement()


def _by_shard(joined: np.ndarray, sizes: list[int], shards: int) -> np.ndarray:
    """Reorders the rows, so that each shard's run of them joins its own part of every projection."""
    parts = np.split(joined, np.cumsum(sizes)[:-1])
    return np.concatenate([part.reshape(shards, -1) for part in parts], axis=1).reshape(joined.shape)


@jax.jit
def quantize(weight: Float[Array, "outputs inputs"]) -> tuple[Float[Array, "outputs inputs"], Float[Array, "outputs"]]:
    """Scales each row to fill the range of FP8."""
    largest = jnp.abs(weight).max(axis=1).astype(jnp.float32)
    scale = jnp.where(largest > 0, largest / float(jnp.finfo(FP8).max), 1)
    return (weight / scale[:, None]).astype(FP8), scale
