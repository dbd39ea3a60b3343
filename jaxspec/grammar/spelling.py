"""Spells characters as bytes: in UTF-8, and inside a JSON string also as escapes."""

import functools
from collections.abc import Callable, Iterator

from jaxspec.grammar import budget
from jaxspec.grammar.characters import ANY_CHARACTER, CODE_LIMIT, Characters
from jaxspec.grammar.languages import FIRST, Language
from jaxspec.grammar.nfa import Nfa, Symbols, symbol_range, symbols_of

Spelling = tuple[Symbols, ...]  # The choices for each byte.
DigitRanges = tuple[tuple[int, int], ...]

_ASCII = Characters((0, 0x80))
_SURROGATES = Characters((0xD800, 0xE000))
_BASIC_PLANE = Characters((0, 0x10000))
_PLAIN_IN_JSON = Characters((0x20, 0x80)) - Characters.of('"\\')
_SHORT_ESCAPES = dict(zip(b'"\\/\b\f\n\r\t', b'"\\/bfnrt', strict=True))
# For each length of a UTF-8 sequence: the bits that mark its first byte, and its characters.
_UTF8_FORMS = {
    2: (0xC0, Characters((0x80, 0x800))),
    3: (0xE0, Characters((0x800, 0x10000))),
    4: (0xF0, Characters((0x10000, CODE_LIMIT))),
}


def add_language(nfa: Nfa, source: int, target: int, language: Language, *, in_json: bool = False) -> None:
    states, pending = {FIRST: nfa.state()}, [FIRST]
    nfa.skip(source, states[FIRST])
    while pending:
        state = pending.pop()
        if language.accepting[state]:
            nfa.skip(states[state], target)
        for following, characters in language.moves(state).items():
            if following not in states:
                states[following] = nfa.state()
                pending.append(following)
            _add_characters(nfa, states[state], states[following], characters, in_json)


def add_text(nfa: Nfa, source: int, target: int, text: str, *, in_json: bool = False) -> None:
    for character in text:
        code = ord(character)
        _add_characters(nfa, source, source := nfa.state(), Characters((code, code + 1)), in_json)
    nfa.skip(source, target)


def _add_characters(nfa: Nfa, source: int, target: int, characters: Characters, in_json: bool) -> None:
    """A character of several bytes is a call, so that a string needs two states for each character that it counts."""
    single, longer, escaped = _split(characters, in_json)
    if single:
        nfa.edge(source, single, target)
    for part, spell in ((longer, _utf8_spellings), (escaped, _escapes)):
        if part:
            nfa.call(source, target, (part, spell), functools.partial(_add_spellings, nfa, part, spell))


@functools.lru_cache(maxsize=1024)
def _split(characters: Characters, in_json: bool) -> tuple[Symbols, Characters, Characters]:
    """Returns the characters that are one byte, those that are several, and those that may be written as escapes."""
    budget.spend(20 + 4 * len(characters.bounds))
    single = characters & (_PLAIN_IN_JSON if in_json else _ASCII)
    # Where the characters are restricted, a needless escape would let a model start what it cannot finish as it meant.
    escaped = characters if characters == ANY_CHARACTER else characters - _PLAIN_IN_JSON
    return (
        sum(symbol_range(start, end - 1) for start, end in single.ranges),
        characters - _ASCII - _SURROGATES,
        escaped - _SURROGATES if in_json else Characters(),
    )


def _add_spellings(
    nfa: Nfa, characters: Characters, spell: Callable[[Characters], Iterator[Spelling]], first: int, last: int
) -> None:
    state_before: dict[Spelling, int] = {(): last}  # Spellings that end alike share their states.
    for spelling in spell(characters):
        budget.spend(10)
        for index in reversed(range(1, len(spelling))):
            if spelling[index:] not in state_before:
                state_before[spelling[index:]] = nfa.state()
                nfa.edge(state_before[spelling[index:]], spelling[index], state_before[spelling[index + 1 :]])
        nfa.edge(first, spelling[0], state_before[spelling[1:]])


def _utf8_spellings(characters: Characters) -> Iterator[Spelling]:
    for length, (mark, of_this_length) in _UTF8_FORMS.items():
        for start, end in (characters & of_this_length).ranges:
            for digits in _digit_ranges(start, end - 1, 64, length):
                marks = [mark] + [0x80] * (length - 1)
                yield tuple(symbol_range(m | low, m | high) for m, (low, high) in zip(marks, digits, strict=True))


def _escapes(characters: Characters) -> Iterator[Spelling]:
    if letters := [letter for code, letter in _SHORT_ESCAPES.items() if code in characters]:
        yield symbols_of(b"\\"), symbols_of(letters)
    for start, end in (characters & _BASIC_PLANE).ranges:
        yield from _hex_escapes(start, end - 1)
    for start, end in (characters - _BASIC_PLANE).ranges:
        for high, low in _digit_ranges(start - 0x10000, end - 0x10001, 1024, 2):
            for first in _hex_escapes(0xD800 + high[0], 0xD800 + high[1]):
                yield from (first + second for second in _hex_escapes(0xDC00 + low[0], 0xDC00 + low[1]))


def _hex_escapes(first: int, last: int) -> Iterator[Spelling]:
    for digits in _digit_ranges(first, last, 16, 4):
        yield symbols_of(b"\\"), symbols_of(b"u"), *(_hex_digits(*each) for each in digits)


@functools.cache
def _hex_digits(low: int, high: int) -> Symbols:
    return symbols_of(b"0123456789abcdef"[low : high + 1] + b"0123456789ABCDEF"[low : high + 1])


def _digit_ranges(first: int, last: int, base: int, width: int) -> Iterator[DigitRanges]:
    """Cuts a range of numbers into blocks in which each digit has a range of its own."""
    if width == 1:
        yield ((first, last),)
        return
    unit = base ** (width - 1)
    while first <= last:
        digit, rest = divmod(first, unit)
        whole_units = (last + 1 - first) // unit if rest == 0 else 0
        if whole_units:
            yield (digit, digit + whole_units - 1), *[(0, base - 1)] * (width - 1)
        else:
            end = min(last - digit * unit, unit - 1)
            yield from (((digit, digit), *tail) for tail in _digit_ranges(rest, end, base, width - 1))
        first = (digit + max(whole_units, 1)) * unit
