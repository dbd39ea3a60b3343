"""The inputs, parameters and state of the gated delta rule, and the arithmetic that all its forms share."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec_kernels.attention import Segments
from jaxspec_kernels.linear import Norm

DIM = 128  # The kernels need keys and values of this size.
LENGTH_EPS = 1e-6  # It is added to the squared length of a query or key before that is scaled to length 1.


class DeltaInputs(NamedTuple):
    """The projections of each token. The segments' tokens lie end to end, and any that follow them are ignored."""

    projected: Float[Array, "tokens outputs"]  # all queries, then all keys, all values and all output gates
    gates: Float[Array, "tokens columns"]  # each head's decay input, then each head's strength input, then padding


class DeltaParameters(NamedTuple):
    convolution: Float[Array, "channels 1 taps"]  # over queries, keys and values; the last tap is the current token's
    log_rate: Float[Array, "heads"]
    decay_bias: Float[Array, "heads"]
    norm: Norm  # of each head's output


class DeltaState(NamedTuple):
    """What each slot keeps of its tokens.

    Several heads share a query and a key. Each has its own copy of their history, so that no two blocks of a kernel
    write the same memory.
    """

    matrix: Float[Array, "slots heads value key"]
    history: Float[Array, "slots heads past mixed"]  # the last queries, keys and values, before the convolution


class Heads(NamedTuple):
    value_heads: int
    key_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, parameters: DeltaParameters, state: DeltaState) -> "Heads":
        _, count, value_dim, key_dim = state.matrix.shape
        return cls(count, (len(parameters.convolution) - count * value_dim) // (2 * key_dim), key_dim, value_dim)


def log_decay(x: Array, log_rate: Array, bias: Array) -> Array:
    """The log of the factor by which a token shrinks the matrix. Kernels have no softplus, so it is spelled out."""
    x = x + bias
    return -jnp.exp(log_rate) * (jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-jnp.abs(x))))


def continues_run(segments: Segments) -> Bool[Array, "segments"]:
    """Whether each segment follows on from the one before it. A *run* is a range of such segments, in one slot."""
    rows, counts = segments.rows, segments.counts
    return jnp.pad((rows[1:] == rows[:-1]) & (counts[1:] > 0) & (counts[:-1] > 0), (1, 0))


def run_lengths(segments: Segments) -> Int[Array, "segments"]:
    """For a segment that begins a run, the number of tokens in the run. For any other, 0."""
    begins = ~continues_run(segments)
    run = jnp.cumsum(begins)
    return jnp.where(begins, ((run[:, None] == run) * segments.counts).sum(axis=1), 0)
