"""The norm, the QKV projection, the head norms, RoPE and the write to the cache, in one Mosaic GPU kernel.

RoPE combines each feature in the first half of a head with the same feature in the second half. So a block takes two
runs of weight rows (see `linear/stream.py`), at the same offset in the two halves of one query, key or value head.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxspec_kernels import mosaic
from jaxspec_kernels.attention import KVPages
from jaxspec_kernels.attention.pages import saturate
from jaxspec_kernels.linear import Norm, Projection
from jaxspec_kernels.linear.norm import load_gain
from jaxspec_kernels.linear.stream import block_tokens, multiply
from jaxspec_kernels.linear.tiling import choose_tiling
from jaxspec_kernels.mosaic import MIN_COLUMNS, Ref
from jaxspec_kernels.mosaic.rows import load_rows, store_rows
from jaxspec_kernels.qkv.reference import Rotation

MAX_HEAD_DIM = 128  # A block may have to hold a whole head. `heads.py` serves larger ones.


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
    _, kv_heads, _, page_size, dim = pages.shape
    half, heads = dim // 2, len(projection.weight) // dim - 2 * kv_heads
    # A head norm sums over the whole head, so one block must then hold all of it.
    widths = [half] if head_norms else [16, 32, half]
    tiling = choose_tiling(len(x), len(projection.weight), projection, 2, widths, has_norm=True, is_invariant=True)
    run = tiling.features
    pool = jax.new_ref(pages.reshape(-1, dim))  # The kernel writes in place. Each row is one key or one value.

    def project_block(
        x_ref: Ref, projection: Projection, norm: Norm, head_norms: Any, angles: Rotation, indices_ref: Ref, q_ref: Ref
    ) -> None:
        tokens, head, first = block_tokens(tiling), lax.axis_index("head"), lax.axis_index("run") * run
        is_query, is_value = head < heads, head >= heads + kv_heads

        def before_loop() -> list[Array]:
            write_indices = load_rows(indices_ref, tokens, 0, MIN_COLUMNS, interpret)
            return [write_indices, *(load_rows(ref, tokens, first, run, interpret) for ref in angles)]

        run_starts = [head * dim + side * half + first for side in range(2)]
        plain, (write_indices, cos, sin) = multiply(x_ref, projection, norm, tiling, run_starts, interpret, before_loop)
        # If attention started any earlier, its blocks would all be placed on the few multiprocessors that are idle.
        mosaic.start_next_kernel(interpret)
        a, b = plain if head_norms is None else _apply_head_norm(plain, head_norms, is_query)
        rotated = a * cos - b * sin, b * cos + a * sin

        def store(ref: Ref, rows: Array) -> None:
            for side in range(2):
                result = mosaic.select(is_value, plain[side], rotated[side])
                store_rows(ref, rows, side * half + first, saturate(result, ref.dtype), interpret)

        # A page holds two planes of `page_size` rows for each KV head: its keys, then its values.
        plane = jnp.where(is_value, 2 * (head - heads - kv_heads) + 1, 2 * (head - heads))
        vectors = jnp.where(tokens < len(x), write_indices + plane * page_size, pool.shape[0])
        lax.cond(is_query, lambda: store(q_ref, tokens * heads + head), lambda: store(pool, vectors))

    grid = {"run": half // run, "head": heads + 2 * kv_heads, "tokens": len(x) // tiling.tokens}
    out_type = jax.ShapeDtypeStruct((len(x) * heads, dim), x.dtype)
    q = mosaic.kernel(project_block, "qkv", grid, interpret, out_type=out_type)(
        x, projection, norm, head_norms, rotation, jnp.broadcast_to(write_indices[:, None], (len(x), MIN_COLUMNS))
    )
    return q.reshape(len(x), heads, dim), jax.freeze(pool).reshape(pages.shape)


def _apply_head_norm(halves: list[Array], norms: tuple[Norm, Norm], is_query: Array) -> list[Array]:
    """Applies the queries' or the keys' RMSNorm to a head, which is given as its two halves."""
    (a, b), half = halves, halves[0].shape[1]
    factor = mosaic.broadcast_columns(lax.rsqrt((a * a + b * b).sum(axis=1) / (2 * half) + norms[0].eps), half)

    def gain(side: int) -> Array:
        return mosaic.select(is_query, *(load_gain(norm, side * half, half) for norm in norms))

    return [a * factor * gain(0), b * factor * gain(1)]
