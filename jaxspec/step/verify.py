"""Turns the target's logits into new tokens, within each row's grammar if the step has grammars."""

import jax
import jax.numpy as jnp

from jaxspec.sampling.adjust import Logits
from jaxspec.sampling.rows import NO_TOKEN, Rows
from jaxspec.sampling.verifiers import Drafts, Verifier
from jaxspec.step.advance import advance
from jaxspec.step.state import Emitted, State


def verify_and_advance(
    verifier: Verifier, state: State, rows: Rows, logits: Logits, drafts: Drafts
) -> tuple[State, Emitted]:
    if state.grammars is None or rows.cursor is None:
        slots, emitted = advance(rows, logits, drafts, verifier.verify(logits, drafts, rows))
        return state._replace(slots=slots), emitted

    before = rows.cursor.along(drafts.tokens)
    verdict = verifier.verify(before.mask(logits), drafts, rows)
    after = before.after(verdict.tokens)
    # If the grammar allows no token at all, the verifier still returns one. It must not be emitted.
    slots, emitted = advance(rows, logits, drafts, verdict, forbidden=before.is_active & ~after.is_active)

    counts = (emitted.tokens != NO_TOKEN).sum(axis=1)
    moved = jnp.where(counts > 0, rows.slots, len(slots.lengths))
    positions = jax.tree.map(
        lambda old, new: old.at[moved].set(new[jnp.arange(len(counts)), counts - 1], mode="drop"),
        state.grammars.positions,
        after.positions,
    )
    return state._replace(slots=slots, grammars=state.grammars._replace(positions=positions)), emitted
