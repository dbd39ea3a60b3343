"""A projection, with an optional RMSNorm before it, and an optional gate and residual after it."""

import math

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxspec_kernels import Kernels
from jaxspec_kernels.linear import reference
from jaxspec_kernels.linear.gates import Gate, Gated
from jaxspec_kernels.linear.operands import FP8, Norm, Projection, Scaling, scale_block
from jaxspec_kernels.linear.packed import SPAN, Packing

__all__ = [
    "FP8",
    "Gate",
    "Norm",
    "Packing",
    "Projection",
    "Scaling",
    "as_tokens",
    "can_tile",
    "linear",
    "linear_pair",
    "uses_kernel",
    "wants_kernels",
    "why_unsupported",
]

MAX_STREAMED_TOKENS = 128  # past this, XLA's matmul is faster
MAX_UNROUNDED_TOKENS = 64
WIDE_TOKENS = range(17, 513)  # For FP8, `wide.py` is fastest here. XLA must first write a widened copy of the weight.
# The kernel needs a weight's outputs and inputs to be multiples of these.
BLOCK, FP8_BLOCK, PACKED_BLOCK = (32, 64), (64, 128), (64, 64)
TILED_BLOCK = (8, 256)  # `tiled.py` needs the tokens and the outputs to be multiples of these.


def linear(
    x: Float[Array, "*tokens inputs"],
    projection: Projection,
    *,
    kernels: Kernels,
    norm: Norm | None = None,
    gated: Gated = False,
    residual: Float[Array, "*tokens outputs"] | None = None,
    dtype: DTypeLike | None = None,
    skip: int = 0,
    fp8_input: bool = False,
) -> Float[Array, "*tokens outputs"]:
    """`residual + norm(x) @ weight.T + bias`. If `gated`, the weight is [gate; up] and that gate combines the two.

    The first `skip` outputs are left out; slicing the weight instead would copy it.

    With `fp8_input`, the input of an FP8 weight is rounded to FP8 too, which doubles the rate of the product. A few
    tokens in a kernel are not rounded, since reading the weight takes all of their time.
    """
    dtype, count = jnp.dtype(dtype or x.dtype), math.prod(x.shape[:-1])
    if fp8_input and projection.is_fp8 and (kernels == "xla" or count > MAX_UNROUNDED_TOKENS):
        # Without the barrier, XLA would compute a SwiGLU twice: once for the scales, and once for the values.
        x = lax.optimization_barrier(x) if norm is None else norm(x)
        y = reference.fp8_matmul(x, projection.weight, dtype)
        return reference.finish(y, projection, residual, gated=gated, dtype=dtype, skip=skip)
    if _is_wide(count, projection, kernels):
        from jaxspec_kernels.linear import wide  # needs a newer JAX than the reference does

        y = wide.matmul((x if norm is None else norm(x)).reshape(count, -1), projection, dtype=dtype, interpret=False)
        return reference.finish(y.reshape(*x.shape[:-1], -1), projection, residual, gated=gated, dtype=dtype, skip=skip)
    is_tiled = can_tile(count, projection) and not skip
    if not uses_kernel(count, projection, kernels) and not (is_tiled and _beats_xla(count, projection, gated, kernels)):
        return reference.linear(x, projection, norm, residual, gated=gated, dtype=dtype, skip=skip)
    from jaxspec_kernels.linear import hopper, tiled  # need a newer JAX than the reference does

    rows, interpret = as_tokens(x, x.ndim - 1, kernels), kernels == "interpret"
    residual = None if residual is None else residual.reshape(count, -1)
    if is_tiled:
        y = tiled.linear(rows, projection, norm, residual, gated=gated, dtype=dtype, interpret=interpret)
        return y.reshape(*x.shape[:-1], -1)
    y = hopper.linear(
        rows,
        projection,
        norm,
        residual,
        count=count,
        gated=gated,
        dtype=dtype,
        skip=skip,
        is_invariant=kernels != "pallas",
        interpret=interpret,
    )
    return y.reshape(*x.shape[:-1], -1)


def linear_pair(
    x: Float[Array, "tokens inputs"],
    large: Projection,
    small: Float[Array, "few inputs"],
    *,
    kernels: Kernels,
    norm: Norm,
    fp8_input: bool = False,
) -> tuple[Float[Array, "tokens outputs"], Float[Array, "tokens padded"]]:
    """Two projections of `norm(x)`. The small one's outputs are float32, and may be followed by padding."""
    has_kernel = uses_kernel(len(x), large, kernels)
    if has_kernel and len(x) <= MAX_UNROUNDED_TOKENS:
        from jaxspec_kernels.linear import pair  # needs a newer JAX than the reference does

        return pair.linear_pair(x, large, Projection(_whole_blocks(small)), norm, interpret=kernels == "interpret")
    # Where XLA computes the norm for the large projection, it also multiplies by the small one.
    weight, small_kernels = (_whole_blocks(small), kernels) if has_kernel else (small, "xla")
    second = linear(x, Projection(weight), norm=norm, dtype=jnp.float32, kernels=small_kernels)
    return linear(x, large, norm=norm, kernels=kernels, fp8_input=fp8_input), second


def uses_kernel(tokens: int, projection: Projection, kernels: Kernels) -> bool:
    """Whether one kernel computes this projection, with all that comes before and after it."""
    return wants_kernels(tokens, kernels) and _fits(projection) and not _is_wide(tokens, projection, kernels)


def _is_wide(tokens: int, projection: Projection, kernels: Kernels) -> bool:
    return kernels == "pallas" and tokens in WIDE_TOKENS and projection.is_fp8 and _fits(projection)


def can_tile(tokens: int, projection: Projection) -> bool:
    """Whether `tiled.py` can compute this projection."""
    has_whole_blocks = tokens % TILED_BLOCK[0] == len(projection.weight) % TILED_BLOCK[1] == 0 and _fits(projection)
    is_plain = projection.scale is projection.bias is None
    return tokens > MAX_STREAMED_TOKENS and has_whole_blocks and is_plain


def _beats_xla(tokens: int, projection: Projection, gated: Gated, kernels: Kernels) -> bool:
    """XLA's product is a little faster than `tiled.py`'s, but leaves the gate to a second pass over its result."""
    if not gated or kernels != "pallas":
        return False
    from jaxspec_kernels.linear import tiled  # needs a newer JAX than the reference does

    return tiled.divides_evenly(tokens, len(projection.weight))


def _fits(projection: Projection) -> bool:
    return not why_unsupported(projection.shape, projection.scaling)


def wants_kernels(tokens: int, kernels: Kernels) -> bool:
    return tokens <= MAX_STREAMED_TOKENS if kernels == "pallas" else kernels != "xla"


def why_unsupported(shape: tuple[int, ...], scaling: Scaling | None) -> str | None:
    """Why the kernel cannot multiply by a weight of this shape, or None if it can."""
    if isinstance(scaling, Packing) and scaling.group_size % SPAN:
        return f"the projection kernel needs 4-bit weights in groups of a multiple of {SPAN}, not {scaling.group_size}"
    rows, columns = BLOCK if scaling is None else PACKED_BLOCK if isinstance(scaling, Packing) else FP8_BLOCK
    if shape[0] % rows or shape[1] % columns:
        return f"the projection kernel needs weights in whole blocks of {rows} x {columns}, not of shape {shape}"
    if (block := scale_block(shape, scaling)) and (block[0] % rows or block[1] % columns):
        return f"the projection kernel needs each scale to cover whole blocks of {rows} x {columns}, not {block}"
    return None


def _whole_blocks(weight: Float[Array, "outputs inputs"]) -> Float[Array, "padded inputs"]:
    """Adds rows of zeros until the kernel can take the weight. That copies it, so this is only for a small one."""
    return jnp.pad(weight, [(0, -len(weight) % BLOCK[0]), (0, 0)])


def as_tokens(x: Array, token_axes: int, kernels: Kernels, padding: int = 0) -> Array:
    """Flattens the leading axes. Kernels need a multiple of 8 tokens; padding once here saves a copy for each."""
    count, rest = math.prod(x.shape[:token_axes]), x.shape[token_axes:]
    extra = 0 if kernels == "xla" else -count % 8
    return jnp.pad(x.reshape(count, *rest), [(0, extra)] + [(0, 0)] * len(rest), constant_values=padding)
