"""Reads a `response_template`, the entry of `tokenizer_config.json` that says how a model marks up its replies."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import regex

from jaxspec.replies.delimiters import Delimiter

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class ReasoningFormat:
    open: Delimiter
    close: Delimiter


@dataclass(frozen=True)
class CallFormat:
    """Between `open` and `close` stands an object with the name and the arguments, unless a field says otherwise."""

    open: Delimiter
    close: Delimiter | None
    repeats: bool
    name_key: str = "name"
    arguments_key: str = "arguments"
    is_list: bool = False  # A JSON list of such objects stands there.
    name_group: str | None = None  # This group of `open` holds the name, and only the arguments follow.
    argument_tag: Delimiter | None = None  # Each argument is a match of this, with a key and a value, and not JSON.


@dataclass(frozen=True)
class ResponseTemplate:
    anchor: Delimiter  # A reply starts after its last occurrence in the prompt.
    reasoning: ReasoningFormat | None
    calls: CallFormat | None
    why_no_calls: str  # For the error message, if `calls` is None.


class _Field(msgspec.Struct, forbid_unknown_fields=True):
    open: str | list[str] | None = None
    open_pattern: str | None = None
    close: str | list[str] | None = None
    close_pattern: str | None = None
    content: str = "text"
    content_args: dict[str, Any] = {}
    repeats: bool = False
    join: str | None = None
    optional: bool = True
    transform: Any = None
    transform_each: bool = False


class _Template(msgspec.Struct, forbid_unknown_fields=True):
    fields: dict[str, _Field]
    version: Literal[1] = 1
    defaults: dict[str, Any] = {}
    start_anchor: str | list[str] | None = None
    start_anchor_pattern: str | None = None


def read_template(given: Any) -> ResponseTemplate:
    """Raises ValueError if the template is malformed, or describes a reply that jaxspec cannot split."""
    try:
        template = msgspec.convert(given, _Template)
        anchor = _delimiter(template.start_anchor, template.start_anchor_pattern) or _missing("start_anchor")
        reasoning, calls, why_no_calls = None, None, "the model's response template has no tool_calls"
        for name, field in template.fields.items():
            start, end = _delimiter(field.open, field.open_pattern), _delimiter(field.close, field.close_pattern)
            if name in _REASONING_FIELDS and field.content == "text":
                reasoning = ReasoningFormat(start or _missing(f"{name}.open"), end or _missing(f"{name}.close"))
            elif name == "tool_calls":
                calls = _call_format(field, start or _missing("tool_calls.open"), end)
                described = ", ".join([field.content, *field.content_args])
                why_no_calls = (
                    f"the model's response_template has tool_calls in a form that is not supported: {described}"
                )
            elif name != "content" or start is not None or field.content != "text":
                raise ValueError(f"its field {name!r} is not supported")
    except (ValueError, regex.error, RecursionError) as error:
        raise ValueError(f"the model's response_template cannot be used: {error}") from None
    return ResponseTemplate(anchor, reasoning, calls, why_no_calls)


def _missing(name: str) -> Any:
    raise ValueError(f"it has no {name}")


def _delimiter(literals: str | list[str] | None, pattern: str | None) -> Delimiter | None:
    if pattern:
        return Delimiter.from_pattern(pattern)
    listed = [literals] if isinstance(literals, str) else literals
    return Delimiter.from_literals(*listed) if listed and all(listed) else None


def _call_format(field: _Field, start: Delimiter, end: Delimiter | None) -> CallFormat | None:
    """The template's `transform` shows where the name and the arguments come from."""
    function = field.transform.get("function", field.transform) if isinstance(field.transform, dict) else "{content}"
    if function == "{content}":
        function = {"name": "{content.name}", "arguments": "{content.arguments}"}
    name, arguments = (str(function.get(key)) if isinstance(function, dict) else "" for key in ("name", "arguments"))
    group = name[1:-1] if arguments == "{content}" and name[1:-1] in start.pattern.groupindex else None
    member = r"\{(\w+)\}" if field.transform_each else r"\{content\.(\w+)\}"
    name_key, arguments_key = regex.fullmatch(member, name), regex.fullmatch(member, arguments)
    options = {option: value for option, value in field.content_args.items() if value}

    if field.content == "json" and not options and group:
        return CallFormat(start, end, field.repeats, name_group=group)
    if field.content == "json" and not options and name_key and arguments_key:
        return CallFormat(start, end, field.repeats, name_key[1], arguments_key[1], is_list=field.transform_each)
    if field.content == "xml-inline" and group and end and options.keys() - {"value_parser"} == {"tag_pattern"}:
        tag = Delimiter(str(options["tag_pattern"]))
        if tag.pattern.groupindex.keys() >= {"key", "value"}:
            return CallFormat(start, end, field.repeats, name_group=group, argument_tag=tag)
    return None
