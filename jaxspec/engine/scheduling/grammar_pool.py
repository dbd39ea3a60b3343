"""Decides where each grammar lies in the device's pool. A grammar stays there until its room is needed."""

from collections import Counter

from jaxspec.grammar.tables import Grammar

BLOCK_WORDS, NUM_BLOCKS = 1 << 16, 512  # a grammar takes a run of whole blocks
POOL_BYTES = 4 * BLOCK_WORDS * NUM_BLOCKS


class GrammarPool:
    def __init__(self, num_blocks: int = NUM_BLOCKS) -> None:
        self._num_blocks = num_blocks
        self._blocks: dict[Grammar, range] = {}  # least recently used first
        self._users: Counter[Grammar] = Counter()
        self._unsent: list[tuple[Grammar, int]] = []

    @property
    def in_use(self) -> bool:
        return bool(self._users)

    def acquire(self, grammar: Grammar) -> int | None:
        """Returns the grammar's first block, or None if running requests leave no room for it."""
        blocks = self._blocks.pop(grammar, None)
        if blocks is None:
            if (blocks := self._make_room(-(-grammar.size // BLOCK_WORDS))) is None:
                return None
            self._unsent.append((grammar, blocks.start))
        self._blocks[grammar] = blocks
        self._users[grammar] += 1
        return blocks.start

    def release(self, grammar: Grammar) -> None:
        self._users -= Counter([grammar])

    def take_unsent(self) -> list[tuple[Grammar, int]]:
        """The grammars that the device has not received yet, each with its first block."""
        unsent, self._unsent = self._unsent, []
        return unsent

    def _make_room(self, size: int) -> range | None:
        while (gap := self._first_gap(size)) is None:
            unused = next((grammar for grammar in self._blocks if grammar not in self._users), None)
            if unused is None:
                return None
            del self._blocks[unused]
        return gap

    def _first_gap(self, size: int) -> range | None:
        start = 0
        for taken in sorted(self._blocks.values(), key=lambda blocks: blocks.start):
            if taken.start - start >= size:
                break
            start = taken.stop
        return range(start, start + size) if start + size <= self._num_blocks else None
