"""Attention over packed rows, without a paged cache, so that it can be differentiated."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec_kernels.linear.reference import full_precision

Heads = Float[Array, "rows tokens heads dim"]


def visible_context(columns: Array, positions: Array, width: int) -> Bool[Array, "rows tokens width"]:
    """Returns a mask of the columns that precede each given token in its own sequence."""
    distance = columns[..., None] - jnp.arange(width)
    return (distance > 0) & (distance <= positions[..., None])


def attend_causally(q: Heads, k: Heads, v: Heads, positions: Int[Array, "rows width"]) -> Heads:
    rows, width, kv_heads, dim = k.shape
    visible = visible_context(jnp.arange(width), positions, width) | jnp.eye(width, dtype=bool)
    scores = einsum_float32("rqhgd,rkhd->rhgqk", q.reshape(rows, width, kv_heads, -1, dim), k)
    weights = attention_weights(scores, visible[:, None, None], v)
    return einsum_float32("rhgqk,rkhd->rqhgd", weights, v).astype(q.dtype).reshape(q.shape)


def attend_from_anchors(
    q: Heads,
    context: tuple[Heads, Heads],
    sees_context: Bool[Array, "rows anchors width"],
    own: tuple[Array, Array],
    sees_own: Bool[Array, "rows anchors own"],
) -> Heads:
    """Attends, in one softmax, to the row's `context` and to the keys and values of each anchor's `own` drafts.

    `q` holds the queries of one anchor after another. Both arrays of `own` are `[rows, anchors, own, kv_heads, dim]`.
    """
    rows, anchors, _, kv_heads, dim = own[0].shape
    grouped = q.reshape(rows, anchors, q.shape[1] // anchors, kv_heads, -1, dim)
    scores = (
        einsum_float32("raqhgd,rkhd->rhaqgk", grouped, context[0]),
        einsum_float32("raqhgd,rakhd->rhaqgk", grouped, own[0]),
    )
    visible = jnp.concatenate([sees_context, sees_own], axis=-1)[:, None, :, None, None]
    weights = attention_weights(jnp.concatenate(scores, axis=-1), visible, own[1])
    on_context, on_own = jnp.split(weights, [sees_context.shape[-1]], axis=-1)
    mixed = einsum_float32("rhaqgk,rkhd->raqhgd", on_context, context[1]) + einsum_float32(
        "rhaqgk,rakhd->raqhgd", on_own, own[1]
    )
    return mixed.astype(q.dtype).reshape(q.shape)


def attention_weights(scores: Array, visible: Array, values: Array) -> Array:
    scaled = scores * values.shape[-1] ** -0.5
    return jax.nn.softmax(jnp.where(visible, scaled, jnp.finfo(jnp.float32).min)).astype(values.dtype)


def einsum_float32(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision=full_precision(a), preferred_element_type=jnp.float32)
