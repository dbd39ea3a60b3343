"""Checks of users' arguments. Each returns the value in plain form, or raises a ValueError that names the field."""

import difflib
import functools
import math
import numbers
import operator
import reprlib
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

# Maps each unsupported option to its "off" values, which are accepted because they change nothing.
OffValues = Mapping[str, tuple[Any, ...]]
ANY_VALUE = (object(),)

T = TypeVar("T")


class _ShortRepr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to convert an integer with thousands of digits to a string.
        return "a huge integer" if x.bit_length() > 256 else super().repr_int(x, level)


_repr = _ShortRepr()
_repr.maxstring = 80  # The default of 30 cuts the names of architectures in the middle.
_short_repr = _repr.repr


def refuse(field: str, allowed: str, value: object) -> NoReturn:
    raise ValueError(f"{field} must be {allowed}, not {_short_repr(value)}")


def plain(value: Any) -> Any:
    """Converts a NumPy scalar to a Python value, and returns anything else unchanged."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def integer(field: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if type(value) is int and low <= value <= high:  # A test against an abstract class takes many times as long.
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        at_least = f" of at least {low}" if low > -math.inf else ""
        refuse(
            field,
            f"an integer from {low} to {_short_repr(high)}" if high < math.inf else f"an integer{at_least}",
            value,
        )
    return int(value)


def number(field: str, value: Any, low: float, high: float, *, exclude_low: bool = False) -> float:
    value = plain(value)  # A comparison in NumPy would round the bounds to the value's own precision.
    is_real = isinstance(value, (float, int, numbers.Real)) and not isinstance(value, bool)
    if not (is_real and low <= value <= high) or (exclude_low and value == low):
        refuse(field, f"a number {f'above {low:g} and up' if exclude_low else f'from {low:g}'} to {high:g}", value)
    return float(value)


def boolean(field: str, value: Any) -> bool:
    if not isinstance(plain(value), bool):
        refuse(field, "True or False", value)
    return bool(value)


def text(field: str, value: Any) -> str:
    if not isinstance(value, str):
        refuse(field, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError:
        refuse(field, "valid Unicode, without lone surrogates", value)
    return value


def choice(field: str, value: Any, choices: Collection[str]) -> Any:
    if not isinstance(value, str) or value not in choices:
        refuse(field, f"one of {', '.join(map(repr, choices))}", value)
    return value


def items(field: str, value: Any, of: str, most: float = math.inf) -> list[Any]:
    if type(value) not in (list, tuple) and (
        isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0
    ):
        refuse(field, f"a list of {of}", value)
    listed = value.tolist() if hasattr(value, "tolist") else list(value)
    if len(listed) > most:
        raise ValueError(f"{field} has {len(listed)} entries; the limit is {most}")
    return listed


def token_ids(field: str, value: Any, *, vocab_size: float = math.inf, most: float = math.inf) -> list[int]:
    ids = items(field, value, "token ids", most)
    if not ids or _are_plain_ids(ids, vocab_size):
        return ids
    return [integer(f"each id in {field}", token, 0, vocab_size - 1) for token in ids]


def _are_plain_ids(ids: list[Any], vocab_size: float) -> bool:
    """The device idles while prompts are checked. An unsigned array finds their range faster than `min` and `max`."""
    import numpy as np  # `import jaxspec` does not need it.

    try:
        return operator.countOf(map(type, ids), int) == len(ids) and int(np.asarray(array("I", ids)).max()) < vocab_size
    except OverflowError:
        return False


def supported_options(
    owner: str, given: Mapping[str, Any], supported: Collection[str], off_values: OffValues
) -> dict[str, Any]:
    """Returns the supported options. Any other is refused, unless it is empty or has one of its `off_values`."""
    if not given.keys() - supported:
        return dict(given)
    for name, value in given.items():
        if name in supported or name not in off_values or (allowed := off_values[name]) is ANY_VALUE:
            continue
        is_empty = value is None or (isinstance(value, list | tuple | dict) and not value)
        if not is_empty and not (isinstance(plain(value), str | int | float) and value in allowed):
            choices = "".join(f" or {choice!r}" for choice in allowed)
            raise ValueError(f"{owner} does not support {name!r}; it must be None{choices}, not {_short_repr(value)}")
    known_names(owner, [name for name in given if name not in off_values], supported)
    return {name: value for name, value in given.items() if name in supported}


def named_options(off_values: Callable[[Mapping[str, Any]], OffValues]) -> Callable[[type[T]], type[T]]:
    """Makes a dataclass check its keywords with `supported_options`. The off values may depend on the keywords."""

    def decorate(cls: type[T]) -> type[T]:
        init, names = cls.__init__, list(cls.__annotations__)

        @functools.wraps(init)
        def checked_init(self: T, /, **options: Any) -> None:
            init(self, **supported_options(cls.__name__, options, names, off_values(options)))

        cls.__init__ = checked_init  # type: ignore[method-assign, assignment]
        return cls

    return decorate


def known_names(owner: str, given: Iterable[Any], known: Collection[str]) -> None:
    """Refuses any name that is not known, and suggests the closest known one."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
            raise ValueError(f"{owner} does not support {name!r}; {hint}")
