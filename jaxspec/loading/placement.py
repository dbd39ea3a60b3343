"""Puts weights on the devices one at a time, sharded and quantized as the engine runs them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jaxspec.specs.sharding import partition
from jaxspec.specs.weights import Weights, WeightSpec

FP8 = jnp.float8_e4m3fn


@dataclass(frozen=True)
class Placement:
    fp8: bool = False
    mesh: Mesh | None = None  # None is the default device
    splits: bool = True  # if not, each device of the mesh gets the whole model

    @property
    def shards(self) -> int:
        return self.mesh.size if self.mesh is not None and self.splits else 1

    def place(self, spec: WeightSpec, weight: ArrayLike) -> Weights:
        """The arrays for one weight. In FP8 a projection becomes its values and their scales."""
        if self.shards > 1 and spec.shard_axis == 0 and len(spec.parts) > 1:
            weight = _interleave(np.asarray(weight), spec.parts, self.shards)
        placed = {spec.name: self._put(spec, weight)}
        if self.fp8 and (projection := spec.projection):
            # This runs outside `shard_map`, so a scale covers its whole row even where the row is split.
            for part, array in zip((projection, projection.scale), quantize(placed[spec.name]), strict=True):
                placed[part.name] = self._put(part, array)
        return jax.block_until_ready(placed)  # otherwise the temporary copies of many weights would exist at once

    def size(self, specs: Iterable[WeightSpec], dtype: DTypeLike) -> int:
        """The bytes that these weights take on each device."""
        placed = {}
        for spec in specs:
            placed[spec.name] = spec
            if self.fp8 and (projection := spec.projection):
                placed[projection.name] = replace(projection, dtype=jnp.dtype(FP8).name)
                placed[projection.scale.name] = projection.scale
        return sum(self._elements(spec) * jnp.dtype(spec.dtype or dtype).itemsize for spec in placed.values())

    def _put(self, spec: WeightSpec, weight: ArrayLike) -> Array:
        return jax.device_put(weight, self._sharding(spec))

    def _elements(self, spec: WeightSpec) -> int:
        sharding = self._sharding(spec)
        return spec.size if sharding is None else math.prod(sharding.shard_shape(spec.shape))

    def _sharding(self, spec: WeightSpec) -> NamedSharding | None:
        if self.mesh is None:
            return None
        return NamedSharding(self.mesh, partition(spec.shape, spec.shard_axis, self.shards))


DEFAULT_PLACEMENT = Placement()


def _interleave(joined: np.ndarray, sizes: tuple[int, ...], shards: int) -> np.ndarray:
    """Reorders the rows of joined projections, so that an even split gives each device its share of every one."""
    parts = np.split(joined, np.cumsum(sizes)[:-1])
    return np.concatenate([part.reshape(shards, -1) for part in parts], axis=1).reshape(joined.shape)


@jax.jit
def quantize(weight: Float[Array, "outputs inputs"]) -> tuple[Float[Array, "outputs inputs"], Float[Array, "outputs"]]:
    """Scales each row to fill the range of FP8."""
    largest = jnp.abs(weight).max(axis=1).astype(jnp.float32)
    scale = jnp.where(largest > 0, largest / float(jnp.finfo(FP8).max), 1)
    return (weight / scale[:, None]).astype(FP8), scale
