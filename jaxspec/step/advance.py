"""Appends each row's verified tokens, up to the first one that ends its request."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxspec.sampling.adjust import Logits
from jaxspec.sampling.rows import NO_TOKEN, Rows, Slots
from jaxspec.sampling.verifiers import Drafts, Verdict, count_leading
from jaxspec.step.state import Emitted, Finish


def advance(
    rows: Rows, logits: Logits, drafts: Drafts, verdict: Verdict, forbidden: Bool[Array, "rows width"] | None = None
) -> tuple[Slots, Emitted]:
    """`forbidden` marks the verdict's tokens that break their row's grammar."""
    settings, table, tokens = rows.settings, rows.table, verdict.tokens.astype(jnp.int32)
    offsets, positions = jnp.arange(tokens.shape[1]), rows.next_positions(tokens.shape[1])

    # For each position: would the request end there, and why?
    endings = jnp.where(positions + 1 >= settings.max_length[:, None], Finish.LENGTH, Finish.NOT_YET)
    endings = jnp.where((tokens[..., None] == settings.stop_ids[:, None]).any(axis=-1), Finish.STOP, endings)
    if forbidden is not None:
        endings = jnp.where(forbidden, Finish.NO_TOKEN_ALLOWED, endings)
    endings = jnp.where(jnp.isfinite(logits).all(axis=-1), endings, Finish.NOT_FINITE)

    accepted, run_drafts = verdict.accepted, drafts.tokens
    if drafts.num_run is not None:
        accepted = jnp.minimum(accepted, drafts.num_run)
        run_drafts = jnp.where(offsets[:-1] < drafts.num_run[:, None], drafts.tokens, NO_TOKEN)

    last = jnp.minimum(accepted, count_leading(endings == Finish.NOT_YET))
    finish = jnp.where(rows.live, jnp.take_along_axis(endings, last[:, None], axis=1)[:, 0], Finish.NOT_YET)
    failed = finish >= Finish.NOT_FINITE
    counts = jnp.where(rows.live, last + ~failed, 0).astype(jnp.int32)
    kept = offsets < counts[:, None]

    out_of_bounds = table.tokens.shape[1]  # a write there is dropped
    columns = jnp.where(kept, positions, out_of_bounds)
    slots = table._replace(
        tokens=table.tokens.at[rows.slots[:, None], columns].set(tokens, mode="drop"),
        lengths=table.lengths.at[rows.slots].add(counts, mode="drop"),
        running=table.running.at[rows.slots].set(rows.live & (finish == Finish.NOT_YET), mode="drop"),
    )
    tokens = jnp.where(kept, tokens, NO_TOKEN)
    return slots, Emitted(tokens, run_drafts, finish.astype(jnp.int32), verdict.logprobs, drafts.sources)
