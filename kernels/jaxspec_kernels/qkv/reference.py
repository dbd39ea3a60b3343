"""Queries, keys and values in plain XLA, apart from the projection, which chooses its own kernel."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import KVPages, write_pages
from jaxspec_kernels.linear import Norm, Projection, linear


class Rotation(NamedTuple):
    """RoPE, which rotates feature i of a head together with feature i + dim / 2."""

    cos: Float[Array, "*tokens half"]
    sin: Float[Array, "*tokens half"]

    def apply(self, x: Float[Array, "*tokens heads dim"]) -> Float[Array, "*tokens heads dim"]:
        (a, b), cos, sin = jnp.split(x.astype(jnp.float32), 2, axis=-1), self.cos[..., None, :], self.sin[..., None, :]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def split_heads(
    projected: Float[Array, "*tokens outputs"], kv_heads: int, head_norms: tuple[Norm, Norm] | None, rotation: Rotation
) -> tuple[Array, Array, Array]:
    """Queries, keys and values, each `[*tokens, heads, dim]`."""
    heads = projected.reshape(*projected.shape[:-1], -1, 2 * rotation.cos.shape[-1])
    q, k, v = jnp.split(heads, [heads.shape[-2] - 2 * kv_heads, heads.shape[-2] - kv_heads], axis=-2)
    if head_norms is not None:
        q, k = head_norms[0](q), head_norms[1](k)
    return rotation.apply(q), rotation.apply(k), v


def project_and_write(
    x: Array,
    projection: Projection,
    norm: Norm,
    head_norms: tuple[Norm, Norm] | None,
    rotation: Rotation,
    pages: KVPages,
    write_indices: Array,
    *,
    kernels: Kernels,
) -> tuple[Array, KVPages]:
    q, k, v = split_heads(linear(x, projection, norm=norm, kernels=kernels), pages.shape[1], head_norms, rotation)
    return q, write_pages(pages, k, v, write_indices)
