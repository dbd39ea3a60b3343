"""Makes an `Nfa` deterministic, with a stack for its calls.

A state is a set of the NFA's states. Several calls may start on one byte, as in a union of objects. All of them run
together, and the state that is pushed waits for all. Which bodies ended then decides where the text goes on.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jaxspec.grammar import budget
from jaxspec.grammar.nfa import Nfa, Symbols
from jaxspec.grammar.tables import DEAD, MAX_STATES

T = TypeVar("T")
Call = tuple[int, int]
Bodies = frozenset[int]


@dataclass(frozen=True)
class Dfa:
    """It reads kinds of symbols, where two symbols are of one kind if they act alike.

    A negative entry `-k` in `goto` means: pop a state, and follow that state's entry for the kind `k`. No symbol is of
    such a kind.
    """

    kind_of: np.ndarray  # [symbols]
    goto: np.ndarray  # [kinds, states]
    push: np.ndarray  # [kinds, states]: the state to push, or DEAD for none.
    accepting: np.ndarray  # [states]
    likely_spaces: np.ndarray  # [states]


def determinize(nfa: Nfa, num_symbols: int) -> Dfa:
    return _Subsets(nfa).build(num_symbols)


class _Subsets:
    def __init__(self, nfa: Nfa) -> None:
        self.nfa = nfa
        # A state is a set of NFA states, or a set of calls if it waits on the stack.
        self.states: list[frozenset[Any]] = [frozenset()]
        self.numbers: dict[frozenset[Any], int] = {frozenset(): DEAD}
        self.closures: dict[frozenset[int], int] = {}
        self.pending: list[int] = []
        self.moves: list[tuple[int, Symbols, int | Bodies, int]] = []  # From, on, to (or what ends), and what to push.
        self.waiting_for: dict[int, list[int]] = defaultdict(list)  # The waiting states that have called each body.
        self.endings: dict[int, list[Bodies]] = defaultdict(list)  # Under the lowest of the bodies that end together.
        self.returns: dict[Bodies, dict[int, int]] = {}  # For each ending, where each waiting state goes on.

    def build(self, num_symbols: int) -> Dfa:
        self._state_after([self.nfa.start])
        while self.pending:
            self._add_moves(self.pending.pop())

        kinds = _partition({symbols: [symbols] for _, symbols, _, _ in self.moves})
        kinds_in, kind_of = defaultdict(list), np.zeros(num_symbols, np.int32)  # No state reads kind 0.
        for kind, (symbols, sets) in enumerate(kinds, 1):
            kind_of[[symbol for symbol in range(num_symbols) if symbols >> symbol & 1]] = kind
            for each in sets:
                kinds_in[each].append(kind)
        return_kinds, return_rows = self._share_return_kinds(first_kind=len(kinds) + 1)
        shape = len(kinds) + 1 + len(return_rows), len(self.states)
        budget.spend(shape[0] * shape[1] // 16)
        goto, push = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        entries = defaultdict(list)
        for source, symbols, target, pushed in self.moves:
            entries[symbols].append((source, target if isinstance(target, int) else -return_kinds[target], pushed))
        for symbols, listed in entries.items():
            sources, targets, pushes = np.array(listed).T
            cells = np.ix_(kinds_in[symbols], sources)
            goto[cells], push[cells] = targets, pushes
        for kind, row in enumerate(return_rows, len(kinds) + 1):
            goto[kind, list(row)] = list(row.values())
        accepting = np.array([self.nfa.end in state for state in self.states])
        likely_spaces = np.array([not self.nfa.likely_spaces.isdisjoint(state) for state in self.states])
        return Dfa(kind_of, goto, push, accepting, likely_spaces)

    def _add_moves(self, source: int) -> None:
        nfa = self.nfa
        steps: dict[Symbols, list[tuple[int, Call | None]]] = defaultdict(list)
        for state in self.states[source]:
            for symbols, target in nfa.edges[state]:
                steps[symbols].append((target, None))
            for call in nfa.calls[state]:
                for symbols, target in nfa.edges[call[0]]:
                    steps[symbols].append((target, call))
        for symbols, taken in _partition(steps):
            targets, calls = {target for target, _ in taken}, frozenset(call for _, call in taken if call)
            ended = frozenset(nfa.body_ending_at[target] for target in targets if target in nfa.body_ending_at)
            if (calls and not all(call for _, call in taken)) or 0 < len(ended) < len(targets):
                raise ValueError("the grammar cannot tell where JSON starts, because plain text may start alike")
            if ended:
                self._add_ending(ended)
            pushed = self._waiting_state(calls) if calls else DEAD
            self.moves.append((source, symbols, ended or self._state_after(targets), pushed))

    def _state_after(self, targets: Iterable[int]) -> int:
        if (key := frozenset(targets)) not in self.closures:
            nfa, reached, pending = self.nfa, set(key), list(key)
            while pending:
                new = [state for state in nfa.skips[pending.pop()] if state not in reached]
                reached.update(new)
                pending += new
            budget.spend(len(reached))
            state = frozenset(each for each in reached if nfa.edges[each] or nfa.calls[each] or each == nfa.end)
            if state not in self.numbers:
                self.pending.append(self._new_state(state))
            self.closures[key] = self.numbers[state]
        return self.closures[key]

    def _waiting_state(self, calls: frozenset[Call]) -> int:
        if calls not in self.numbers:
            waiting = self._new_state(calls)
            for body in {body for body, _ in calls}:
                self.waiting_for[body].append(waiting)
                for ended in self.endings[body]:
                    self._add_return(ended, waiting)
        return self.numbers[calls]

    def _add_ending(self, ended: Bodies) -> None:
        if ended not in self.returns:
            self.returns[ended] = {}
            self.endings[min(ended)].append(ended)
            for waiting in self.waiting_for[min(ended)]:
                self._add_return(ended, waiting)

    def _add_return(self, ended: Bodies, waiting: int) -> None:
        calls = self.states[waiting]
        budget.spend(len(calls))
        if ended <= {body for body, _ in calls}:
            self.returns[ended][waiting] = self._state_after(target for body, target in calls if body in ended)

    def _new_state(self, state: frozenset[Any]) -> int:
        budget.spend(10)
        if len(self.states) == MAX_STATES:
            budget.refuse_size(f"it needs more than {MAX_STATES:,} states")
        self.numbers[state] = len(self.states)
        self.states.append(state)
        return self.numbers[state]

    def _share_return_kinds(self, first_kind: int) -> tuple[dict[Bodies, int], list[dict[int, int]]]:
        """Endings that no state waits for at once share a kind, which keeps the number of token classes small."""
        kinds: dict[Bodies, int] = {}
        rows: list[dict[int, int]] = []
        for ended, row in self.returns.items():
            budget.spend(len(rows))
            index = next((index for index, other in enumerate(rows) if other.keys().isdisjoint(row)), len(rows))
            if index == len(rows):
                rows.append({})
            rows[index] |= row
            kinds[ended] = first_kind + index
        return kinds, rows


def _partition(items: dict[Symbols, list[T]]) -> list[tuple[Symbols, list[T]]]:
    """Cuts overlapping sets of symbols into disjoint ones, each with the items of all the sets that contain it."""
    blocks: list[tuple[Symbols, list[T]]] = []
    covered = 0
    for symbols, own in items.items():
        if symbols & covered:
            inside = [(block & symbols, others + own) for block, others in blocks if block & symbols]
            blocks = inside + [(block & ~symbols, others) for block, others in blocks if block & ~symbols]
            budget.spend(len(blocks) // 4)
        if symbols & ~covered:
            blocks.append((symbols & ~covered, own))
        covered |= symbols
    budget.spend(sum(2 + len(taken) for _, taken in blocks))
    return blocks
