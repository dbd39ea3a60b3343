"""Causal attention of ragged queries over a paged cache."""

from jaxtyping import Array, Float

from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import reference
from jaxspec_kernels.attention.pages import KVPages, Segments, empty_pages, write_pages

__all__ = ["KVPages", "Segments", "empty_pages", "paged_attention", "write_pages"]


def paged_attention(
    q: Float[Array, "segments width heads dim"], pages: KVPages, segments: Segments, *, kernels: Kernels
) -> Float[Array, "segments width heads dim"]:
    """Each query attends to its sequence up to its own position, which `pages` must already hold.

    Whatever else the pages hold, NaN included, has no effect. The output for padding is finite and meaningless.
    """
    if kernels == "xla":
        return reference.paged_attention(q, pages, segments)
    from jaxspec_kernels.attention import hopper  # needs a newer JAX than the reference does

    return hopper.paged_attention(q, pages, segments, interpret=kernels == "interpret")
