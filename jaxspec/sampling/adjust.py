"""Bans, biases and penalties. Each position is treated as if the drafts before it were emitted."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.sampling.rows import NO_TOKEN, Rows, scan_widths

Logits = Float[Array, "rows width vocab"]

LARGEST_LOGIT = 1e33  # still finite in float32 after the lowest temperature


def wants_adjusting(rows: Rows) -> Bool[Array, "rows"]:
    s = rows.settings
    return _has_lists(rows) | (s.presence_penalty != 0) | (s.frequency_penalty != 0) | (s.repetition_penalty != 1)


def adjust(logits: Logits, drafts: Int[Array, "rows depth"], rows: Rows) -> Logits:
    s, (_, width, vocab) = rows.settings, logits.shape
    history = _tally_history(rows, vocab)[:, None]

    def penalize(logits: Logits, banned: Array) -> Logits:
        counts = history >> 1
        for i in range(width - 1):
            counts += (_per_row(drafts[:, i]) == jnp.arange(vocab)) & (jnp.arange(width)[:, None] > i)
        penalty = jnp.where((counts > 0) | (history > 0), _per_row(s.repetition_penalty), 1)
        logits = jnp.where(logits > 0, logits / penalty, logits * penalty)
        logits -= _per_row(s.frequency_penalty) * counts
        logits -= _per_row(s.presence_penalty) * (counts > 0)
        return jnp.where(banned, -jnp.inf, jnp.clip(logits, -LARGEST_LOGIT, LARGEST_LOGIT))

    # Each list takes an array as large as the logits, and most batches have only penalties.
    return lax.cond(
        rows.any(_has_lists(rows)),
        lambda: penalize(*_apply_lists(logits, drafts, rows)),
        lambda: penalize(logits, logits == -jnp.inf),
    )


def _has_lists(rows: Rows) -> Bool[Array, "rows"]:
    s = rows.settings
    has_lists = (s.allowed_ids[:, 0] != NO_TOKEN) | (s.bias_ids[:, 0] != NO_TOKEN)
    return has_lists | (s.bad_words[:, 0, 0] != NO_TOKEN) | (rows.lengths < s.min_length)


def _apply_lists(
    logits: Logits, drafts: Int[Array, "rows depth"], rows: Rows
) -> tuple[Logits, Bool[Array, "rows width vocab"]]:
    """Returns the logits with their biases, and which tokens are banned."""
    s, (_, width, vocab) = rows.settings, logits.shape

    def tally(ids: Array, values: Array | float = 1.0) -> Float[Array, "rows 1 vocab"]:
        """For each token of the vocabulary, the sum of the values where `ids` names it."""
        entries = jnp.zeros((len(ids), vocab), jnp.float32).at[jnp.arange(len(ids))[:, None], ids]
        return entries.add(values, mode="drop", wrap_negative_indices=False)[:, None]

    banned = _per_row(s.allowed_ids[:, 0] != NO_TOKEN) & (tally(s.allowed_ids) == 0)
    too_early = rows.next_positions(width) < s.min_length[:, None]
    banned |= too_early[..., None] & (tally(s.early_banned_ids) > 0)
    banned |= (tally(_bad_word_endings(drafts, rows).reshape(len(logits) * width, -1)) > 0).reshape(logits.shape)
    outside_grammar, logits = logits == -jnp.inf, logits + tally(s.bias_ids, s.biases)
    banned |= logits == -jnp.inf
    if rows.cursor is not None:  # Where the options ban every token that the grammar allows, the grammar wins.
        banned = jnp.where(banned.all(axis=-1, keepdims=True), outside_grammar, banned)
    return logits, banned


def _tally_history(rows: Rows, vocab: int) -> Int[Array, "rows vocab"]:
    """For each token, twice its count in the output, plus 1 if it is in the prompt.

    The tokens are counted again at every step, so there are no counts to undo when a draft is rejected.
    """

    def scan(width: int) -> Array:
        history, index, row = rows.history(width), jnp.arange(width), jnp.arange(len(rows.slots))[:, None]
        in_prompt = index < rows.settings.prompt_length[:, None]
        in_output = ~in_prompt & (index < rows.lengths[:, None])
        tally = jnp.zeros((len(history), vocab), jnp.int32)
        tally = tally.at[row, jnp.where(in_prompt, history, vocab)].max(1, mode="drop")
        return tally.at[row, jnp.where(in_output, history, vocab)].add(2, mode="drop")

    widths = scan_widths(rows.context)
    return lax.switch(rows.smallest_width_index(widths, rows.lengths), [functools.partial(scan, n) for n in widths])


def _per_row(values: Array) -> Array:
    return values[:, None, None]


def _bad_word_endings(drafts: Int[Array, "rows depth"], rows: Rows) -> Int[Array, "rows width words"]:
    """The last token of each bad word whose other tokens end the output at this position, or else NO_TOKEN."""
    words, prompt_length = rows.settings.bad_words[:, None], rows.settings.prompt_length
    lookback = words.shape[-1] - 1
    positions = rows.lengths[:, None] + jnp.arange(-lookback, 0)
    output_end = jnp.where(positions >= prompt_length[:, None], rows.tokens_at(jnp.maximum(positions, 0)), NO_TOKEN)
    recent = jnp.concatenate([output_end, drafts], axis=1)
    newest_first = recent[:, jnp.arange(drafts.shape[1] + 1)[:, None] + jnp.arange(lookback)[::-1]]
    is_begun = ((words[..., 1:] == newest_first[:, :, None]) | (words[..., 1:] == NO_TOKEN)).all(axis=-1)
    return jnp.where(is_begun, words[..., 0], NO_TOKEN)
