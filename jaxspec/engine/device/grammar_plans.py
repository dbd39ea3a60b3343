"""Turns grammars, and the requests that use them, into the padded arrays that the programs take."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from jaxspec.engine.scheduling.batches import Lease
from jaxspec.engine.scheduling.grammar_pool import BLOCK_WORDS
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.grammar.tables import Grammar
from jaxspec.sampling.grammar import STACK_SIZE, Layouts, Positions
from jaxspec.step.admit import Block, GrammarAdmission

ADMITTED_ROWS = 32  # one admission carries this many requests


def blocks(grammar: Grammar, first_block: int) -> Iterator[Block]:
    padding = np.zeros(-grammar.size % BLOCK_WORDS, np.int32)
    words: Any = np.concatenate([*grammar.arrays, padding], axis=None, dtype=np.int32)
    for index, block in enumerate(words.reshape(-1, BLOCK_WORDS), first_block):
        start: Any = np.array(index * BLOCK_WORDS, np.int32)
        yield Block(start, block)


def blank_block() -> Block:
    """It lies past the end of the pool, so storing it changes nothing."""
    arrays: Any = np.array(np.iinfo(np.int32).max - BLOCK_WORDS, np.int32), np.zeros(BLOCK_WORDS, np.int32)
    return Block(*arrays)


def admissions(leases: list[Lease], limits: Limits) -> Iterator[GrammarAdmission]:
    """A request without a grammar gets a blank row, which clears what the slot's previous request left."""
    for first in range(0, len(leases), ADMITTED_ROWS):
        new: Any = blank_admission(limits)
        for row, lease in enumerate(leases[first : first + ADMITTED_ROWS]):
            new.slots[row], request = lease.slot, lease.request
            if (grammar := request.grammar) is not None:
                sizes = [array.size for array in grammar.arrays[:-1]]
                layout = *accumulate(sizes, initial=lease.grammar_block * BLOCK_WORDS), grammar.table.shape[1]
                for column, value in zip(new.layouts, layout, strict=True):
                    column[row] = value
                # A request that was preempted resumes where its output has led.
                state, stack = grammar.walk(request.tokens[request.prompt_length :])
                new.positions.state[row], new.positions.stack[row, : len(stack)] = state, stack
        yield new


def blank_admission(limits: Limits) -> GrammarAdmission:
    slots: Any = np.full(ADMITTED_ROWS, limits.num_slots, np.int32)
    return GrammarAdmission(slots, *blank_rows(ADMITTED_ROWS))


def blank_rows(rows: int) -> tuple[Layouts, Positions]:
    def zeros(*shape: int) -> Any:
        return np.zeros((rows, *shape), np.int32)

    return Layouts(*(zeros() for _ in Layouts._fields)), Positions(zeros(), zeros(STACK_SIZE))
