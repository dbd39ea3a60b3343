"""The norm, the QKV projection, the head norms, RoPE and the write to the cache, in Mosaic GPU.

RoPE combines each feature in the first half of a head with the same feature in the second half. So a block takes two
runs of weight rows (see `linear/stream.py`), at the same offset in the two halves of one query, key or value head.
With hundreds of tokens it takes whole heads instead (see `linear/tiled.py`).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxspec_kernels import mosaic
from jaxspec_kernels.attention import KVPages
from jaxspec_kernels.attention.pages import saturate
from jaxspec_kernels.linear import Norm, Projection, can_tile, tiled
from jaxspec_kernels.linear.norm import load_gain
from jaxspec_kernels.linear.stream import block_tokens, multiply
from jaxspec_kernels.linear.tiling import MAX_WIDTH, choose_tiling
from jaxspec_kernels.mosaic import MIN_COLUMNS, Ref
from jaxspec_kernels.mosaic.rows import RowNumbers, load_rows, store_rows
from jaxspec_kernels.qkv.reference import Rotation

MAX_HEAD_DIM = 128  # A block may have to hold a whole head. `heads.py` serves larger ones.


class _PerToken(NamedTuple):
    """What a block needs to know about its tokens after the product."""

    write_indices: Any
    cos: Any
    sin: Any

    def load(self, tokens: RowNumbers, first: Any, run: int, interpret: bool) -> "_PerToken":
        write_indices = load_rows(self.write_indices, tokens, 0, MIN_COLUMNS, interpret)
        return _PerToken(write_indices, *(load_rows(ref, tokens, first, run, interpret) for ref in self[1:]))


@mosaic.lowered_once
def project_and_write(
    x: Array,
    projection: Projection,
    norm: Norm,
    head_norms: tuple[Norm, Norm] | None,
    rotation: Rotation,
    pages: KVPages,
    write_indices: Array,
    *,
    interpret: bool,
) -> tuple[Array, KVPages]:
    (_, kv_heads, _, page_size, dim), outputs = pages.shape, len(projection.weight)
    half, heads = dim // 2, outputs // dim - 2 * kv_heads
    pool = jax.new_ref(pages.reshape(-1, dim))  # The kernel writes in place. Each row is one key or one value.
    operands = head_norms, _PerToken(jnp.broadcast_to(write_indices[:, None], (len(x), MIN_COLUMNS)), *rotation)
    out_type = jax.ShapeDtypeStruct((len(x) * heads, dim), x.dtype)

    def rotate_and_store(
        plain: list[Array], head: Array, first: Any, tokens: RowNumbers, own: _PerToken, head_norms: Any, q_ref: Ref
    ) -> None:
        """`plain` has the features from `first` on, in each half of the head."""
        is_query, is_value = head < heads, head >= heads + kv_heads
        a, b = plain if head_norms is None else _apply_head_norm(plain, head_norms, is_query)
        rotated = a * own.cos - b * own.sin, b * own.cos + a * own.sin

        def store(ref: Ref, rows: Array) -> None:
            for side in range(2):
                result = mosaic.select(is_value, plain[side], rotated[side])
                store_rows(ref, rows, side * half + first, saturate(result, ref.dtype), interpret)

        # A page holds two planes of `page_size` rows for each KV head: its keys, then its values.
        plane = jnp.where(is_value, 2 * (head - heads - kv_heads) + 1, 2 * (head - heads))
        vectors = jnp.where(tokens < len(x), own.write_indices + plane * page_size, pool.shape[0])
        lax.cond(is_query, lambda: store(q_ref, tokens * heads + head), lambda: store(pool, vectors))

    def in_tiles() -> Array:
        width = tiled.choose_width(len(x), outputs, range(MAX_WIDTH, 0, -dim))

        def project_tile(multiply: tiled.Multiply, token: Array, feature: Array, operands: Any, q_ref: Ref) -> None:
            (head_norms, per_token), tokens = operands, token + mosaic.iota(MIN_COLUMNS, 0)
            own, total = per_token.load(tokens, 0, half, interpret), multiply()
            for offset in range(0, width, dim):
                plain = [total[:, first : first + half] for first in (offset, offset + half)]
                rotate_and_store(plain, lax.div(feature + offset, dim), 0, tokens, own, head_norms, q_ref)

        return tiled.for_each_tile(project_tile, x, projection, norm, operands, width, 1, out_type, [], interpret)

    def in_runs() -> Array:
        # A head norm sums over the whole head, so one block must then hold all of it.
        widths = [half] if head_norms else [16, 32, half]
        tiling = choose_tiling(len(x), outputs, projection, 2, widths, has_norm=True, is_invariant=True)
        run = tiling.features

        def project_block(x_ref: Ref, projection: Projection, norm: Norm, operands: Any, q_ref: Ref) -> None:
            tokens, head, first = block_tokens(tiling), lax.axis_index("head"), lax.axis_index("run") * run
            (head_norms, per_token), starts = operands, [head * dim + side * half + first for side in range(2)]
            plain, own = multiply(
                x_ref,
                projection,
                norm,
                tiling,
                starts,
                interpret,
                lambda: per_token.load(tokens, first, run, interpret),
            )
            # If attention started earlier, its blocks would all be placed on the few multiprocessors that are idle.
            mosaic.start_next_kernel(interpret)
            rotate_and_store(plain, head, first, tokens, own, head_norms, q_ref)

        grid = {"run": half // run, "head": outputs // dim, "tokens": len(x) // tiling.tokens}
        return mosaic.kernel(project_block, "qkv", grid, interpret, out_type=out_type)(x, projection, norm, operands)

    q = in_tiles() if can_tile(len(x), projection) else in_runs()
    return q.reshape(len(x), heads, dim), jax.freeze(pool).reshape(pages.shape)


def _apply_head_norm(halves: list[Array], norms: tuple[Norm, Norm], is_query: Array) -> list[Array]:
    """Applies the queries' or the keys' RMSNorm to a head, which is given as its two halves."""
    (a, b), half = halves, halves[0].shape[1]
    factor = mosaic.broadcast_columns(lax.rsqrt((a * a + b * b).sum(axis=1) / (2 * half) + norms[0].eps), half)

    def gain(side: int) -> Array:
        return mosaic.select(is_query, *(load_gain(norm, side * half, half) for norm in norms))

    return [a * factor * gain(0), b * factor * gain(1)]
