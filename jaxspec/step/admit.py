"""Hands slots to new requests."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.sampling.rows import Settings, Slots


class Admission(NamedTuple):
    """Each row carries one piece of a request's tokens, so that one shape serves prompts of every length."""

    slots: Int[Array, "pieces"]  # past the last slot for padding
    offsets: Int[Array, "pieces"]
    tokens: Int[Array, "pieces size"]
    predictions: Int[Array, "pieces size"]
    lengths: Int[Array, "pieces"]
    settings: Settings


def admit(table: Slots, new: Admission) -> Slots:
    piece = (new.slots[:, None], new.offsets[:, None] + jnp.arange(new.tokens.shape[1]))
    return Slots(
        tokens=table.tokens.at[piece].set(new.tokens, mode="drop"),
        lengths=table.lengths.at[new.slots].set(new.lengths, mode="drop"),
        running=table.running.at[new.slots].set(True, mode="drop"),
        settings=jax.tree.map(lambda old, rows: old.at[new.slots].set(rows, mode="drop"), table.settings, new.settings),
        predictions=table.predictions.at[piece].set(new.predictions, mode="drop"),
    )
