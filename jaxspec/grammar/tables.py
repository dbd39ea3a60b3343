"""A compiled grammar: an automaton with a stack, which reads classes of tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

DEAD = 0  # As a state, it allows nothing. As a class, no state allows it.
START = 1  # The first state.
END = 1  # The class of the tokens that end a request. A state in which the text may end leads to itself on it.
NO_HINT = -1
STATE_BITS = 16

# Arrays on the device have fixed sizes, so a grammar past one of these limits is refused.
MAX_STATES = 1 << STATE_BITS
MAX_CLASSES = 4096
MAX_TABLE_ENTRIES = 1 << 24

# A token that pushes or pops more often than this is not allowed. Shorter tokens spell the same text.
MAX_PUSHES = MAX_POPS = 4
MAX_DEPTH = 64  # At this depth, no token may push.


class Position(NamedTuple):
    """Where an output stands in its grammar."""

    state: int = START
    stack: tuple[int, ...] = ()  # The states to return to, with the innermost first.


@dataclass(frozen=True, eq=False)
class Grammar:
    """Two tokens share a class if they act alike in every state. An entry of `table` is one of three things:

    - `DEAD`: the state does not allow the class.
    - `state | i << STATE_BITS`: push the states in `pushes[i]`, and go to `state`.
    - `-c`: pop a state, and read the entry of that state for class `c`.
    """

    class_of: np.ndarray  # int32[vocabulary]. No token has the class `END`, since each request has its own end tokens.
    table: np.ndarray  # int32[states, classes]
    pushes: np.ndarray  # int32[lists, MAX_PUSHES], innermost first and padded with `DEAD`. List 0 is empty.
    hints: np.ndarray  # int32[states, 2]. The token for the text that a state forces, and a guess where it forces none.

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.class_of, self.table, self.pushes, self.hints

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays)

    def step(self, position: Position, token: int) -> Position:
        state, stack = position
        entry = int(self.table[state, self.class_of[token]])
        for _ in range(MAX_POPS):
            if entry < 0:
                entry, stack = int(self.table[stack[0], -entry]), stack[1:]
        pushed = tuple(state for state in self.pushes[max(entry, 0) >> STATE_BITS].tolist() if state != DEAD)
        if entry <= 0 or (pushed and len(stack) >= MAX_DEPTH):
            return Position(DEAD)
        return Position(entry % MAX_STATES, pushed + stack)

    def walk(self, tokens: Iterable[int]) -> Position:
        position = Position()
        for token in tokens:
            position = self.step(position, token)
        return position
