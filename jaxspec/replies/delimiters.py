"""The text that opens or closes a part of a reply, given as literals or as a pattern."""

from collections.abc import Sequence
from enum import Enum, auto

import regex

MATCH_SECONDS = 5  # A checkpoint's pattern could otherwise backtrack without end.


class Gap(Enum):
    """A part of a delimiter that is not fixed text."""

    WHITESPACE = auto()
    LINE_BREAK = auto()  # A reader does without it, and a grammar always writes it.
    TOOL_NAME = auto()


Spelling = tuple[str | Gap, ...]

_PATTERN_PIECE = regex.compile(
    r"""(?P<whitespace>\\s\*)
    | (?P<line_break>\\n\?)
    | (?P<name>\(\?P<\w+>[^()]*\))
    | (?P<optional>\(\?:[^()]*\)\? | \(\?=[^()]*\))
    | (?P<text>(?:\\[\Wn](?!\?) | [^\\.^$*+?{}()\[\]|])+)
    """,
    regex.VERBOSE,
)


class Delimiter:
    def __init__(self, pattern: str, spellings: Sequence[Spelling] = ()) -> None:
        self.pattern = regex.compile(pattern, regex.DOTALL)
        self._unescaped = _unescape(pattern)
        self.spellings = tuple(spellings)  # The ways in which a grammar may write it. A complex pattern has none.
        # This never matches. Its partial matches are the places where the pattern looks at the end of the text.
        self._reaches_end = regex.compile(f"(?>{pattern})..(*FAIL)", regex.DOTALL)

    @classmethod
    def from_literals(cls, *literals: str) -> "Delimiter":
        longest_first = sorted(literals, key=len, reverse=True)
        return cls("|".join(map(regex.escape, longest_first)), [(literal,) for literal in literals])

    @classmethod
    def from_pattern(cls, pattern: str) -> "Delimiter":
        pieces = list(_PATTERN_PIECE.finditer(pattern))
        if "".join(piece[0] for piece in pieces) != pattern:
            return cls(pattern)
        gaps = {"whitespace": Gap.WHITESPACE, "line_break": Gap.LINE_BREAK, "name": Gap.TOOL_NAME}
        required = [piece for piece in pieces if not piece["optional"]]
        return cls(pattern, [tuple(gaps.get(piece.lastgroup or "") or _unescape(piece[0]) for piece in required)])

    @property
    def can_be_empty(self) -> bool:
        return any(not any(isinstance(piece, str) for piece in spelling) for spelling in self.spellings)

    def mentions(self, token: str) -> bool:
        return token in self._unescaped

    def find(self, text: str, start: int, *, anywhere: bool) -> regex.Match[str] | None:
        return _find(self.pattern, text, start, anywhere, partial=False)

    def undecided_from(self, text: str, start: int, *, anywhere: bool) -> int:
        """The first position at which more text could change whether, or how far, the delimiter matches."""
        found = _find(self._reaches_end, text, start, anywhere, partial=True)
        return len(text) if found is None else found.start()

    def end_of_last(self, text: str) -> int | None:
        end, position = None, 0
        while position <= len(text) and (found := self.find(text, position, anywhere=True)):
            end, position = found.end(), max(found.end(), found.start() + 1)
        return end


def _find(pattern: regex.Pattern[str], text: str, start: int, anywhere: bool, partial: bool) -> regex.Match[str] | None:
    try:
        return (pattern.search if anywhere else pattern.match)(text, start, partial=partial, timeout=MATCH_SECONDS)
    except TimeoutError:
        raise ValueError(f"a pattern of the model's response_template took over {MATCH_SECONDS} s to match") from None


def _unescape(pattern: str) -> str:
    return regex.sub(r"\\(.)", lambda escape: "\n" if escape[1] == "n" else escape[1], pattern, flags=regex.DOTALL)
