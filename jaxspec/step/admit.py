"""Gives slots to new requests, and pages and grammars to slots, and stores finished outputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.sampling.grammar import Grammars, Layouts, Positions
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


class Block(NamedTuple):
    """One fixed-size piece of a grammar's tables, or of the outputs to store."""

    start: Int[Array, ""]
    words: Int[Array, "size"]


class GrammarAdmission(NamedTuple):
    slots: Int[Array, "rows"]  # one past the last slot for padding
    layouts: Layouts
    positions: Positions


def store_grammar(grammars: Grammars, block: Block) -> Grammars:
    indices = block.start + jnp.arange(len(block.words))
    return grammars._replace(pool=grammars.pool.at[indices].set(block.words, mode="drop"))


def store_outputs(store: Int[Array, "stored"], block: Block) -> Int[Array, "stored"]:
    return store.at[(block.start + jnp.arange(len(block.words))) % len(store)].set(block.words)


def assign_grammars(grammars: Grammars, new: GrammarAdmission) -> Grammars:
    old_rows, new_rows = (grammars.layouts, grammars.positions), (new.layouts, new.positions)
    rows = jax.tree.map(lambda old, rows: old.at[new.slots].set(rows, mode="drop"), old_rows, new_rows)
    return Grammars(grammars.pool, *rows)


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
        trust=table.trust.at[new.slots].set(0, mode="drop"),
    )
