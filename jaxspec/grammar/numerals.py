"""The ways to write a JSON number that lies in a range, or is a multiple of another."""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

from jaxspec.grammar.languages import Language
from jaxspec.grammar.patterns import pattern_language

MAX_DIGITS = 20  # On each side of the point. Without a limit, a model can write digits until `max_tokens`.

_INTEGER = rf"-?(0|[1-9]\d{{0,{MAX_DIGITS - 1}}})"
_DECIMAL = rf"{_INTEGER}(\.\d{{1,{MAX_DIGITS}}})?"
_SCIENTIFIC = rf"{_DECIMAL}([eE][+-]?\d\d?)?"
_BOUNDS = range(ord("-"), ord("9") + 2)


class Bound(NamedTuple):
    value: int | float
    is_exclusive: bool = False


def numerals(lows: list[Bound], highs: list[Bound], factors: list[Fraction], integers_only: bool) -> Language:
    """A number with a bound or a factor has no exponent, since no automaton can compare such numbers."""
    integers_only = integers_only or any(factor.denominator == 1 for factor in factors)
    language = _syntax(_INTEGER if integers_only else _DECIMAL if lows or highs or factors else _SCIENTIFIC)
    if lows:
        language &= _on_one_side(max(_lowest_allowed(bound, integers_only) for bound in lows), side=1)
    if highs:
        mirrored = (Bound(-bound.value, bound.is_exclusive) for bound in highs)
        language &= _on_one_side(-max(_lowest_allowed(bound, integers_only) for bound in mirrored), side=-1)
    for factor in factors:
        language &= _multiples(factor)
    return language


def as_written(number: int | float) -> Fraction:
    """Returns the decimal that a schema's author wrote, such as exactly 1/10 for the float 0.1."""
    return Fraction(number) if number == int(number) else Fraction(repr(number))


@functools.cache
def _syntax(pattern: str) -> Language:
    return pattern_language(pattern)


def _lowest_allowed(bound: Bound, integers_only: bool) -> Fraction:
    value = min(max(bound.value, -(10 ** (MAX_DIGITS + 1))), 10 ** (MAX_DIGITS + 1))
    if integers_only:
        return Fraction(math.floor(value) + 1 if bound.is_exclusive else math.ceil(value))
    # A reader rounds the numeral to a float, and that float must be in the range too.
    nearest = float(value)
    if nearest < value or (bound.is_exclusive and nearest == value):
        nearest = math.nextafter(nearest, math.inf)
    return Fraction(math.ceil(as_written(nearest) * 10**MAX_DIGITS), 10**MAX_DIGITS)


class _Comparison(NamedTuple):
    """How the numeral so far compares with a bound, leaving out both signs."""

    is_negative: bool = False
    digits: int = 0  # How many have been read.
    after_point: bool = False
    order: int = 0  # The sign of the first difference between their digits.


def _on_one_side(bound: Fraction, side: int) -> Language:
    """The numerals that are at least the bound if `side` is 1, and at most the bound if it is -1."""
    whole, fraction = divmod(int(abs(bound) * 10**MAX_DIGITS), 10**MAX_DIGITS)
    point = len(str(whole))
    digits = f"{whole}{f'{fraction:0{MAX_DIGITS}}'.rstrip('0')}"

    def at_point(state: _Comparison) -> _Comparison:
        if state.after_point:
            return state
        return _Comparison(state.is_negative, point, True, _sign(state.digits - point) or state.order)

    def step(state: _Comparison, code: int) -> _Comparison | None:
        if chr(code) == "-":
            return state._replace(is_negative=True)
        if chr(code) == ".":
            return at_point(state)
        if not "0" <= chr(code) <= "9":
            return None
        order = state.order or _sign(code - ord(digits[state.digits : state.digits + 1] or "0"))
        most = len(digits) if state.after_point else point + 1
        return state._replace(digits=min(state.digits + 1, most), order=order)

    def accepts(state: _Comparison) -> bool:
        if state.is_negative != (bound < 0):
            return state.is_negative == (side < 0)
        state = at_point(state)
        order = state.order or -(state.digits < len(digits))
        return (-order if state.is_negative else order) in (0, side)

    return Language.explore(_Comparison(), lambda state: _BOUNDS, step, accepts)


def _multiples(factor: Fraction) -> Language:
    """A state is the remainder of the digits so far, and how many of them are decimals (None before the point)."""
    places = next((places for places in range(MAX_DIGITS) if 10**places % factor.denominator == 0), MAX_DIGITS)
    modulus = (factor * 10**places).numerator

    def step(state: tuple[int, int | None], code: int) -> tuple[int, int | None] | None:
        remainder, decimals = state
        if not "0" <= chr(code) <= "9":
            return {"-": state, ".": (remainder, 0)}.get(chr(code))
        if decimals == places:
            return state if chr(code) == "0" else None
        return (10 * remainder + int(chr(code))) % modulus, None if decimals is None else decimals + 1

    def accepts(state: tuple[int, int | None]) -> bool:
        return state[0] * 10 ** (places - (state[1] or 0)) % modulus == 0

    start: tuple[int, int | None] = 0, None
    return Language.explore(start, lambda state: _BOUNDS, step, accepts)


def _sign(difference: int) -> int:
    return (difference > 0) - (difference < 0)
