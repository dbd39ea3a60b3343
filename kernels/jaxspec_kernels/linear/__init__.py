"""A projection, with an optional RMSNorm before it, and an optional SwiGLU and residual after it."""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxspec_kernels import Kernels
from jaxspec_kernels.linear import reference
from jaxspec_kernels.linear.operands import Norm, Projection

__all__ = ["Norm", "Projection", "as_tokens", "linear", "uses_kernel", "wants_kernels", "why_unsupported"]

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
    skip: int = 0,
) -> Float[Array, "*tokens outputs"]:
    """`residual + norm(x) @ weight.T + bias`. If `gated`, the weight is [gate; up] and SwiGLU combines the two.

    The first `skip` outputs are left out; slicing the weight instead would copy it.
    """
    dtype, count = jnp.dtype(dtype or x.dtype), math.prod(x.shape[:-1])
    if not uses_kernel(count, projection, kernels):
        return reference.linear(x, projection, norm, residual, gated=gated, dtype=dtype, skip=skip)
    from jaxspec_kernels.linear import hopper  # needs a newer JAX than the reference does

    rows, interpret = as_tokens(x, x.ndim - 1, kernels), kernels == "interpret"
    residual = None if residual is None else residual.reshape(count, -1)
    y = hopper.linear(
        rows, projection, norm, residual, count=count, gated=gated, dtype=dtype, skip=skip, interpret=interpret
    )
    return y.reshape(*x.shape[:-1], -1)


def uses_kernel(tokens: int, projection: Projection, kernels: Kernels) -> bool:
    """Whether a kernel computes this projection."""
    is_fp8 = projection.scale is not None
    return wants_kernels(tokens, kernels) and not why_unsupported(projection.weight.shape, is_fp8=is_fp8)


def wants_kernels(tokens: int, kernels: Kernels) -> bool:
    return tokens <= MAX_STREAMED_TOKENS if kernels == "pallas" else kernels != "xla"


def why_unsupported(shape: tuple[int, ...], is_fp8: bool) -> str | None:
    """Why the kernel cannot multiply by a weight of this shape, or None if it can."""
    rows, columns = (64, 128) if is_fp8 else (32, 64)
    if shape[0] % rows or shape[1] % columns:
        return f"the projection kernel needs weights in whole blocks of {rows} x {columns}, not of shape {shape}"
    return None


def as_tokens(x: Array, token_axes: int, kernels: Kernels, padding: int = 0) -> Array:
    """Flattens the leading axes. Kernels need a multiple of 8 tokens; padding once here saves a copy for each."""
    count, rest = math.prod(x.shape[:token_axes]), x.shape[token_axes:]
    extra = 0 if kernels == "xla" else -count % 8
    return jnp.pad(x.reshape(count, *rest), [(0, extra)] + [(0, 0)] * len(rest), constant_values=padding)
