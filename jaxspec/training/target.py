"""Runs the target over whole sequences, to get the hidden states that a draft network learns from."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxspec.layers.vocabulary import EMBEDDING
from jaxspec.models.base import Model
from jaxspec.specs.caches import CacheSizes, arrays_of
from jaxspec.specs.token_batch import Ids, TokenBatch
from jaxspec.specs.weights import Weights
from jaxspec_kernels.attention import Segments

MIN_PADDED_LENGTH = 64


@functools.partial(jax.jit, static_argnames=("target", "taps"))
def tapped_states(
    target: Model, taps: tuple[int, ...], weights: Weights, tokens: Ids
) -> Float[Array, "rows width all"]:
    """The states at `taps` side by side, then the final state, which gives the labels. Each row is one sequence."""
    rows, width = tokens.shape
    sizes = CacheSizes(num_slots=rows, num_pages=rows, page_size=width, dtype=weights[EMBEDDING].dtype)
    scratch, slots = sizes.zeros(arrays_of(target.caches(), width)), jnp.arange(rows)
    segments = Segments(page_table=slots[:, None], rows=slots, starts=0 * slots, counts=jnp.full(rows, width))
    return target.forward(weights, scratch, TokenBatch(tokens, segments), "xla", (*taps, target.num_layers)).features


def packed_row_states(
    target: Model, taps: tuple[int, ...], weights: Weights, tokens: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """`tapped_states` for a row that holds several sequences end to end. The padding after them gets zeros."""
    width = len(tokens)
    states = np.zeros((width, (len(taps) + 1) * target.hidden_size), weights[EMBEDDING].dtype)
    for start, end in itertools.pairwise([*np.flatnonzero(positions == 0).tolist(), width]):
        length = end - start
        if length > 1:  # each token of padding has position 0, and a real sequence has at least two tokens
            padded = min(width, max(MIN_PADDED_LENGTH, 1 << (length - 1).bit_length()))  # so there are few programs
            sequence = np.pad(tokens[start:end], (0, padded - length))
            states[start:end] = np.asarray(tapped_states(target, taps, weights, sequence[None]))[0, :length]
    return states
