"""Attention of ragged queries over a paged cache."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import reference
from jaxspec_kernels.attention.pages import KVPages, Segments, Singles, write_pages
from jaxspec_kernels.attention.reference import apply_gate

__all__ = ["KVPages", "Segments", "Singles", "apply_gate", "paged_attention", "why_unsupported", "write_pages"]

# Batch invariance needs a fixed number of context splits. A lone request is fastest with many. A large batch pays for
# each, unless `prefill.py` can take it, so other kinds of attention get a compromise.
MANY_SPLITS, FEW_SPLITS = 16, 4
MIN_PREFILL_QUERIES = 48  # of one KV head in a segment; with fewer, reading the context takes the most time
MIN_PREFILL_CONTEXTS = 256  # segments times KV heads; fewer would leave multiprocessors idle


def why_unsupported(head_dim: int, page_size: int) -> str | None:
    """Why the kernel cannot attend at these sizes, or None if it can."""
    if head_dim not in (64, 128, 256, 512):
        return f"the attention kernel needs a head size of 64, 128, 256 or 512, not {head_dim}"
    if page_size not in (16, 32) and page_size % 64:
        return f"the attention kernel needs a block_size of 16, 32 or a multiple of 64, not {page_size}"
    return None


def paged_attention(
    q: Float[Array, "tokens heads dim"],
    pages: KVPages,
    segments: Segments,
    width: int,
    *,
    kernels: Kernels,
    causal: bool = True,
    gate: Float[Array, "tokens heads dim"] | None = None,
    window: int | None = None,
    scale: float | None = None,
    sinks: Float[Array, "heads"] | None = None,
) -> Float[Array, "tokens heads dim"]:
    """Each query attends to its sequence up to its own position, which `pages` must already hold.

    Without `causal` it attends up to the end of its segment instead. The segments' tokens lie end to end in `q`.
    The kernel ignores any that follow them, and leaves their output unwritten.

    With a `window`, a query sees only that many positions, its own included. Pages that lie before the window of a
    segment's first query are not read, so their entries in the page table may be stale.

    `scale` multiplies the scores, and is 1 / sqrt(dim) by default. A head's *sink* is one more score in its softmax,
    which is not scaled and has no value. With a `gate`, the output is multiplied by its sigmoid.

    Whatever else the pages hold, NaN included, has no effect. The output for padding is finite and meaningless.
    """
    assert causal or window is None
    if (singles := segments.singles) is not None:
        attend = functools.partial(paged_attention, kernels=kernels, window=window, scale=scale, sinks=sinks)
        alone = Segments(segments.page_table, singles.rows, singles.starts, singles.is_real.astype(jnp.int32))
        first_q, first_gate = jax.tree.map(lambda x: x[: len(singles.rows)], (q, gate))
        attended = attend(q, pages, segments._replace(singles=None), width, causal=causal, gate=gate)
        return singles.replace_first(attended, attend(first_q, pages, alone, 1, gate=first_gate))
    *_, page_size, head_dim = pages.shape
    if kernels == "xla" or why_unsupported(head_dim, page_size):
        count = len(segments.rows) * width
        attended = reference.paged_attention(
            q[:count], pages, segments, width, causal=causal, window=window, scale=scale, sinks=sinks
        )
        return apply_gate(jnp.pad(attended, [(0, len(q) - count), (0, 0), (0, 0)]), gate)
    from jaxspec_kernels.attention import hopper, prefill  # need a newer JAX than the reference does

    is_plain = causal and gate is window is sinks is None and head_dim <= 128 and pages.dtype == q.dtype
    splits = None if kernels == "pallas" else MANY_SPLITS if is_plain else FEW_SPLITS
    options = {"width": width, "scale": scale, "interpret": kernels == "interpret"}
    count, kv_heads = len(segments.rows), pages.shape[1]
    is_large = count * kv_heads >= MIN_PREFILL_CONTEXTS and count % 2 == 0
    has_many_queries = width * q.shape[1] >= MIN_PREFILL_QUERIES * kv_heads
    if is_plain and is_large and (splits or has_many_queries):
        return prefill.paged_attention(q, pages, segments, **options, splits=splits or 1)
    return hopper.paged_attention(
        q, pages, segments, gate, sinks, **options, causal=causal, window=window, splits=splits
    )
