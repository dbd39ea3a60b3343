"""Descriptions of the texts that an output may be. They are hashable, so each is the cache key of its tables."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Text:
    """Exactly this text."""

    text: str


@dataclass(frozen=True)
class Choice:
    """Exactly one of these texts."""

    texts: tuple[str, ...]


@dataclass(frozen=True)
class Marker:
    """A tag such as `</think>`. It is the special token of that name if there is one, and otherwise plain text."""

    text: str


@dataclass(frozen=True)
class Regex:
    """A text that the pattern matches as a whole."""

    pattern: str


@dataclass(frozen=True)
class Json:
    """A JSON document that is valid under a schema."""

    schema: str  # As JSON text, with its keys in the user's order.
    any_whitespace: bool = True  # If false, the document is on one line.
    additional_properties: bool = True  # If false, an object that lists properties has no others.
    without: tuple[str, ...] = ()  # No string holds one of these texts.


@dataclass(frozen=True)
class Tags:
    """An object with one tag for each property, such as `<key=days>3</key>`."""

    values: Json
    name_pattern: str
    before_name: "Expression"
    before_value: "Expression"
    after_value: "Expression"
    separator: "Expression"
    is_trimmed: bool  # Its reader drops whitespace at the ends of a value, so no string has any.


@dataclass(frozen=True)
class FreeText:
    """Any text that holds none of these markers, and no special token."""

    without: tuple[str, ...] = ()


@dataclass(frozen=True)
class Braces:
    """The part between `{` and `}`. Unlike those characters as `Text`, it may be an alternative to a JSON object."""

    part: "Expression"


@dataclass(frozen=True)
class Concat:
    parts: tuple["Expression", ...]


@dataclass(frozen=True)
class Either:
    options: tuple["Expression", ...]


@dataclass(frozen=True)
class Repeat:
    """The part once or more, with the separator in between."""

    part: "Expression"
    separator: "Expression" = Text("")


Expression = Text | Choice | Marker | Regex | Json | Tags | FreeText | Braces | Concat | Either | Repeat
