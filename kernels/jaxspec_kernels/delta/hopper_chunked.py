"""The gated delta rule a chunk of 64 tokens at a time, in Mosaic GPU. `chunked.py` has the same steps in plain XLA.

A block takes 64 rows of one head's matrix through one run of segments. Those rows are half of the head's values, and
the rows of a matrix do not affect each other. The matrix stays in float32, and the operands of products are bfloat16.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxspec_kernels import mosaic
from jaxspec_kernels.attention import Segments
from jaxspec_kernels.delta.chunked import invert_unit_lower
from jaxspec_kernels.delta.operands import DIM, run_lengths
from jaxspec_kernels.delta.reference import Updates
from jaxspec_kernels.mosaic import MIN_COLUMNS, ROWS, Ref, broadcast_columns
from jaxspec_kernels.mosaic.rows import load_rows, store_rows

CHUNK = ROWS
OPERAND = jnp.bfloat16


@mosaic.lowered_once
def by_chunk(
    updates: Updates, matrix: Float[Array, "slots heads value key"], segments: Segments, *, interpret: bool
) -> tuple[Float[Array, "segments width heads value"], Float[Array, "slots heads value key"]]:
    """The outputs for padding are left unwritten."""
    count, width, heads = updates.strength.shape
    heads_per_key = heads // updates.k.shape[2]
    stored = jax.new_ref(matrix)  # The kernel writes in place.

    def run_block(updates: Updates, slots_ref: Ref, starts_ref: Ref, lengths_ref: Ref, out_ref: Ref) -> None:
        segment, head, first_value = lax.axis_index("segment"), lax.axis_index("head"), lax.axis_index("half") * ROWS
        length = lengths_ref[segment]

        def add_next_chunk(index: Array, matrix: Array) -> Array:
            # Rows past the run's end read its last token again, since what follows may be another request's NaN.
            offset = index * CHUNK + mosaic.iota(MIN_COLUMNS, 0)
            rows, is_real = (segment * width + jnp.minimum(offset, length - 1)) * heads + head, offset < length
            q, k = (load_rows(ref, lax.div(rows, heads_per_key), 0, DIM, interpret) for ref in (updates.q, updates.k))
            v = load_rows(updates.v, rows, first_value, ROWS, interpret)
            log_decay, strength = (
                jnp.where(is_real, load_rows(ref, rows, 0, MIN_COLUMNS, interpret), 0.0).max(axis=1)
                for ref in (updates.log_decay, updates.strength)
            )
            wide, square = mosaic.swizzled((CHUNK, DIM), OPERAND), mosaic.swizzled((CHUNK, CHUNK), OPERAND)
            add = functools.partial(_add_chunk, matrix, Updates(q, k, v, log_decay, strength), interpret)
            matrix, outputs = pl.run_scoped(add, wide, wide, wide, square, plgpu.SMEM((CHUNK,), jnp.float32))
            store_rows(out_ref, jnp.where(is_real, rows, out_ref.shape[0]), first_value, outputs, interpret)
            return matrix

        @pl.when(length > 0)
        def add_run() -> None:
            matrix_ref = stored.at[slots_ref[segment], head, pl.ds(first_value, ROWS)]
            matrix = mosaic.select(starts_ref[segment] > 0, mosaic.load(matrix_ref), mosaic.zeros(DIM))
            matrix_ref[...] = lax.fori_loop(0, lax.div(length + CHUNK - 1, CHUNK), add_next_chunk, matrix)

    # Each array gets a row for each head of each token.
    vectors = (x.reshape(-1, DIM).astype(OPERAND) for x in updates[:3])
    numbers = (jnp.tile(x.reshape(-1, 1), MIN_COLUMNS) for x in updates[3:])
    grid = {"segment": count, "head": heads, "half": DIM // ROWS}
    out_type = jax.ShapeDtypeStruct((count * width * heads, DIM), OPERAND)
    outputs = mosaic.kernel(run_block, "delta_chunks", grid, interpret, out_type=out_type)(
        Updates(*vectors, *numbers), segments.rows, segments.starts, run_lengths(segments)
    )
    return outputs.reshape(count, width, heads, DIM), jax.freeze(stored)


def _add_chunk(
    matrix: Array, chunk: Updates, interpret: bool, q: Ref, k: Ref, matrix_smem: Ref, square_smem: Ref, vector_smem: Ref
) -> tuple[Array, Array]:
    def stage(smem: Ref, x: Array) -> Ref:
        smem[...] = x.astype(OPERAND)
        plgpu.commit_smem()  # This makes the write visible to wgmma.
        return smem

    def times_transposed(a: Ref, b: Ref) -> Array:
        return mosaic.add_products(mosaic.zeros(CHUNK), [(a, b.transpose((1, 0)))], interpret)

    def matmul(a: Array, b: Array) -> Array:
        return mosaic.add_products(mosaic.zeros(CHUNK), [(a.astype(OPERAND), stage(square_smem, b))], interpret)

    def down(per_token: Array) -> Array:
        return broadcast_columns(per_token, CHUNK)

    def across(per_token: Array) -> Array:
        vector_smem[...] = per_token
        return mosaic.load_vector(vector_smem)

    for smem, x in ((q, chunk.q), (k, chunk.k), (matrix_smem, matrix)):
        stage(smem, x)
    row, column, log_decays = mosaic.iota(CHUNK, 0), mosaic.iota(CHUNK, 1), across(chunk.log_decay)
    since_start, whole = jnp.where(column <= row, log_decays, 0.0).sum(axis=1), log_decays.sum(axis=1)
    between = jnp.exp(jnp.where(column <= row, down(since_start) - across(since_start), -jnp.inf))
    strength, kept = down(chunk.strength), down(jnp.exp(since_start))

    inverse = invert_unit_lower(strength * between * times_transposed(k, k), row, column, matmul)
    changes = matmul(inverse, strength * (chunk.v.astype(jnp.float32) - kept * times_transposed(k, matrix_smem)))
    outputs = matmul(between * times_transposed(q, k), changes) + kept * times_transposed(q, matrix_smem)
    remaining = stage(square_smem, changes * down(jnp.exp(whole - since_start)))
    decayed = matrix * broadcast_columns(jnp.exp(whole), DIM)
    return mosaic.add_products(decayed, [(remaining.transpose((1, 0)), k)], interpret), outputs
