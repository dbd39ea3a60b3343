"""The head norms, RoPE and the write to the cache, in one Mosaic GPU kernel that follows the QKV projection.

It serves the heads that `hopper.py` cannot: large ones, those with partial RoPE, and those with an output gate. A block
takes one query, key or value head of up to 64 tokens.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.attention import KVPages
from jaxspec_kernels.attention.pages import saturate
from jaxspec_kernels.linear import Norm
from jaxspec_kernels.linear.norm import load_gain
from jaxspec_kernels.mosaic import MIN_COLUMNS, ROWS, Ref
from jaxspec_kernels.mosaic.rows import RowNumbers, load_rows, store_rows
from jaxspec_kernels.qkv.reference import Rotation


@mosaic.lowered_once
def split_and_write(
    projected: Float[Array, "tokens vectors dim"],
    head_norms: tuple[Norm, Norm] | None,
    rotation: Rotation,
    pages: KVPages,
    write_indices: Array,
    *,
    has_gate: bool,
    interpret: bool,
) -> tuple[Array, Array | None, KVPages]:
    (count, vectors, dim), (_, kv_heads, _, page_size, _) = projected.shape, pages.shape
    first_key, half = vectors - 2 * kv_heads, rotation.cos.shape[-1]
    per_query = 1 + has_gate  # The number of vectors that belong to one query head.
    heads = first_key // per_query
    # A head is handled in pieces: the two that RoPE pairs, and the rest.
    pieces = [(first, size) for first, size in [(0, half), (half, half), (2 * half, dim - 2 * half)] if size]
    pool = jax.new_ref(pages.reshape(-1, dim))  # The kernel writes in place. Each row is one key or one value.

    def split_block(projected_ref: Ref, head_norms: Any, angles: Rotation, indices_ref: Ref, *out_refs: Ref) -> None:
        vector, tokens = lax.axis_index("vector"), lax.axis_index("tokens") * ROWS + mosaic.iota(MIN_COLUMNS, 0)
        mosaic.start_next_kernel(interpret)
        mosaic.await_inputs(interpret)

        def move(ref: Ref, rows: RowNumbers, norm_index: int | None) -> None:
            """Queries (0) and keys (1) are normed and rotated on the way."""
            x = [load_rows(projected_ref, tokens * vectors + vector, *piece, interpret) for piece in pieces]
            if norm_index is not None:
                cos, sin = (load_rows(angle, tokens, 0, half, interpret) for angle in angles)
                x = [piece.astype(jnp.float32) for piece in x]
                a, b, *rest = x if head_norms is None else _normed(x, head_norms[norm_index], pieces)
                x = [a * cos - b * sin, b * cos + a * sin, *rest]
            for piece, (first, _) in zip(x, pieces, strict=True):
                store_rows(ref, rows, first, saturate(piece, ref.dtype), interpret)

        for kind, out_ref in enumerate(out_refs):

            @pl.when((vector < first_key) & (lax.rem(vector, per_query) == kind))
            def move_query_or_gate(kind: int = kind, out_ref: Ref = out_ref) -> None:
                move(out_ref, tokens * heads + lax.div(vector, per_query), None if kind else 0)

        for is_value in range(2):
            head = vector - first_key - is_value * kv_heads

            @pl.when((head >= 0) & (head < kv_heads))
            def move_key_or_value(is_value: int = is_value, head: Array = head) -> None:
                # A page holds two planes of `page_size` rows for each KV head: its keys, then its values.
                rows = load_rows(indices_ref, tokens, 0, MIN_COLUMNS, interpret) + (2 * head + is_value) * page_size
                move(pool, jnp.where(tokens < count, rows, pool.shape[0]), None if is_value else 1)

    grid = {"vector": vectors, "tokens": pl.cdiv(count, ROWS)}
    out_type = [jax.ShapeDtypeStruct((count * heads, dim), projected.dtype)] * per_query
    outputs = mosaic.kernel(split_block, "heads", grid, interpret, out_type=out_type)(
        projected.reshape(-1, dim), head_norms, rotation, jnp.broadcast_to(write_indices[:, None], (count, MIN_COLUMNS))
    )
    q, *gate = (out.reshape(count, heads, dim) for out in outputs)
    return q, gate[0] if gate else None, jax.freeze(pool).reshape(pages.shape)


def _normed(x: list[Array], norm: Norm, pieces: list[tuple[int, int]]) -> list[Array]:
    squares = sum((piece * piece).sum(axis=1) for piece in x)
    factor = lax.rsqrt(squares / norm.gain.shape[0] + norm.eps)
    return [
        piece * mosaic.broadcast_columns(factor, size) * load_gain(norm, first, size)
        for piece, (first, size) in zip(x, pieces, strict=True)
    ]
