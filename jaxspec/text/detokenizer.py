"""Turns a completion's tokens into text, all at once or as they arrive.

Both ways decode the same stream of bytes, which is why they agree. Decoding a window of tokens again and again would
not do: with byte fallback, one invalid byte makes the tokenizer take back the valid characters before it.
"""

import codecs
from collections.abc import Iterable, Sequence
from itertools import islice

from jaxspec.text.tokenizer import Tokenizer


def decode_completion(
    tokenizer: Tokenizer, prompt_ids: Sequence[int], output_ids: Iterable[int], *, skip_special_tokens: bool
) -> str:
    """The text that the output adds to the prompt's, including any character that the prompt leaves unfinished."""
    return _TextStream(tokenizer, prompt_ids, skip_special_tokens).decode(output_ids, final=True)


class Detokenizer:
    """Follows one completion token by token, and ends it at the first stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        skip_special_tokens: bool,
        stop: Sequence[str],
        include_stop: bool,
    ) -> None:
        self._stream = _TextStream(tokenizer, prompt_ids, skip_special_tokens)
        self._include_stop = include_stop
        # A skipped special token adds no text, but a stop string may name it. For matching, each such token is replaced
        # by a placeholder in the text and in the stop strings. It is a surrogate, which valid text never contains.
        skipped = tokenizer.special_tokens if skip_special_tokens else {}
        named = {token: content for string in stop for token, content in skipped.items() if content in string}
        self._placeholders = {token: chr(0xD800 + i) for i, token in enumerate(named)}
        self._remove_placeholders = dict.fromkeys(map(ord, self._placeholders.values()))
        self._stops: dict[str, str] = {}  # This maps each pattern to search for to the stop string that it stands for.
        for string in stop:
            pattern = string
            for token in sorted(named, key=lambda token: -len(named[token])):
                pattern = pattern.replace(named[token], self._placeholders[token])
            self._stops |= {string: string, pattern: string}
        self._settled: list[str] = []
        self._tail = ""  # the end of the text, as far back as a stop string could begin
        self._finished = False

    @property
    def text(self) -> str:
        """The text that is safe to show. It only ever grows at its end."""
        self._settled = ["".join(self._settled)]
        text = self._settled[0] + self._tail if self._include_stop else self._settled[0]
        return text.translate(self._remove_placeholders) if self._placeholders else text

    def push(self, token: int, *, check_stop: bool = True) -> str | None:
        """Returns the stop string that the token completes, if any. Tokens after that are ignored."""
        if self._finished:
            return None
        window = self._tail + self._stream.decode([token]) + self._placeholders.get(token, "")
        if check_stop and (found := self._first_stop(window)):
            end, pattern = found
            self._finish_with(window[: end if self._include_stop else end - len(pattern)])
            return self._stops[pattern]
        start = next((i for i in range(len(window)) if self._begins_a_stop(window[i:])), len(window))
        self._settled.append(window[:start])
        self._tail = window[start:]
        return None

    def finish(self) -> None:
        if not self._finished:
            self._finish_with(self._tail + self._stream.decode([], final=True))

    def _finish_with(self, text: str) -> None:
        self._settled.append(text)
        self._tail, self._finished = "", True

    def _first_stop(self, window: str) -> tuple[int, str] | None:
        """The stop that ends first, and where. One that ends inside the tail was let through earlier."""
        found = [
            (start + len(stop), stop)
            for stop in self._stops
            if (start := window.find(stop, max(len(self._tail) - len(stop) + 1, 0))) >= 0
        ]
        return min(found, key=lambda match: match[0], default=None)

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)


class _TextStream:
    """Decodes the tokens after a prompt, keeping back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip_special_tokens = tokenizer, skip_special_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start = True
        shown = (token for token in reversed(prompt_ids) if tokenizer.is_shown(token, skip_special_tokens))
        self.decode(reversed(list(islice(shown, 3))))  # an unfinished character has at most 3 bytes

    def decode(self, tokens: Iterable[int], *, final: bool = False) -> str:
        pieces = []
        for token in tokens:
            if self._tokenizer.is_shown(token, self._skip_special_tokens):
                pieces.append(self._tokenizer.token_bytes(token, starts_text=self._at_start))
                self._at_start = False
        return self._utf8.decode(b"".join(pieces), final)
