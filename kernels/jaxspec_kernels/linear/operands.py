"""The parameters of a projection and of the norm before it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


class Projection(NamedTuple):
    """Stands for `x @ weight.T * scale + bias`."""

    weight: Float[Array, "outputs inputs"]
    scale: Float[Array, "outputs"] | None = None  # Only an FP8 weight has a scale.
    bias: Float[Array, "outputs"] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    """The parameters of an RMSNorm. Calling it applies the norm in XLA."""

    gain: Any  # This is an array, or a reference to one inside a kernel.
    eps: float = field(metadata={"static": True})

    def __call__(self, x: Float[Array, "*tokens features"]) -> Float[Array, "*tokens features"]:
        wide = x.astype(jnp.float32)
        normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return normed.astype(x.dtype) * self.gain
