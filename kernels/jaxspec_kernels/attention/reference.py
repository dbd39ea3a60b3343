"""Paged attention in plain XLA.

It gathers every page in a segment's row of the page table, whether or not it is in use. Callers should therefore pass a
table that is no wider than they need.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxspec_kernels.attention.pages import KVPages, Segments
from jaxspec_kernels.linear.reference import full_precision

# Segments are processed in groups that gather at most this many cached positions, to bound the temporary memory.
MAX_GATHERED_POSITIONS = 1 << 16
# A CPU is several times faster when the gathered keys and values fit in its caches.
MAX_GATHERED_ON_A_CPU = 1 << 10


def paged_attention(
    q: Float[Array, "tokens heads dim"], pages: KVPages, segments: Segments, width: int, *, causal: bool = True
) -> Float[Array, "tokens heads dim"]:
    num_segments, (_, heads, dim) = len(segments.rows), q.shape
    _, kv_heads, _, page_size, _ = pages.shape
    context = segments.page_table.shape[1] * page_size
    key_positions = jnp.arange(context)

    def attend(q: Array, row: Array, start: Array, count: Array) -> Array:
        gathered = jnp.take(pages, segments.page_table[row], axis=0, mode="clip")
        k, v = (gathered[:, :, i].swapaxes(0, 1).reshape(kv_heads, context, dim) for i in range(2))
        written = (key_positions < start + count) & (count > 0)
        # A masked position has a weight of zero, but zero times NaN is NaN. So zero the unwritten values, and any NaN
        # in the values of the segment's tokens after the first. A draft token with NaNs then cannot affect earlier
        # queries. Later ones still get NaN from its key.
        v = jnp.where(written[:, None] & ~(jnp.isnan(v) & (key_positions > start)[:, None]), v, 0)
        q = q.reshape(width, kv_heads, heads // kv_heads, dim)
        scores = jnp.einsum("whgd,hcd->hwgc", q, k, precision=full_precision(q), preferred_element_type=jnp.float32)
        visible = written & (key_positions <= start + jnp.arange(width)[:, None, None]) if causal else written
        weights = jax.nn.softmax(jnp.where(visible, scores * dim**-0.5, jnp.finfo(jnp.float32).min))
        out = jnp.einsum("hwgc,hcd->hwgd", weights.astype(v.dtype), v, precision=full_precision(v))
        return out.swapaxes(0, 1).reshape(width, heads, dim)

    arguments = (q.reshape(-1, width, heads, dim), segments.rows, segments.starts, segments.counts)

    def attend_in_groups(group: int) -> Array:
        if group >= num_segments:
            return jax.vmap(attend)(*arguments)
        return lax.map(lambda segment: attend(*segment), arguments, batch_size=group)

    return lax.platform_dependent(
        cpu=lambda: attend_in_groups(max(1, MAX_GATHERED_ON_A_CPU // context)),
        default=lambda: attend_in_groups(max(1, MAX_GATHERED_POSITIONS // context)),
    ).reshape(q.shape)
