"""A compiled grammar: an automaton with a stack, which reads classes of tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

DEAD = 0  # As a state, it allows nothing. As a class, no state allows it.
NO_TOKEN = -1
STATE_BITS = 16

# Arrays on the device have fixed sizes, so a grammar past one of these limits is refused.
MAX_STATES = 1 << STATE_BITS
MAX_CLASSES = 8192
MAX_TABLE_ENTRIES = 1 << 23

# A token that opens or closes more brackets than this is not allowed. Shorter tokens spell the same text.
MAX_PUSHES = MAX_POPS = 4
MAX_DEPTH = 64  # At this depth, no token may push.


class Position(NamedTuple):
    """Where an output stands in its grammar."""

    state: int
    stack: tuple[int, ...] = ()  # The states to return to, with the innermost last.


@dataclass(frozen=True, eq=False)
class Grammar:
    """Two tokens share a class if they act alike in every state. An entry of `table` is one of three things:

    - `DEAD`: the state does not allow the class.
    - `state | i << STATE_BITS`: push the states in `pushes[i]`, and go to `state`.
    - `-c`: pop a state, and read the entry of that state for class `c`.
    """

    class_of: np.ndarray  # int32[vocabulary]. End tokens are `DEAD`; `accepting` says where they may stand.
    table: np.ndarray  # int32[states, classes]
    pushes: np.ndarray  # int32[lists, MAX_PUSHES], padded with `DEAD` on the right. List 0 is empty.
    accepting: np.ndarray  # bool[states]. The output may end in such a state if the stack is empty.
    hints: np.ndarray  # int32[states]. The token that very likely comes next, or `NO_TOKEN`. It is only a draft.
    start: int

    def step(self, position: Position, token: int) -> Position:
        state, stack = position
        entry = int(self.table[state, self.class_of[token]])
        while entry < 0 and stack:
            entry, stack = int(self.table[stack[-1], -entry]), stack[:-1]
        pushed = tuple(int(state) for state in self.pushes[max(entry, 0) >> STATE_BITS] if state != DEAD)
        if entry <= 0 or (pushed and len(stack) >= MAX_DEPTH):
            return Position(DEAD)
        return Position(entry % MAX_STATES, stack + pushed)

    def walk(self, tokens: Iterable[int]) -> Position:
        position = Position(self.start)
        for token in tokens:
            position = self.step(position, token)
        return position

    def can_end(self, position: Position) -> bool:
        return bool(self.accepting[position.state]) and not position.stack
