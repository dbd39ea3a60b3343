"""Attention of ragged queries over a paged cache."""

from jaxtyping import Array, Float

from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import reference
from jaxspec_kernels.attention.pages import KVPages, Segments, empty_pages, write_pages

__all__ = ["KVPages", "Segments", "empty_pages", "paged_attention", "write_pages"]

INVARIANT_SPLITS = 4  # enough for a lone request, and not too many for a crowd


def paged_attention(
    q: Float[Array, "tokens heads dim"],
    pages: KVPages,
    segments: Segments,
    width: int,
    *,
    kernels: Kernels,
    causal: bool = True,
) -> Float[Array, "tokens heads dim"]:
    """Each query attends to its sequence up to its own position, which `pages` must already hold.

    Without `causal` it attends up to the end of its segment instead. The segments' tokens lie end to end in `q`.
    The kernel ignores any that follow them, and leaves their output unwritten.

    Whatever else the pages hold, NaN included, has no effect. The output for padding is finite and meaningless.
    """
    if kernels == "xla":
        return reference.paged_attention(q, pages, segments, width, causal=causal)
    from jaxspec_kernels.attention import hopper  # needs a newer JAX than the reference does

    splits, interpret = None if kernels == "pallas" else INVARIANT_SPLITS, kernels == "interpret"
    return hopper.paged_attention(q, pages, segments, width=width, causal=causal, splits=splits, interpret=interpret)
