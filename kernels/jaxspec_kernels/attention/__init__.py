"""Attention of ragged queries over a paged cache."""

from jaxtyping import Array, Float

from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import reference
from jaxspec_kernels.attention.pages import KVPages, Segments, empty_pages, write_pages

__all__ = ["KVPages", "Segments", "empty_pages", "paged_attention", "write_pages"]


def paged_attention(
    q: Float[Array, "segments width heads dim"],
    pages: KVPages,
    segments: Segments,
    *,
    kernels: Kernels,
    causal: bool = True,
) -> Float[Array, "segments width heads dim"]:
    """Each query attends to its sequence up to its own position, which `pages` must already hold.

    Without `causal` it attends up to the end of its segment instead.

    Whatever else the pages hold, NaN included, has no effect. The output for padding is finite and meaningless.
    """
    if kernels == "xla":
        return reference.paged_attention(q, pages, segments, causal=causal)
    from jaxspec_kernels.attention import hopper  # needs a newer JAX than the reference does

    return hopper.paged_attention(q, pages, segments, causal=causal, interpret=kernels == "interpret")
