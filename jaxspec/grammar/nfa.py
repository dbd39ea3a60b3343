"""A nondeterministic automaton over bytes, whose states can call shared parts of it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from jaxspec.grammar import budget

# A set of symbols is an integer with one bit for each. Symbols 0 to 255 are bytes, and later ones are special tokens.
Symbols = int
NUM_BYTES = 256


def symbols_of(symbols: Iterable[int]) -> Symbols:
    return sum({1 << symbol for symbol in symbols})


def symbol_range(first: int, last: int) -> Symbols:
    return (1 << last + 1) - (1 << first)


class Nfa:
    """States are numbers. Most methods take the state to start from and the state to end in.

    A call reads a body, such as an object or a character of several bytes. The body's first byte pushes the way back,
    and its last byte pops it. So a body is built once however often it is used, and it may call itself.
    """

    def __init__(self) -> None:
        self.edges: list[list[tuple[Symbols, int]]] = []
        self.skips: list[list[int]] = []  # The states that each state reaches without reading anything.
        self.calls: list[list[tuple[int, int]]] = []  # The first state of the body, and the state to return to.
        self.body_ending_at: dict[int, int] = {}
        self.likely_spaces: set[int] = set()  # In these states a model usually writes an optional space.
        self.start, self.end = self.state(), self.state()
        self._bodies: dict[Hashable, int] = {}
        self._unbuilt: list[tuple[Callable[[int, int], None], int, int]] = []

    def state(self) -> int:
        budget.spend(4)
        for table in (self.edges, self.skips, self.calls):
            table.append([])
        return len(self.edges) - 1

    def edge(self, source: int, symbols: Symbols, target: int) -> None:
        budget.spend(1)
        self.edges[source].append((symbols, target))

    def skip(self, source: int, target: int) -> None:
        self.skips[source].append(target)

    def after(self, source: int, text: bytes) -> int:
        """Returns a new state that `text` leads to."""
        for byte in text:
            self.edge(source, 1 << byte, source := self.state())
        return source

    def call(self, source: int, target: int, key: Hashable, build: Callable[[int, int], None]) -> None:
        """If no body has this key yet, `build_bodies` later calls `build` with the body's first and last state."""
        budget.spend(1)
        if key not in self._bodies:
            first, last = self.state(), self.state()
            self._bodies[key] = self.body_ending_at[last] = first
            self._unbuilt.append((build, first, last))
        self.calls[source].append((self._bodies[key], target))

    def build_bodies(self) -> None:
        while self._unbuilt:
            build, first, last = self._unbuilt.pop()
            build(first, last)

    def trim(self, available: Symbols) -> bool:
        """Removes every way that cannot be finished with the available symbols. Returns whether any way is left."""
        # Each entry says that a source is alive if both the key and another state are.
        dependents: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for source, (edges, skips, calls) in enumerate(zip(self.edges, self.skips, self.calls, strict=True)):
            for target in skips + [target for symbols, target in edges if symbols & available]:
                dependents[target].append((source, target))
            for body, target in calls:
                dependents[body].append((source, target))
                dependents[target].append((source, body))
        pending = [self.end, *self.body_ending_at]
        alive = set(pending)
        while pending:
            for source, other in dependents[pending.pop()]:
                if other in alive and source not in alive:
                    alive.add(source)
                    pending.append(source)
        self.edges = [[(s & available, t) for s, t in edges if s & available and t in alive] for edges in self.edges]
        self.skips = [[target for target in skips if target in alive] for skips in self.skips]
        self.calls = [[call for call in calls if alive.issuperset(call)] for calls in self.calls]
        return self.start in alive
