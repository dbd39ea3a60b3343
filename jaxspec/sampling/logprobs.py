"""Log-probabilities of the target's raw logits."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.sampling.sums import fixed_point_sum
from jaxspec.sampling_params import MAX_LOGPROBS

BLOCK = 128


class Logprobs(NamedTuple):
    chosen: Float[Array, "*tokens"]
    rank: Int[Array, "*tokens"]
    top_ids: Int[Array, "*tokens top"]
    top: Float[Array, "*tokens top"]


def score(logits: Float[Array, "*tokens vocab"], tokens: Int[Array, "*tokens"]) -> Logprobs:
    highest = logits.max(axis=-1, keepdims=True)
    log_total = highest + jnp.log(fixed_point_sum(jnp.exp(logits - highest)))
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")
    top, top_ids = _top_k(logits, min(MAX_LOGPROBS, logits.shape[-1]))
    return Logprobs((chosen - log_total)[..., 0], 1 + (logits > chosen).sum(axis=-1), top_ids, top - log_total)


def only_if(wanted: Bool[Array, ""], compute: Callable[[], Logprobs]) -> Logprobs:
    return lax.cond(wanted, compute, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute)))


def _top_k(logits: Array, k: int) -> tuple[Array, Array]:
    """The top k lie in the k blocks with the highest maxima, so only those need sorting."""
    *batch, vocab = logits.shape
    padded = jnp.pad(logits, [(0, 0)] * len(batch) + [(0, -vocab % BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(*batch, -1, BLOCK)
    _, best = lax.top_k(blocks.max(axis=-1), min(k, blocks.shape[-2]))
    top, index = lax.top_k(jnp.take_along_axis(blocks, best[..., None], axis=-2).reshape(*batch, -1), k)
    return top, jnp.take_along_axis(best, index // BLOCK, axis=-1) * BLOCK + index % BLOCK
