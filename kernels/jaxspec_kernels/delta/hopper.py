"""The gated delta rule one token at a time, with its convolution, norm and output gate, in one Mosaic GPU kernel.

A block takes one head of one run of segments, and keeps that head's matrix in registers. Every token goes through the
same instructions wherever it lies in a segment, so a result does not depend on how the tokens were divided into calls.

For the convolution each thread takes one channel of the query, the key and the value. Those three vectors then pass
through shared memory to the threads that hold the matching columns and rows of the matrix.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxspec_kernels import mosaic
from jaxspec_kernels.attention import Segments
from jaxspec_kernels.delta.operands import DIM, LENGTH_EPS, DeltaInputs, DeltaParameters, DeltaState, Heads, log_decay
from jaxspec_kernels.mosaic import Ref

# Eight threads share a row of the matrix, with four adjacent elements at a time, so that they read whole cache lines.
_MATRIX = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 32), (4, 32), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
_PER_COLUMN, _PER_ROW = _MATRIX.reduce(0), _MATRIX.reduce(1)
_PER_THREAD = plgpu.Layout.WG_STRIDED((DIM,), 1)


@mosaic.lowered_once
def by_token(
    inputs: DeltaInputs,
    parameters: DeltaParameters,
    state: DeltaState,
    segments: Segments,
    run_lengths: Int[Array, "segments"],
    *,
    width: int,
    interpret: bool,
    writes_state: bool = True,
    writes_outputs: bool = True,
) -> tuple[Float[Array, "tokens outputs"] | None, DeltaState | None]:
    heads = Heads.of(parameters, state)
    stored = jax.tree.map(jax.new_ref, state) if writes_state else None  # The kernel writes in place.

    def run_block(
        inputs: DeltaInputs, parameters: Any, given: Any, segments: Segments, lengths: Ref, *out: Ref
    ) -> None:
        segment, head = lax.axis_index("segment"), lax.axis_index("head")
        mosaic.start_next_kernel(interpret)
        mosaic.await_inputs(interpret)
        slot, start, length = segments.rows[segment], segments.starts[segment], lengths[segment]
        out_ref = out[0].at[:, pl.ds(head * DIM, DIM)] if writes_outputs else None

        @pl.when(length > 0)
        def add_run() -> None:
            matrix_ref, history_ref = (ref.at[slot, head] for ref in stored or given)
            history_refs = [
                history_ref.at[i, pl.ds(j * DIM, DIM)] for j in range(3) for i in range(history_ref.shape[0])
            ]
            # Zeros are selected at position 0, since the slot's last request may have left NaN.
            loaded = [_load(matrix_ref, _MATRIX), *map(_load, history_refs)]
            matrix, *history = (mosaic.select(start > 0, x, jnp.zeros_like(x)) for x in loaded)
            add = functools.partial(_add_tokens, inputs, parameters, heads, out_ref, segment * width, length)
            matrix, history = pl.run_scoped(functools.partial(add, matrix, history), plgpu.SMEM((4, DIM), jnp.float32))
            if writes_state:
                for ref, x in zip([matrix_ref, *history_refs], [matrix, *history], strict=True):
                    ref[...] = x.astype(ref.dtype)

        if out_ref is not None:

            @pl.loop(segments.counts[segment], width)
            def zero_padding(offset: Array) -> None:
                out_ref[segment * width + offset] = plgpu.layout_cast(jnp.zeros(DIM, out_ref.dtype), _PER_THREAD)

    grid = {"segment": len(segments.rows), "head": heads.value_heads}
    out_type = [jax.ShapeDtypeStruct((len(inputs.projected), heads.value_heads * DIM), inputs.projected.dtype)]
    run = mosaic.kernel(run_block, "delta", grid, interpret, out_type=out_type if writes_outputs else [])
    outputs = run(inputs, parameters, None if writes_state else state, segments, run_lengths)
    return outputs[0] if writes_outputs else None, stored and DeltaState(*map(jax.freeze, stored))


def _add_tokens(
    inputs: Any,
    parameters: Any,
    heads: Heads,
    out_ref: Ref,
    first_token: Array,
    length: Array,
    matrix: Array,
    history: list[Array],
    smem: Ref,
) -> tuple[Array, list[Array]]:
    """`history` has the past queries, oldest first, then the past keys and the past values."""
    head, past = lax.axis_index("head"), len(history) // 3
    key_head, first_value = lax.div(head, heads.value_heads // heads.key_heads), 2 * heads.key_heads
    vectors = key_head, heads.key_heads + key_head, first_value + head, first_value + heads.value_heads + head
    channels = [pl.ds(vector * DIM, DIM) for vector in vectors]  # of the query, key, value and output gate
    taps = [[_load(parameters.convolution.at[part, 0, i]) for i in range(past + 1)] for part in channels[:3]]
    gain, log_rate, bias = _load(parameters.norm.gain), parameters.log_rate[head], parameters.decay_bias[head]
    q_smem, k_smem, v_smem, out_smem = (smem.at[i] for i in range(4))

    def fetch(offset: Any) -> list[Array]:
        token = first_token + jnp.minimum(offset, length - 1)
        gates = [inputs.gates[token, head + i * heads.value_heads] for i in range(2)]
        return [*(plgpu.load(inputs.projected.at[token, part], layout=_PER_THREAD) for part in channels), *gates]

    def add_token(offset: Array, carry: tuple) -> tuple:
        matrix, history, token = carry
        following = fetch(offset + 1)  # It is loaded now, so that it has arrived when the next iteration starts.
        *raw, output_gate, decay_input, strength_input = (x.astype(jnp.float32) for x in token)
        windows = [[*history[i * past : (i + 1) * past], raw[i]] for i in range(3)]
        for ref, window, weights in zip((q_smem, k_smem, v_smem), windows, taps, strict=True):
            ref[...] = _silu(functools.reduce(jnp.add, map(jnp.multiply, window, weights)))

        k, decay = _unit_rows(k_smem), jnp.exp(log_decay(decay_input, log_rate, bias))
        change = (_load(v_smem, _PER_ROW) - decay * (matrix * k).sum(axis=1)) / (1 + jnp.exp(-strength_input))
        matrix = decay * matrix + _broadcast(change, axis=0) * k
        if out_ref is not None:
            out_smem[...] = (matrix * _unit_rows(q_smem)).sum(axis=1) * DIM**-0.5
            normed = _load(out_smem) * lax.rsqrt(_squared_length(out_smem) / DIM + parameters.norm.eps)
            out_ref[first_token + offset] = (normed * gain * _silu(output_gate)).astype(out_ref.dtype)
        return matrix, [x for window in windows for x in window[1:]], following

    return lax.fori_loop(0, length, add_token, (matrix, history, fetch(0)))[:2]


def _load(ref: Ref, layout: Any = _PER_THREAD) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)


def _silu(x: Array) -> Array:
    return x / (1 + jnp.exp(-x))


def _squared_length(vector_smem: Ref) -> Array:
    """In this layout each warp holds the whole vector, so the sum needs no exchange between warps."""
    x = _load(vector_smem, _PER_COLUMN)
    return (x * x).sum()


def _unit_rows(vector_smem: Ref) -> Array:
    """A matrix in which every row is the vector, scaled to length 1."""
    return _broadcast(_load(vector_smem, _PER_COLUMN) * lax.rsqrt(_squared_length(vector_smem) + LENGTH_EPS), axis=1)


def _broadcast(vector: Array, axis: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (DIM, DIM), [axis]), _MATRIX)
