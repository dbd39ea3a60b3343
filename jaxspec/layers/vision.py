"""The layers of a vision tower, in plain XLA.

An image is cut into square patches. They are ordered by the token that they merge into, and row by row within it.
Each function is a program of its own, so a new image size compiles one block and not all of them.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt8

from jaxspec.layers.linear import Linear
from jaxspec.layers.rope import rotation_at
from jaxspec.specs.weights import Weights
from jaxspec_kernels.linear import Projection, linear
from jaxspec_kernels.qkv import Rotation

NORM_EPS = 1e-6
MAX_SCORES = 2**23  # attention holds at most this many scores for each head at a time

States = Float[Array, "patches hidden"]


class Grid(NamedTuple):
    """The image's size in patches. It is data, so that images of similar area share their programs."""

    rows: Int[Array, ""]
    columns: Int[Array, ""]


@functools.partial(jax.jit, static_argnames=("merge", "head_dim", "theta"))
def embed_patches(
    weights: Weights, pixels: UInt8[Array, "patches 3 side side"], grid: Grid, merge: int, head_dim: int, theta: float
) -> tuple[States, Rotation]:
    """Also returns each patch's rotation: half of the angles come from its row, and half from its column."""
    kernel, table = weights["patches.weight"], weights["positions.weight"]
    # The tower was made for video, and sees a still image as several equal frames.
    frames = jnp.broadcast_to((pixels / 127.5 - 1)[:, :, None], (len(pixels), *kernel.shape[1:])).astype(kernel.dtype)
    projection = Projection(kernel.reshape(len(kernel), -1), None, weights["patches.bias"])
    x = linear(frames.reshape(len(pixels), -1), projection, kernels="xla")

    token, within = jnp.divmod(jnp.arange(len(pixels)), merge**2)
    token_row, token_column = jnp.divmod(token, grid.columns // merge)
    rows, columns = token_row * merge + within // merge, token_column * merge + within % merge
    x += _interpolate(table, rows, columns, grid).astype(x.dtype)
    rotation = rotation_at(jnp.stack([rows, columns], axis=1), head_dim // 2, theta, None)
    return x, Rotation(*(part.reshape(len(x), -1) for part in rotation))


@functools.partial(jax.jit, static_argnames="heads")
def vision_block(weights: Weights, x: States, rotation: Rotation, grid: Grid, heads: int) -> States:
    projected = Linear(weights, "qkv", "xla")(_layer_norm(weights, "attention_norm", x))
    q, k, v = jnp.unstack(projected.reshape(len(x), 3, heads, -1), axis=1)
    attended = _attend(rotation.apply(q), rotation.apply(k), v, grid.rows * grid.columns)
    x += Linear(weights, "out", "xla")(attended.reshape(x.shape))
    hidden = Linear(weights, "up", "xla")(_layer_norm(weights, "mlp_norm", x))
    return x + Linear(weights, "down", "xla")(jax.nn.gelu(hidden, approximate=True))


@functools.partial(jax.jit, static_argnames="merge")
def merge_patches(weights: Weights, x: States, merge: int) -> Float[Array, "tokens outputs"]:
    joined = _layer_norm(weights, "norm", x).reshape(-1, merge**2 * x.shape[1])
    return Linear(weights, "down", "xla")(jax.nn.gelu(Linear(weights, "up", "xla")(joined), approximate=False))


def _interpolate(table: Array, rows: Array, columns: Array, grid: Grid) -> States:
    """Stretches a square table of embeddings over the image, bilinearly and with the corners aligned."""
    side = math.isqrt(len(table))

    def neighbours(index: Array, count: Array) -> list[tuple[Array, Array]]:
        steps = jnp.maximum(count - 1, 1)
        lower, remainder = jnp.divmod(index * (side - 1), steps)
        return [(lower, 1 - remainder / steps), (lower + 1, remainder / steps)]

    square = table.reshape(side, side, -1)
    terms = [
        square.at[row, column].get(mode="clip") * (row_share * column_share)[:, None]
        for row, row_share in neighbours(rows, grid.rows)
        for column, column_share in neighbours(columns, grid.columns)
    ]
    return functools.reduce(jnp.add, terms)


def _attend(q: Array, k: Array, v: Array, num_patches: Array) -> Array:
    """Every patch attends to all the patches of its image, and not to the padding after them."""
    is_real = jnp.arange(len(k)) < num_patches
    einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)

    def attend_group(queries: Array) -> Array:
        scores = einsum("qhd,khd->hqk", queries, k) * q.shape[-1] ** -0.5
        return einsum("hqk,khd->qhd", jax.nn.softmax(scores, where=is_real).astype(v.dtype), v).astype(v.dtype)

    size = max(size for size in range(1, max(1, MAX_SCORES // len(k)) + 1) if len(q) % size == 0)
    return lax.map(attend_group, q.reshape(-1, size, *q.shape[1:])).reshape(q.shape)


def _layer_norm(weights: Weights, name: str, x: States) -> States:
    centred = x.astype(jnp.float32) - x.mean(axis=1, keepdims=True, dtype=jnp.float32)
    normed = centred * lax.rsqrt((centred**2).mean(axis=1, keepdims=True) + NORM_EPS)
    return (normed * weights[f"{name}.weight"] + weights[f"{name}.bias"]).astype(x.dtype)
