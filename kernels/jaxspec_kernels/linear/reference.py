"""Projections in plain XLA."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxspec_kernels.linear.operands import Norm, Projection


def linear(
    x: Array,
    projection: Projection,
    norm: Norm | None,
    residual: Array | None,
    *,
    gated: bool,
    dtype: DTypeLike,
    skip: int,
) -> Array:
    weight, scale, bias = projection
    x = x if norm is None else norm(x)
    if scale is not None:  # or XLA widens all of a model's weights before it uses the first
        x, weight = lax.optimization_barrier((x, weight))
    y = matmul(x, weight.astype(x.dtype), dtype)
    y = y if scale is None else (y * scale).astype(dtype)
    y = y if bias is None else y + bias
    if gated:
        gate, up = jnp.split(y, 2, axis=-1)
        y = jax.nn.silu(gate) * up
    return y[..., skip:] if residual is None else residual + y[..., skip:]


def matmul(
    x: Float[Array, "*tokens inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike
) -> Float[Array, "*tokens outputs"]:
    """`x @ weight.T`, in the form that XLA runs fastest on each platform."""
    rows = x.reshape(-1, x.shape[-1])
    y = lax.platform_dependent(
        rows, weight, cpu=functools.partial(_weight_first, dtype=dtype), default=functools.partial(_plain, dtype=dtype)
    )
    return y.reshape(*x.shape[:-1], -1)


def full_precision(x: Array) -> lax.Precision | None:
    """A GPU would round float32 operands to TF32, which flips near ties between batch shapes."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def _plain(rows: Array, weight: Array, dtype: DTypeLike) -> Array:
    return jnp.einsum("ti,oi->to", rows, weight, precision=full_precision(rows), preferred_element_type=dtype)


def _weight_first(rows: Array, weight: Array, dtype: DTypeLike) -> Array:
    """On a CPU, only this form verifies a few tokens for the price of one. The barriers keep XLA from undoing it."""
    count = rows.shape[0]
    if count == 1 and rows.dtype == jnp.bfloat16:
        rows = jnp.pad(rows, [(0, 1), (0, 0)])  # a lone bf16 row takes a path eight times slower
    product = jnp.matmul(weight, lax.optimization_barrier(rows.T), preferred_element_type=dtype)
    return lax.optimization_barrier(product).T[:count]
