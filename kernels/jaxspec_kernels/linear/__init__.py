"""A projection, with what comes before and after it in a transformer."""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxspec_kernels import Kernels
from jaxspec_kernels.linear import reference
from jaxspec_kernels.linear.operands import Norm, Projection

__all__ = ["Norm", "Projection", "can_stream", "linear", "pad_tokens", "streams"]

MAX_STREAMED_TOKENS = 128  # past this, XLA's matmul is faster


def linear(
    x: Float[Array, "*tokens inputs"],
    projection: Projection,
    *,
    kernels: Kernels,
    norm: Norm | None = None,
    gated: bool = False,
    residual: Float[Array, "*tokens outputs"] | None = None,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*tokens outputs"]:
    """`residual + norm(x) @ weight.T + bias`. A gated weight is a gate above an up projection, joined by SwiGLU."""
    dtype, count = jnp.dtype(dtype or x.dtype), math.prod(x.shape[:-1])
    if not streams(count, projection, kernels):
        return reference.linear(x, projection, norm, residual, gated=gated, dtype=dtype)
    from jaxspec_kernels.linear import hopper  # needs a newer JAX than the reference does

    rows = pad_tokens(x.reshape(count, -1))
    residual = None if residual is None else pad_tokens(residual.reshape(count, -1))
    y = hopper.linear(rows, projection, norm, residual, gated=gated, dtype=dtype, interpret=kernels == "interpret")
    return y[:count].reshape(*x.shape[:-1], -1)


def streams(tokens: int, projection: Projection, kernels: Kernels) -> bool:
    """Whether a kernel computes this projection."""
    wanted = tokens <= MAX_STREAMED_TOKENS if kernels == "pallas" else kernels != "xla"
    return wanted and can_stream(projection.weight.shape, is_fp8=projection.scale is not None)


def can_stream(shape: tuple[int, ...], is_fp8: bool) -> bool:
    outputs, inputs = shape
    return outputs % 32 == 0 and inputs % (128 if is_fp8 else 64) == 0


def pad_tokens(x: Array, value: int = 0) -> Array:
    """The kernels' copies move tokens in eights."""
    return jnp.pad(x, [(0, -len(x) % 8)] + [(0, 0)] * (x.ndim - 1), constant_values=value)
