"""The loop of the drafters that guess one token per pass."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxspec.drafters.base import Choose
from jaxspec.drafters.guided import choose_within_grammar
from jaxspec.sampling.grammar import Cursor
from jaxspec.sampling.verifiers import Drafts


def draft_chain(
    draft: Callable[[Any, Array, Array], tuple[Any, Array]],
    carry: Any,
    token: Int[Array, "rows"],
    offsets: range,
    choose: Choose,
    cursor: Cursor | None,
    ids: Array | None = None,
    unroll: bool = False,
) -> tuple[Drafts, Any]:
    """`draft(carry, token, offset)` feeds a token, and returns the new carry and the logits for `offset`."""

    def extend(loop: tuple, _: None) -> tuple[tuple, Array]:
        carry, cursor, tokens, offset = loop
        carry, logits = draft(carry, tokens[:, -1], offset)
        chosen, logits, cursor = choose_within_grammar(choose, cursor, logits, offset, ids)
        # Shift the new token in from the right. XLA cannot capture a loop in a CUDA graph if it indexes by its counter.
        tokens = jnp.concatenate([tokens[:, 1:], chosen[:, None]], axis=1)
        return (carry, cursor, tokens, offset + 1), logits

    start = carry, cursor, jnp.repeat(token[:, None], len(offsets) + 1, axis=1), jnp.int32(offsets.start)
    (carry, _, tokens, _), logits = lax.scan(extend, start, length=len(offsets), unroll=unroll)
    return Drafts(tokens[:, 1:], logits.swapaxes(0, 1), ids), carry
