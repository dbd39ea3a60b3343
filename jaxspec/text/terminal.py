"""Keeps text from being read as commands by a terminal."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out every control character but newline and tab."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
