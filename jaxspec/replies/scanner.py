"""Reads a text that is still arriving.

Each method is a generator that yields until the text decides its result. So a parser that is written with them gives
the same result however the text is cut into pieces.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

from jaxspec.replies.delimiters import Delimiter

MAX_JSON_DEPTH = 100

T = TypeVar("T")
Waits = Generator[None, None, T]
Sink = Callable[[str], object]


class Scanner:
    def __init__(self) -> None:
        self.text, self.position = "", 0
        self.is_complete = False

    def peek(self) -> Waits[str]:
        """Returns the next character, or an empty string at the end."""
        while self.position == len(self.text) and not self.is_complete:
            yield
        return self.text[self.position : self.position + 1]

    def skip_whitespace(self) -> Waits[None]:
        while (yield from self.peek()).isspace():
            self.position += 1

    def accept_character(self, character: str) -> Waits[bool]:
        """Skips whitespace, and then the character if it is next."""
        yield from self.skip_whitespace()
        is_next = (yield from self.peek()) == character
        self.position += is_next
        return is_next

    def accept(self, delimiter: Delimiter) -> Waits[regex.Match[str] | None]:
        """Skips whitespace and the delimiter if they are next. Otherwise it skips nothing."""
        start = self.position
        yield from self.skip_whitespace()
        while (
            not self.is_complete and delimiter.undecided_from(self.text, self.position, anywhere=False) == self.position
        ):
            yield
        found = delimiter.find(self.text, self.position, anywhere=False)
        self.position = found.end() if found else start
        return found

    def read_until(self, delimiter: Delimiter, sink: Sink) -> Waits[regex.Match[str] | None]:
        """Passes on the text before the delimiter, and skips the delimiter. Returns None if the text ends first."""
        while True:
            found = delimiter.find(self.text, self.position, anywhere=True)
            decided = len(self.text)
            if not self.is_complete:
                decided = delimiter.undecided_from(self.text, self.position, anywhere=True)
            if found and found.start() < decided:
                self._pass_on(found.start(), sink)
                self.position = found.end()
                return found
            self._pass_on(decided, sink)
            if self.is_complete:
                return None
            yield

    def read_rest(self, sink: Sink) -> Waits[None]:
        while (yield from self.peek()):
            self._pass_on(len(self.text), sink)

    def read_json(self, sink: Sink) -> Waits[None]:
        """Passes on one JSON value as it is written. Only its quotes and brackets are checked.

        A value whose brackets the model did not close ends at the next tag, or at a depth that no real one has.
        """
        depth, in_string, is_escaped = 0, False, False
        while character := (yield from self.peek()):
            if in_string:
                in_string = is_escaped or character != '"'
                is_escaped = not is_escaped and character == "\\"
            elif (depth == 0 and character in ",]}") or character == "<" or depth > MAX_JSON_DEPTH:
                return
            else:
                in_string = character == '"'
                depth += (character in "[{") - (character in "]}")
            self._pass_on(self.position + 1, sink)
            if depth == 0 and not in_string and character in '"]}':
                return

    def _pass_on(self, end: int, sink: Sink) -> None:
        sink(self.text[self.position : end])
        self.position = end
