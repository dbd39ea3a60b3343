"""Regular languages over characters: the sets of texts that patterns, formats, lengths and number ranges allow."""

import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from jaxspec.grammar import budget
from jaxspec.grammar.characters import CODE_LIMIT, Characters

S = TypeVar("S", bound=Hashable)

REJECTED, FIRST = 0, 1  # No text is accepted from the first of these states. A text starts in the second.


@dataclass(frozen=True, eq=False)
class Language:
    """A deterministic automaton. Each state cuts the code points into runs, and each run leads to one state."""

    run_starts: list[list[int]]
    targets: list[list[int]]
    accepting: list[bool]

    @classmethod
    def explore(
        cls,
        first: S,
        bounds: Callable[[S], Iterable[int]],
        step: Callable[[S, int], S | None],
        accepts: Callable[[S], bool],
    ) -> "Language":
        """Builds the automaton whose states are any hashable values, with None for the state that rejects.

        `bounds` names the code points at which the result of `step` may change.
        """
        states: list[Any] = [None, first]
        numbers: dict[Any, int] = {None: REJECTED, first: FIRST}
        run_starts, targets, accepting = [[0]], [[REJECTED]], [False]
        while len(accepting) < len(states):
            state = states[len(accepting)]
            codes = sorted({0, *bounds(state)} - {CODE_LIMIT})
            budget.spend(8 + len(codes))
            run_starts.append([])
            targets.append([])
            accepting.append(accepts(state))
            for code in codes:
                target = step(state, code)
                if (number := numbers.setdefault(target, len(states))) == len(states):
                    states.append(target)
                if targets[-1][-1:] != [number]:
                    run_starts[-1].append(code)
                    targets[-1].append(number)
        return cls(run_starts, _without_dead_ends(targets, accepting), accepting)

    @classmethod
    def of_words(cls, words: Iterable[str]) -> "Language":
        complete = set(words)
        following: dict[str, set[int]] = defaultdict(set)
        for word in complete:
            budget.spend(len(word) + len(word) ** 2 // 200)  # The states are the words' prefixes.
            for index, character in enumerate(word):
                following[word[:index]].add(ord(character))
        return cls.explore(
            "",
            lambda prefix: [code + offset for code in following[prefix] for offset in (0, 1)],
            lambda prefix, code: prefix + chr(code) if code in following[prefix] else None,
            complete.__contains__,
        )

    @classmethod
    def of_lengths(cls, least: int = 0, most: int | None = None) -> "Language":
        def step(length: int, code: int) -> int | None:
            if most is None:
                return min(length + 1, least)
            return length + 1 if length < most else None

        budget.spend(least if most is None else most)
        return cls.explore(0, lambda length: (), step, lambda length: length >= least)

    def __bool__(self) -> bool:
        return any(self.accepting)

    def __contains__(self, text: str) -> bool:
        budget.spend(len(text))
        state = FIRST
        for character in text:
            state = self.step(state, ord(character))
        return self.accepting[state]

    def __and__(self, other: "Language") -> "Language":
        return self._combine(other, operator.and_)

    def __sub__(self, other: "Language") -> "Language":
        return self._combine(other, lambda ours, theirs: ours and not theirs)

    def step(self, state: int, code: int) -> int:
        return self.targets[state][bisect_right(self.run_starts[state], code) - 1]

    def moves(self, state: int) -> dict[int, Characters]:
        """Maps each state that follows `state` to the characters that lead there."""
        starts, ranges = self.run_starts[state], defaultdict(list)
        budget.spend(len(starts))
        for start, end, target in zip(starts, [*starts[1:], CODE_LIMIT], self.targets[state], strict=True):
            if target != REJECTED:
                ranges[target].append((start, end))
        return {target: Characters.from_ranges(each) for target, each in ranges.items()}

    def _combine(self, other: "Language", keeps: Callable[[bool, bool], bool]) -> "Language":
        def step(pair: tuple[int, int], code: int) -> tuple[int, int] | None:
            ours, theirs = self.step(pair[0], code), other.step(pair[1], code)
            return None if ours == REJECTED or (theirs == REJECTED and not keeps(True, False)) else (ours, theirs)

        return Language.explore(
            (FIRST, FIRST),
            lambda pair: self.run_starts[pair[0]] + other.run_starts[pair[1]],
            step,
            lambda pair: keeps(self.accepting[pair[0]], other.accepting[pair[1]]),
        )


def _without_dead_ends(targets: list[list[int]], accepting: list[bool]) -> list[list[int]]:
    sources = defaultdict(list)
    for state, row in enumerate(targets):
        for target in set(row):
            sources[target].append(state)
    pending = [state for state, accepts in enumerate(accepting) if accepts]
    alive = set(pending)
    while pending:
        new = set(sources[pending.pop()]) - alive
        alive |= new
        pending += new
    return [[target if target in alive else REJECTED for target in row] for row in targets]


ANY_TEXT = Language.of_lengths()
