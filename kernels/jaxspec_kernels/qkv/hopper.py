"""Queries, keys and values in one Mosaic GPU kernel. A block takes matching runs from the two halves of one head."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxspec_kernels import mosaic
from jaxspec_kernels.attention import KVPages
from jaxspec_kernels.linear import Norm, Projection
from jaxspec_kernels.linear.stream import block_tokens, by_product, multiply
from jaxspec_kernels.linear.tiling import choose_tiling
from jaxspec_kernels.mosaic import ROWS, Ref
from jaxspec_kernels.qkv.reference import Rotation

MIN_RUN = 32  # a token's two runs then fill the 128 bytes at which a copy must start


@mosaic.lowered_once
def project_and_write(
    x: Array,
    projection: Projection,
    norm: Norm,
    head_norms: tuple[Norm, Norm] | None,
    rotation: Rotation,
    pages: KVPages,
    places: Array,
    *,
    interpret: bool,
) -> tuple[Array, KVPages]:
    _, kv_heads, _, page_size, dim = pages.shape
    half, heads = dim // 2, len(projection.weight) // dim - 2 * kv_heads
    tiling = choose_tiling(
        len(x), len(projection.weight), projection.weight, 2, [half] if head_norms else [MIN_RUN, half], has_norm=True
    )
    run = tiling.features
    pool = jax.new_ref(pages.reshape(-1, 2, half))

    def project_block(
        x_ref: Ref, projection: Projection, norm: Norm, head_norms: Any, angles: Rotation, places_ref: Ref, q_ref: Ref
    ) -> None:
        head, first_token = lax.axis_index("head"), lax.axis_index("tokens") * tiling.tokens
        first = lax.axis_index("run") * run
        is_query, is_value = head < heads, head >= heads + kv_heads

        def load_angles() -> list[Array]:
            return [mosaic.load(ref.at[pl.ds(first_token, ROWS), pl.ds(first, run)]) for ref in angles]

        firsts = [head * dim + side * half + first for side in range(2)]
        plain, (cos, sin) = multiply(x_ref, projection, norm, tiling, firsts, interpret, load_angles)
        mosaic.start_next_kernel(interpret)  # any earlier, and attention's blocks crowd the idle multiprocessors
        a, b = plain if head_norms is None else _normalize(plain, head_norms, is_query)
        rotated = a * cos - b * sin, b * cos + a * sin
        sides = [_either(is_value, v, qk).astype(x.dtype) for v, qk in zip(plain, rotated, strict=True)]

        @functools.partial(pl.run_scoped, out_smem=plgpu.SMEM((ROWS, 2, run), x.dtype))
        def _(out_smem: Ref) -> None:
            mosaic.store_flat(out_smem, jnp.concatenate(sides, axis=1), interpret)
            plgpu.commit_smem()

            @pl.when(is_query)
            def _() -> None:
                queries = q_ref.at[block_tokens(tiling), head, :, pl.ds(first, run)]
                plgpu.copy_smem_to_gmem(out_smem.at[: tiling.tokens], queries)

            plane = jnp.where(is_value, 2 * (head - heads - kv_heads) + 1, 2 * (head - heads))

            def write(token: Array, place: Array) -> None:
                vector = pool.at[place + plane * page_size, :, pl.ds(first, run)]
                plgpu.copy_smem_to_gmem(out_smem.at[token], vector, commit_group=False)

            @pl.loop(0, jnp.where(is_query, 0, tiling.tokens), step=8)
            def _(token: Array) -> None:
                for i, place in enumerate([places_ref[first_token + token + i] for i in range(8)]):  # the loads overlap
                    pl.when(place < pool.shape[0])(functools.partial(write, token + i, place))

            plgpu.commit_smem_to_gmem_group()
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    angles = Rotation(*(jnp.pad(table, [(0, ROWS - tiling.tokens), (0, 0)]) for table in rotation))
    grid = {"run": half // run, "head": heads + 2 * kv_heads, "tokens": len(x) // tiling.tokens}
    out_type = jax.ShapeDtypeStruct((len(x), heads, 2, half), x.dtype)
    q = mosaic.kernel(project_block, "qkv", grid, interpret, out_type=out_type)(
        x, projection, by_product(norm, projection, tiling), head_norms, angles, places
    )
    return q.reshape(len(x), heads, dim), jax.freeze(pool).reshape(pages.shape)


def _normalize(sides: list[Array], norms: tuple[Norm, Norm], is_query: Array) -> list[Array]:
    (a, b), half = sides, sides[0].shape[1]
    factor = mosaic.across(lax.rsqrt((a * a + b * b).sum(axis=1) / (2 * half) + norms[0].eps), half)

    def gain(side: int) -> Array:
        gains = (mosaic.load_row(norm.gain.at[pl.ds(side * half, half)]) for norm in norms)
        return _either(is_query, *gains).astype(a.dtype)

    return [a * factor * gain(0), b * factor * gain(1)]


def _either(condition: Array, a: Array, b: Array) -> Array:
    return jnp.where(jnp.broadcast_to(condition, a.shape), a, b)
