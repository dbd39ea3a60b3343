"""Keeps drafts within each row's grammar, and drafts the text that the grammar itself predicts."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.drafters.base import Choose
from jaxspec.sampling.grammar import Cursor
from jaxspec.sampling.rows import NO_TOKEN


def choose_within_grammar(
    choose: Choose,
    cursor: Cursor | None,
    logits: Float[Array, "rows ids"],
    offset: Int[Array, ""] | int,
    ids: Int[Array, "ids"] | None = None,
) -> tuple[Int[Array, "rows"], Float[Array, "rows ids"], Cursor | None]:
    """Returns a draft for each row, the logits that it was chosen from, and the cursor after it."""
    if cursor is None:
        return choose(logits, offset, ids), logits, None
    forced, _ = cursor.hints()
    # A forced draft is not sampled. Logits that are all -inf tell rejection sampling so.
    logits = jnp.where(forced != NO_TOKEN, -jnp.inf, cursor.mask(logits[:, None], ids)[:, 0])
    tokens = jnp.where(forced[:, 0] != NO_TOKEN, forced[:, 0], choose(logits, offset, ids))
    return tokens, logits, cursor.after(tokens[:, None].astype(jnp.int32))


def repair_with_hints(cursor: Cursor, drafts: Int[Array, "rows depth"]) -> Int[Array, "rows depth"]:
    """For drafts without logits. From the first one that is missing or forbidden on, the grammar's hints are used."""
    repaired, is_free, keeps_draft = [], ~cursor.is_active, jnp.ones_like(cursor.is_active)
    for i in range(drafts.shape[1]):
        draft, (_, hint) = drafts[:, i : i + 1], cursor.hints()
        keeps_draft &= is_free | cursor.after(draft).is_active
        repaired.append(jnp.where(keeps_draft, draft, hint))
        cursor = cursor.after(repaired[-1])
    return jnp.concatenate(repaired, axis=1)
