"""Everything between a layer's input and its attention: norm, projection, rotation and the write to the cache."""

from jaxtyping import Array, Float, Int

from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import KVPages
from jaxspec_kernels.linear import Norm, Projection, streams
from jaxspec_kernels.qkv import reference
from jaxspec_kernels.qkv.reference import Rotation, split_heads

__all__ = ["Rotation", "project_and_write", "split_heads"]


def project_and_write(
    x: Float[Array, "tokens inputs"],
    projection: Projection,
    norm: Norm,
    head_norms: tuple[Norm, Norm] | None,
    rotation: Rotation,
    pages: KVPages,
    places: Int[Array, "tokens"],
    *,
    kernels: Kernels,
) -> tuple[Float[Array, "tokens heads dim"], KVPages]:
    """The queries, and the pages with the new keys and values. `head_norms` are for the queries and the keys."""
    operands = x, projection, norm, head_norms, rotation, pages, places
    if not streams(len(x), projection, kernels):
        return reference.project_and_write(*operands)
    from jaxspec_kernels.qkv import hopper  # needs a newer JAX than the reference does

    return hopper.project_and_write(*operands, interpret=kernels == "interpret")
