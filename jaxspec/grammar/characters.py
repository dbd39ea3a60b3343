"""Sets of Unicode characters."""

import sys
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

CODE_LIMIT = sys.maxunicode + 1


@dataclass(frozen=True)
class Characters:
    bounds: tuple[int, ...] = ()  # Ascending code points. Each pair is a range that excludes its end.

    @classmethod
    def from_ranges(cls, ranges: Iterable[tuple[int, int]]) -> "Characters":
        bounds: list[int] = []
        for start, end in sorted(ranges):
            if bounds and start <= bounds[-1]:
                bounds[-1] = max(bounds[-1], end)
            elif start < end:
                bounds += start, end
        return cls(tuple(bounds))

    @classmethod
    def of(cls, text: Iterable[str]) -> "Characters":
        return cls.from_ranges((ord(character), ord(character) + 1) for character in text)

    @property
    def ranges(self) -> list[tuple[int, int]]:
        return list(zip(self.bounds[::2], self.bounds[1::2], strict=True))

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def __contains__(self, code: int) -> bool:
        return bisect_right(self.bounds, code) % 2 == 1

    def __invert__(self) -> "Characters":
        return Characters(tuple(sorted({0, CODE_LIMIT}.symmetric_difference(self.bounds))))

    def __or__(self, other: "Characters") -> "Characters":
        return Characters.from_ranges(self.ranges + other.ranges)

    def __sub__(self, other: "Characters") -> "Characters":
        return ~(~self | other)

    def __and__(self, other: "Characters") -> "Characters":
        return self - ~other


ANY_CHARACTER = Characters((0, CODE_LIMIT))
