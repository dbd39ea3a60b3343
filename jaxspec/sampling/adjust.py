"""Allowed ids, bias, `min_tokens` and penalties. Each position is treated as if the drafts before it were emitted."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.sampling.rows import NO_TOKEN, Rows, scan_widths

Logits = Float[Array, "rows width vocab"]

LARGEST_LOGIT = 1e33  # still finite in float32 after the lowest temperature


def wants_adjusting(rows: Rows) -> Bool[Array, "rows"]:
    s = rows.settings
    has_lists = (s.allowed_ids[:, 0] != NO_TOKEN) | (s.bias_ids[:, 0] != NO_TOKEN)
    has_penalties = (s.presence_penalty != 0) | (s.frequency_penalty != 0) | (s.repetition_penalty != 1)
    return has_lists | has_penalties | (rows.lengths < s.min_length)


def adjust(logits: Logits, drafts: Int[Array, "rows depth"], rows: Rows) -> Logits:
    _, width, vocab = logits.shape
    s = rows.settings

    def tally(ids: Array, values: Array | float = 1.0) -> Float[Array, "rows 1 vocab"]:
        """For each token of the vocabulary, the sum of the values where `ids` names it."""
        entries = jnp.zeros((len(ids), vocab), jnp.float32).at[jnp.arange(len(ids))[:, None], ids]
        return entries.add(values, mode="drop", wrap_negative_indices=False)[:, None]

    def per_row(values: Array) -> Array:
        return values[:, None, None]

    banned = per_row(s.allowed_ids[:, 0] != NO_TOKEN) & (tally(s.allowed_ids) == 0)
    too_early = rows.next_positions(width) < s.min_length[:, None]
    banned |= too_early[..., None] & (tally(s.early_banned_ids) > 0)
    outside_grammar, logits = logits == -jnp.inf, logits + tally(s.bias_ids, s.biases)
    banned |= logits == -jnp.inf
    if rows.cursor is not None:  # Where the options ban every token that the grammar allows, the grammar wins.
        banned = jnp.where(banned.all(axis=-1, keepdims=True), outside_grammar, banned)

    def count_tokens(scan_width: int) -> tuple[Array, Array]:
        history, index = rows.history(scan_width), jnp.arange(scan_width)
        in_prompt = index < s.prompt_length[:, None]
        in_output = ~in_prompt & (index < rows.lengths[:, None])
        return tally(jnp.where(in_prompt, history, NO_TOKEN)), tally(jnp.where(in_output, history, NO_TOKEN))

    # The tokens are counted again at every step, so there are no counts to undo when a draft is rejected.
    widths = scan_widths(rows.context)
    scans = [functools.partial(count_tokens, scan_width) for scan_width in widths]
    prompt_counts, counts = lax.switch(rows.smallest_width_index(widths, rows.lengths), scans)
    for i in range(width - 1):
        counts += (per_row(drafts[:, i]) == jnp.arange(vocab)) & (jnp.arange(width)[:, None] > i)
    seen = (counts > 0) | (prompt_counts > 0)

    penalty = jnp.where(seen, per_row(s.repetition_penalty), 1)
    logits = jnp.where(logits > 0, logits / penalty, logits * penalty)
    logits -= per_row(s.frequency_penalty) * counts
    logits -= per_row(s.presence_penalty) * (counts > 0)
    return jnp.where(banned, -jnp.inf, jnp.clip(logits, -LARGEST_LOGIT, LARGEST_LOGIT))
