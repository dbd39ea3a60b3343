"""The weights that a projection takes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


class Projection(NamedTuple):
    weight: Float[Array, "outputs inputs"]
    scale: Float[Array, "outputs"] | None = None  # of an FP8 weight's rows
    bias: Float[Array, "outputs"] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    """RMSNorm."""

    gain: Any  # an array, or in a kernel a reference to one
    eps: float = field(metadata={"static": True})

    def __call__(self, x: Float[Array, "*tokens features"]) -> Float[Array, "*tokens features"]:
        wide = x.astype(jnp.float32)
        normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return normed.astype(x.dtype) * self.gain
