"""Everything between a layer's input and its attention: norm, projection, rotation and the write to the cache."""

import functools

from jaxtyping import Array, Float, Int

from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import KVPages
from jaxspec_kernels.linear import Norm, Projection, linear, uses_kernel
from jaxspec_kernels.qkv import reference
from jaxspec_kernels.qkv.reference import PLAIN_VALUES, Heads, Rotation, Values, split_heads

__all__ = ["PLAIN_VALUES", "Heads", "Rotation", "Values", "project_and_write", "split_heads", "why_unsupported"]


def why_unsupported(head_dim: int, rotary_dim: int) -> str | None:
    """Why no kernel can split heads of this size, or None if one can. The projection may still have a kernel."""
    if head_dim not in (64, 128, 256, 512):
        return f"the qkv kernels need a head size of 64, 128, 256 or 512, not {head_dim}"
    return f"the qkv kernels need RoPE on a multiple of 16 features, not {rotary_dim}" if rotary_dim % 16 else None


def project_and_write(
    x: Float[Array, "tokens inputs"],
    projection: Projection,
    norm: Norm,
    head_norms: tuple[Norm, Norm] | None,
    rotation: Rotation,
    pages: KVPages,
    write_indices: Int[Array, "tokens"],
    *,
    kernels: Kernels,
    has_gate: bool = False,
    values: Values = PLAIN_VALUES,
    fp8_input: bool = False,
) -> tuple[Float[Array, "tokens heads dim"], Float[Array, "tokens heads dim"] | None, KVPages]:
    """The queries, their output gates, and the pages with the new keys and values.

    `head_norms` are for the queries and the keys.
    """
    dim, rotary_dim, interpret = pages.shape[-1], 2 * rotation.cos.shape[-1], kernels == "interpret"
    operands = head_norms, rotation, pages, write_indices
    if kernels == "xla" or why_unsupported(dim, rotary_dim):
        split = reference.split_and_write
    else:
        from jaxspec_kernels.qkv import heads, hopper  # need a newer JAX than the reference does

        is_plain = dim == rotary_dim <= hopper.MAX_HEAD_DIM and not has_gate and values == PLAIN_VALUES
        if uses_kernel(len(x), projection, kernels) and is_plain:
            q, pages = hopper.project_and_write(x, projection, norm, *operands, interpret=interpret)
            return q, None, pages
        split = functools.partial(heads.split_and_write, interpret=interpret)
    projected = linear(x, projection, norm=norm, kernels=kernels, fp8_input=fp8_input)
    return split(projected.reshape(len(x), -1, dim), *operands, has_gate=has_gate, values=values)
