"""The parameters of a projection and of the norm before it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

FP8 = jnp.float8_e4m3fn


class Projection(NamedTuple):
    """Stands for `x @ (weight * scale).T + bias`.

    Only an FP8 weight has a scale. It is float32, with a number for each row, or for each of the equal blocks that a
    grid of its shape cuts the weight into.
    """

    weight: Float[Array, "outputs inputs"]
    scale: Float[Array, "outputs"] | Float[Array, "row_blocks column_blocks"] | None = None
    bias: Float[Array, "outputs"] | None = None

    @property
    def scale_block(self) -> tuple[int, int] | None:
        """The rows and columns of the weight that one scale covers, if the scales are a grid."""
        return scale_block(self.weight.shape, None if self.scale is None else self.scale.shape)


def scale_block(shape: tuple[int, ...], scale_shape: tuple[int, ...] | None) -> tuple[int, int] | None:
    if scale_shape is None or len(scale_shape) == 1:
        return None
    return shape[0] // scale_shape[0], shape[1] // scale_shape[1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    """The parameters of an RMSNorm. Calling it applies the norm in XLA."""

    gain: Any  # This is an array, or a reference to one inside a kernel.
    eps: float = field(metadata={"static": True})
    # If set, it multiplies by 1 + gain. That sum is taken in float32, since bfloat16 would lose most of a small gain.
    adds_one: bool = field(default=False, metadata={"static": True})

    def __call__(self, x: Float[Array, "*tokens features"]) -> Float[Array, "*tokens features"]:
        wide = x.astype(jnp.float32)
        normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        if self.adds_one:
            return (normed * (1 + self.gain.astype(jnp.float32))).astype(x.dtype)
        return normed.astype(x.dtype) * self.gain
