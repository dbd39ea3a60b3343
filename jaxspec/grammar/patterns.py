r"""Turns a regular expression, in Python's syntax, into a `Language`.

Python reads `\d`, `\w` and `\s` as Unicode classes, and JSON Schema reads them as ASCII. An output has to be valid
for both, so a pattern has a narrow language, which both readings accept, and a wide one, which either accepts.
"""

import functools
import re
import warnings
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

import numpy as np

from jaxspec.grammar import budget
from jaxspec.grammar.characters import ANY_CHARACTER, CODE_LIMIT, Characters
from jaxspec.grammar.languages import Language

_CLASSES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_UNSUPPORTED = {
    "ASSERT": "a lookbehind",
    "ASSERT_NOT": "a lookbehind",
    "AT": r"a word boundary, or ^ or $ under (?m)",
    "ATOMIC_GROUP": "an atomic group",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}


class UnsupportedPattern(ValueError):
    """Its message says what is wrong, and the caller adds where the pattern came from."""


def pattern_language(pattern: str, *, anywhere: bool = False, wide: bool = False) -> Language:
    """Returns the texts that the pattern matches as a whole or, with `anywhere`, in any part."""
    budget.spend(10 * len(pattern))
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            parsed = _parser.parse(pattern)
    except (re.error, OverflowError, ValueError) as error:
        raise UnsupportedPattern(f"it is not a valid regular expression: {error}") from None
    program = _Program()
    first = program.add_sequence(parsed, _ANY_REST if anywhere else _MATCH, parsed.state.flags, wide)
    if anywhere:
        first = program.add_skipping(first)
    threads = program.follow([_Thread(first)], at_start=True)
    return Language.explore(threads, program.bounds, lambda each, code: program.step(each, code) or None, _accepts)


def holding_any(texts: Iterable[str]) -> Language:
    return pattern_language("|".join(map(re.escape, texts)) or "(?!)", anywhere=True)


class _Node(NamedTuple):
    """It reads one of its `characters`, or reads nothing if they are None, and then goes on at each of `following`."""

    following: list[int]
    characters: Characters | None = None
    lookahead: tuple[bool, int] | None = None  # Whether the rest of the text must match, and the node to match it from.
    only_at_start: bool = False


class _Thread(NamedTuple):
    """One way of matching the text so far, with the lookaheads that it has passed and that are not yet decided."""

    node: int
    conditions: frozenset[tuple[bool, "_Threads"]] = frozenset()


_Threads = frozenset[_Thread]

_MATCH, _ANY_REST, _SKIP_ONE = 0, 1, 2  # The first nodes of every program.
_MATCHES_ANY_REST = frozenset({_Thread(_MATCH), _Thread(_SKIP_ONE)})


class _Program:
    """A pattern as a graph of nodes. It is built from the end, so each method takes the node that comes next."""

    def __init__(self) -> None:
        self.nodes = [_Node([], Characters()), _Node([_MATCH, _SKIP_ONE]), _Node([_ANY_REST], ANY_CHARACTER)]

    def add_sequence(self, items: Any, then: int, flags: int, wide: bool) -> int:
        budget.spend(1)
        for operation, argument in reversed(list(items)):
            then = self._add_item(operation.name, argument, then, flags, wide)
        return then

    def add_skipping(self, then: int) -> int:
        loop = self._add(_Node([then]))
        self.nodes[loop].following.append(self._add(_Node([loop], ANY_CHARACTER)))
        return loop

    def follow(self, threads: Iterable[_Thread], at_start: bool = False) -> _Threads:
        """Moves the threads through the nodes that read nothing."""
        pending, seen, waiting = list(threads), set(), set()
        while pending:
            if (thread := pending.pop()) in seen:
                continue
            seen.add(thread)
            budget.spend(2)
            node, conditions = self.nodes[thread.node], thread.conditions
            if node.characters is not None:
                waiting.add(thread)
            elif at_start or not node.only_at_start:
                if node.lookahead is not None:
                    must_match, first = node.lookahead
                    conditions |= {(must_match, self.follow([_Thread(first)], at_start))}
                pending += [_Thread(following, conditions) for following in node.following]
        return _MATCHES_ANY_REST if waiting >= _MATCHES_ANY_REST else frozenset(waiting)

    def step(self, threads: _Threads, code: int) -> _Threads:
        budget.spend(len(threads))
        moved = []
        for thread in threads:
            node = self.nodes[thread.node]
            if node.characters and code in node.characters:
                conditions = {(must_match, self.step(inner, code)) for must_match, inner in thread.conditions}
                if conditions.isdisjoint({(True, frozenset()), (False, _MATCHES_ANY_REST)}):
                    undecided = conditions - {(False, frozenset()), (True, _MATCHES_ANY_REST)}
                    moved.append(_Thread(node.following[0], frozenset(undecided)))
        return self.follow(moved)

    def bounds(self, threads: _Threads) -> set[int]:
        bounds: set[int] = set()
        for thread in threads:
            own = (self.nodes[thread.node].characters or ANY_CHARACTER).bounds
            bounds.update(own, *(self.bounds(inner) for _, inner in thread.conditions))
        return bounds

    def _add(self, node: _Node) -> int:
        budget.spend(4)
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _add_item(self, operation: str, argument: Any, then: int, flags: int, wide: bool) -> int:
        match operation:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                characters = _characters(operation, argument, flags, wide)
                budget.spend(len(characters.bounds))
                return self._add(_Node([then], characters))
            case "BRANCH":
                return self._add(_Node([self.add_sequence(option, then, flags, wide) for option in argument[1]]))
            case "SUBPATTERN":
                _, added, removed, items = argument
                return self.add_sequence(items, then, (flags | added) & ~removed, wide)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = argument
                return self._add_repeat(items, least, most, then, flags, wide)
            case "ASSERT" | "ASSERT_NOT" if argument[0] == 1:
                must_match = operation == "ASSERT"
                first = self.add_sequence(argument[1], _ANY_REST, flags, wide if must_match else not wide)
                return self._add(_Node([then], lookahead=(must_match, first)))
            case "FAILURE":
                return self._add(_Node([]))
            case "AT" if "BOUNDARY" not in argument.name and ("STRING" in argument.name or not flags & re.MULTILINE):
                if "BEGINNING" in argument.name:
                    return self._add(_Node([then], only_at_start=True))
                rest = _MATCH
                if wide and argument.name == "AT_END":  # Python's `$` also matches before a final line break.
                    rest = self._add(_Node([_MATCH, self._add(_Node([_MATCH], Characters.of("\n")))]))
                return self._add(_Node([then], lookahead=(True, rest)))
        raise UnsupportedPattern(f"it has {_UNSUPPORTED.get(operation, operation.lower())}")

    def _add_repeat(self, items: Any, least: int, most: int, then: int, flags: int, wide: bool) -> int:
        first = then
        if most == _parser.MAXREPEAT:
            first = self._add(_Node([then]))
            self.nodes[first].following.append(self.add_sequence(items, first, flags, wide))
        else:
            budget.spend(most)
            for _ in range(most - least):
                first = self._add(_Node([then, self.add_sequence(items, first, flags, wide)]))
        for _ in range(least):
            first = self.add_sequence(items, first, flags, wide)
        return first


def _accepts(threads: _Threads) -> bool:
    return any(
        thread.node == _MATCH and all(_accepts(inner) == must_match for must_match, inner in thread.conditions)
        for thread in threads
    )


def _characters(operation: str, argument: Any, flags: int, wide: bool) -> Characters:
    if operation == "ANY":
        return ANY_CHARACTER if flags & re.DOTALL else ~Characters.of("\n")
    members = [(kind.name, value) for kind, value in argument] if operation == "IN" else [("LITERAL", argument)]
    is_negated = operation == "NOT_LITERAL" or members[0][0] == "NEGATE"
    ranges = [(value, value + 1) for kind, value in members if kind == "LITERAL"]
    ranges += [(value[0], value[1] + 1) for kind, value in members if kind == "RANGE"]
    characters = Characters.from_ranges(ranges)
    if flags & re.IGNORECASE and characters:
        budget.spend(200 + sum(min(end - start, 1 << 16) for start, end in characters.ranges) // 8)
        listed = "".join(f"{re.escape(chr(start))}-{re.escape(chr(end - 1))}" for start, end in characters.ranges)
        characters |= Characters.of(re.findall(f"[{listed}]", _cased_characters(), re.IGNORECASE | flags & re.ASCII))
    for kind, value in members:
        if kind == "CATEGORY":
            is_complement = "_NOT_" in value.name
            is_unicode = not flags & re.ASCII and wide ^ is_negated ^ is_complement
            named = _matching(_CLASSES[value.name.rpartition("_")[2]], bool(is_unicode))
            characters |= ~named if is_complement else named
    return ~characters if is_negated else characters


@functools.cache
def _matching(character_class: str, is_unicode: bool) -> Characters:
    text, flags = (_first_characters(CODE_LIMIT), 0) if is_unicode else (_first_characters(128), re.ASCII)
    return Characters.from_ranges(match.span() for match in re.finditer(f"{character_class}+", text, flags))


@functools.cache
def _cased_characters() -> str:
    return "".join(each for each in _first_characters(0x20000) if each.lower() != each or each.upper() != each)


def _first_characters(count: int) -> str:
    return np.arange(count, dtype="<u4").tobytes().decode("utf-32-le", errors="surrogatepass")
