"""The loop of the drafters that guess one token per pass."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxspec.drafters.base import Choose
from jaxspec.sampling.verifiers import Drafts


def draft_chain(
    draft: Callable[[Any, Array, Array], tuple[Any, Array]],
    carry: Any,
    token: Int[Array, "rows"],
    offsets: range,
    choose: Choose,
    ids: Array | None = None,
    unroll: bool = False,
) -> tuple[Drafts, Any]:
    """`draft(carry, token, offset)` feeds a token, and returns the new carry and the logits for `offset`."""

    def extend(loop: tuple[Any, Array, Array], _: None) -> tuple[tuple[Any, Array, Array], Array]:
        carry, tokens, offset = loop
        carry, logits = draft(carry, tokens[:, -1], offset)
        # Shift the new token in from the right. XLA cannot capture a loop in a CUDA graph if it indexes by its counter.
        tokens = jnp.concatenate([tokens[:, 1:], choose(logits, offset, ids)[:, None]], axis=1)
        return (carry, tokens, offset + 1), logits

    start = carry, jnp.repeat(token[:, None], len(offsets) + 1, axis=1), jnp.int32(offsets.start)
    (carry, tokens, _), logits = lax.scan(extend, start, length=len(offsets), unroll=unroll)
    return Drafts(tokens[:, 1:], logits.swapaxes(0, 1), ids), carry
