"""Parses the JSON of a request, strictly and to a limited depth."""

import re
from typing import Any

import msgspec

MAX_NESTING = 64  # This is far below the depth at which writing the value out again would overflow the stack.


def parse_json(text: str, owner: str) -> Any:
    try:
        value = msgspec.json.decode(text)
        if text.count("[") + text.count("{") <= MAX_NESTING or not _nests_deeper(value, MAX_NESTING):
            return value
    except msgspec.DecodeError as error:
        raise ValueError(f"{owner} is not valid JSON: {_describe_error(text, error)}") from None
    except RecursionError:
        pass
    raise ValueError(f"{owner} is nested deeper than the limit of {MAX_NESTING} levels")


def _describe_error(text: str, error: msgspec.DecodeError) -> str:
    """Quotes the invalid text, since a byte offset alone does not reveal a NaN, a comment or a Markdown fence."""
    description = str(error).removeprefix("JSON is malformed: ")
    if match := re.fullmatch(r"invalid character \(byte (\d+)\)", description):
        return f"{description} at {text.encode()[int(match[1]) :].decode(errors='replace')[:20]!r}"
    return description


def _nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(child, levels - 1) for child in children)
