"""Everything between a layer's input and its attention: norm, projection, rotation and the write to the cache."""

from jaxtyping import Array, Float, Int

from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import KVPages
from jaxspec_kernels.linear import Norm, Projection, uses_kernel
from jaxspec_kernels.qkv import reference
from jaxspec_kernels.qkv.reference import Rotation, split_heads

__all__ = ["Rotation", "project_and_write", "split_heads", "why_unsupported"]


def why_unsupported(head_dim: int) -> str | None:
    """Why the fused kernel cannot serve this head size, or None if it can. The projection may still have a kernel."""
    return None if head_dim in (64, 128) else f"the qkv kernel needs a head size of 64 or 128, not {head_dim}"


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
) -> tuple[Float[Array, "tokens heads dim"], KVPages]:
    """The queries, and the pages with the new keys and values. `head_norms` are for the queries and the keys."""
    operands = x, projection, norm, head_norms, rotation, pages, write_indices
    if not uses_kernel(len(x), projection, kernels) or why_unsupported(pages.shape[-1]):
        return reference.project_and_write(*operands, kernels=kernels)
    from jaxspec_kernels.qkv import hopper  # needs a newer JAX than the reference does

    return hopper.project_and_write(*operands, interpret=kernels == "interpret")
