"""Finds where a row's last tokens occur in a text."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.sampling.rows import NO_TOKEN, Rows

START = -2  # a sentinel placed before both a prediction and the output, so that their beginnings match
MIN_RELIABLE_MATCH = 4  # a shorter match with a prediction may be chance, so it does not update the shift


def suffix_of(rows: Rows, length: int, since: Int[Array, "rows 1"] | int = 0) -> Int[Array, "rows length"]:
    """Each row's last tokens, with START in the place of those before the position `since`."""
    positions = rows.next_positions(length) - length
    return jnp.where(positions >= since, rows.tokens_at(positions), START)


def match_lengths(
    text: Int[Array, "#rows size"], suffix: Int[Array, "rows length"], before: int = NO_TOKEN
) -> Int[Array, "rows size"]:
    """For each index of the text, how many of the suffix's last tokens stand directly before it."""
    size, length = text.shape[1], suffix.shape[1]
    padded = jnp.pad(text, [(0, 0), (length, 0)], constant_values=before)
    matches = jnp.zeros_like(text)
    for i in range(length):
        matches = jnp.where(padded[:, i : i + size] == suffix[:, i, None], matches + 1, 0)
    return matches


def expected_in_prediction(rows: Rows, shifts: Int[Array, "rows"]) -> Int[Array, "rows"]:
    """Where a row probably stands in its prediction. A shift is how far that was ahead when the two last matched."""
    written = rows.lengths - rows.settings.prompt_length
    # Reset the shift on a request's first step. The slot still holds the previous request's value.
    return written + jnp.where(written > 1, shifts, 0)


def updated_shifts(
    rows: Rows, expected: Int[Array, "rows"], found: Int[Array, "rows"], matched: Int[Array, "rows"]
) -> Int[Array, "rows"]:
    return jnp.where(matched >= MIN_RELIABLE_MATCH, found, expected) - (rows.lengths - rows.settings.prompt_length)
