"""Gives slots to new requests, and pages to slots."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.sampling.rows import Settings, Slots


class Admission(NamedTuple):
    """Each row holds one fixed-size piece of a request's tokens, so that one program serves prompts of any length."""

    slots: Int[Array, "pieces"]  # one past the last slot for padding
    offsets: Int[Array, "pieces"]
    tokens: Int[Array, "pieces size"]
    predictions: Int[Array, "pieces size"]
    lengths: Int[Array, "pieces"]
    settings: Settings


class NewPages(NamedTuple):
    """Entries to write into the page table."""

    slots: Int[Array, "entries"]  # one past the last slot for padding
    columns: Int[Array, "entries"]
    pages: Int[Array, "entries"]


def assign_pages(page_table: Int[Array, "slots max_pages"], new: NewPages) -> Int[Array, "slots max_pages"]:
    return page_table.at[new.slots, new.columns].set(new.pages, mode="drop")


def admit(table: Slots, new: Admission) -> Slots:
    piece = (new.slots[:, None], new.offsets[:, None] + jnp.arange(new.tokens.shape[1]))
    return Slots(
        tokens=table.tokens.at[piece].set(new.tokens, mode="drop"),
        lengths=table.lengths.at[new.slots].set(new.lengths, mode="drop"),
        running=table.running.at[new.slots].set(True, mode="drop"),
        settings=jax.tree.map(lambda old, rows: old.at[new.slots].set(rows, mode="drop"), table.settings, new.settings),
        predictions=table.predictions.at[piece].set(new.predictions, mode="drop"),
    )
