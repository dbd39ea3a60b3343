"""Brings the embeddings of images into a prefill."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class ImagePlan(NamedTuple):
    """What a model with a vision tower needs to know about each token of a prefill."""

    is_image: Bool[Array, "segments width"]  # A token's id cannot tell, since a model may generate the image token.
    rope_shifts: Int[Array, "segments width 3"]  # RoPE's time, row and column, minus the token's position


def stage_image(
    staged: Float[Array, "prefill_tokens hidden"], embeddings: Float[Array, "tokens hidden"], span: Int[Array, "3"]
) -> Float[Array, "prefill_tokens hidden"]:
    """`span` says which tokens of the pass are in the image: the first, its index in the image, and their number."""
    first, first_in_image, count = span
    offsets = jnp.arange(len(staged)) - first
    rows = jnp.take(embeddings, first_in_image + offsets, axis=0, mode="clip")
    return jnp.where(((offsets >= 0) & (offsets < count))[:, None], rows, staged)
