"""Turns a completion's tokens into text, all at once or as they arrive.

Both ways decode the same stream of bytes, so they give the same text. Decoding a sliding window of tokens would not:
with byte fallback, one invalid byte makes the tokenizer replace the valid characters before it as well.
"""

import codecs
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

from jaxspec.text.tokenizer import Tokenizer


def decode_completion(
    tokenizer: Tokenizer, prompt_ids: Sequence[int] | None, output_ids: Iterable[int], *, skip_special_tokens: bool
) -> str:
    """Returns the text that the output adds to the prompt, including a character whose first bytes end the prompt."""
    return _IncrementalDecoder(tokenizer, prompt_ids, skip_special_tokens).decode(output_ids, final=True)


class Detokenizer:
    """Decodes one completion token by token, and ends it at the first stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int] | None,
        *,
        skip_special_tokens: bool,
        stop: Sequence[str],
        include_stop: bool,
        never_skipped: Collection[int] = (),
    ) -> None:
        self._decoder = _IncrementalDecoder(tokenizer, prompt_ids, skip_special_tokens, never_skipped)
        self._include_stop = include_stop
        # A skipped special token adds no text, but a stop string may name it. For matching, each such token is replaced
        # by a placeholder in the text and in the stop strings. It is a surrogate, which valid text never contains.
        skipped = tokenizer.special_tokens if skip_special_tokens else {}
        named = {token: content for string in stop for token, content in skipped.items() if content in string}
        named = {token: content for token, content in named.items() if token not in never_skipped}
        self._placeholders = {token: chr(0xD800 + i) for i, token in enumerate(named)}
        self._remove_placeholders = dict.fromkeys(map(ord, self._placeholders.values()))
        self._stop_by_pattern: dict[str, str] = {}
        for string in stop:
            pattern = string
            for token in sorted(named, key=lambda token: -len(named[token])):
                pattern = pattern.replace(named[token], self._placeholders[token])
            self._stop_by_pattern |= {string: string, pattern: string}
        self._undecoded: list[int] = []  # Without stop strings, tokens are decoded together once the text is needed.
        self._confirmed_pieces: list[str] = []
        self._tail = ""  # This is the longest ending of the text that could still become a stop string.
        self._num_taken_from_tail = 0
        self._finished = False

    @property
    def text(self) -> str:
        """Returns the text that no later stop string can remove. It only ever grows at its end."""
        if self._undecoded:
            self._confirmed_pieces.append(self._decoder.decode(self._undecoded))
            self._undecoded = []
        self._confirmed_pieces = ["".join(self._confirmed_pieces)]
        text = self._confirmed_pieces[0] + self._tail if self._include_stop else self._confirmed_pieces[0]
        return text.translate(self._remove_placeholders) if self._placeholders else text

    def take_text(self) -> str:
        """Returns the text that is new since the last call, and drops it so that later calls do not copy it again."""
        new = self.text[self._num_taken_from_tail :]
        self._confirmed_pieces = []
        self._num_taken_from_tail = len(self.text)
        return new

    def push(self, token: int, *, check_stop: bool = True) -> str | None:
        """Returns the stop string that the token completes, if any. Tokens after that are ignored."""
        if self._finished:
            return None
        if not self._stop_by_pattern:
            self._undecoded.append(token)
            return None
        window = self._tail + self._decoder.decode([token]) + self._placeholders.get(token, "")
        if check_stop and (found := self._first_stop(window)):
            end, pattern = found
            self._finish_with(window[: end if self._include_stop else end - len(pattern)])
            return self._stop_by_pattern[pattern]
        start = next((i for i in range(len(window)) if self._is_prefix_of_stop(window[i:])), len(window))
        self._confirmed_pieces.append(window[:start])
        self._tail = window[start:]
        return None

    def finish(self) -> None:
        if not self._finished:
            self._finish_with(self._tail + self._decoder.decode(self._undecoded, final=True))
            self._undecoded = []

    def _finish_with(self, text: str) -> None:
        self._confirmed_pieces.append(text)
        self._tail, self._finished = "", True

    def _first_stop(self, window: str) -> tuple[int, str] | None:
        """Returns the end position and the pattern of the match that ends first.

        A match that ends inside the tail is skipped, because it was completed while `check_stop` was off.
        """
        found = [
            (start + len(pattern), pattern)
            for pattern in self._stop_by_pattern
            if (start := window.find(pattern, max(len(self._tail) - len(pattern) + 1, 0))) >= 0
        ]
        return min(found, key=lambda match: match[0], default=None)

    def _is_prefix_of_stop(self, text: str) -> bool:
        return any(pattern.startswith(text) and pattern != text for pattern in self._stop_by_pattern)


class _IncrementalDecoder:
    """Decodes the tokens after a prompt, and buffers the bytes of a character until it is complete.

    If `prompt_ids` is None, the text is exactly the bytes of the output's tokens, as a grammar reads them.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int] | None,
        skip_special_tokens: bool,
        never_skipped: Collection[int] = (),
    ) -> None:
        self._tokenizer, self._skip_special_tokens, self._never_skipped = tokenizer, skip_special_tokens, never_skipped
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start = prompt_ids is not None
        shown = (token for token in reversed(prompt_ids or ()) if tokenizer.appears_in_text(token, skip_special_tokens))
        self.decode(reversed(list(islice(shown, 3))))  # An incomplete character has at most 3 bytes.

    def decode(self, tokens: Iterable[int], *, final: bool = False) -> str:
        pieces = []
        for token in tokens:
            if self._tokenizer.appears_in_text(token, self._skip_special_tokens and token not in self._never_skipped):
                pieces.append(self._tokenizer.token_bytes(token, starts_text=self._at_start))
                self._at_start = False
        return self._utf8.decode(b"".join(pieces), final)
