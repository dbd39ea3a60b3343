"""Reads the tool calls that follow an opening delimiter."""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import regex

from jaxspec.grammar import budget
from jaxspec.grammar.constraints import type_of
from jaxspec.grammar.tags import PYTHON_LITERALS, property_types
from jaxspec.replies.scanner import Scanner, Sink, Waits
from jaxspec.replies.template import CallFormat
from jaxspec.replies.tools import Tool


class CallReader:
    """`start_call` takes a tool's name, and returns the sink for the text of its arguments.

    A call starts as soon as it is known to name an offered tool, so that its arguments can be streamed.
    """

    def __init__(
        self, scanner: Scanner, form: CallFormat, tools: Mapping[str, Tool], start_call: Callable[[str], Sink]
    ) -> None:
        self._scanner, self._form, self._tools, self._start_call = scanner, form, tools, start_call

    def read(self, opening: regex.Match[str]) -> Waits[bool]:
        """Returns whether there was a call. If not, the scanner may have moved anyway."""
        form, scanner = self._form, self._scanner
        if form.name_group is not None:
            is_call = yield from self._read_after_name(opening[form.name_group])
        else:
            is_call = yield from self._read_list() if form.is_list else self._read_object()
        if is_call and form.close is not None and form.argument_tag is None:
            yield from scanner.accept(form.close)
        return is_call

    def _read_list(self) -> Waits[bool]:
        scanner = self._scanner
        if not (yield from scanner.accept_character("[")) or not (yield from self._read_object()):
            return False
        while (yield from scanner.accept_character(",")):
            start = scanner.position
            if not (yield from self._read_object()):
                scanner.position = start  # What is not a call stays in the content.
                return True
        yield from scanner.accept_character("]")
        return True

    def _read_object(self) -> Waits[bool]:
        scanner, form = self._scanner, self._form
        if not (yield from scanner.accept_character("{")):
            return False
        members: dict[str, str] = {}
        has_started = False
        while isinstance(key := _parse((yield from self._read_value())), str):
            if not (yield from scanner.accept_character(":")):
                break
            yield from scanner.skip_whitespace()
            name = self._offered_name(members)
            if name and key == form.arguments_key and not has_started and (yield from scanner.peek()) == "{":
                has_started = True
                yield from scanner.read_json(self._start_call(name))
            else:
                members[key] = yield from self._read_value()
            if not (yield from scanner.accept_character(",")):
                break

        is_closed = yield from scanner.accept_character("}")
        if has_started or not is_closed or not (name := self._offered_name(members)):
            return has_started
        # The arguments came before the name, or inside a string. A name alone is a call only after a tag.
        is_name_alone = len(members) == 1 and not form.open.can_be_empty
        arguments = members.get(form.arguments_key, "{}" if is_name_alone else "")
        arguments = quoted if isinstance(quoted := _parse(arguments), str) else arguments
        if not isinstance(_parse(arguments), dict):
            return False
        self._start_call(name)(arguments)
        return True

    def _read_after_name(self, name: str) -> Waits[bool]:
        scanner, form = self._scanner, self._form
        if name not in self._tools:
            return False
        if form.argument_tag is None:
            yield from scanner.skip_whitespace()
            if is_object := (yield from scanner.peek()) == "{":
                yield from scanner.read_json(self._start_call(name))
            return is_object

        assert form.close is not None
        pieces: list[str] = []
        if not (yield from scanner.read_until(form.close, pieces.append)):
            return False
        body, position, arguments = "".join(pieces), 0, {}
        while (tag := form.argument_tag.find(body, position, anywhere=True)) and tag.end() > position:
            arguments[tag["key"]], position = _typed(tag["value"] or "", tag["key"], self._tools[name]), tag.end()
        self._start_call(name)(json.dumps(arguments, ensure_ascii=False))
        return True

    def _read_value(self) -> Waits[str]:
        pieces: list[str] = []
        yield from self._scanner.skip_whitespace()
        yield from self._scanner.read_json(pieces.append)
        return "".join(pieces)

    def _offered_name(self, members: Mapping[str, str]) -> str | None:
        name = _parse(members.get(self._form.name_key, ""))
        return name if isinstance(name, str) and name in self._tools else None


def _parse(text: str) -> Any:
    """Returns the value of a JSON text, or `...` if it is not one."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # Python also reads NaN and lone surrogates.
    except (ValueError, RecursionError):
        return ...
    return value


def _typed(text: str, key: str, tool: Tool) -> Any:
    """A tag holds only text. It is read as JSON if that gives a type which the tool's schema allows there."""
    value = PYTHON_LITERALS.get(text.strip(), _parse(text))
    if value is ... or isinstance(value, str):
        return text
    kind = "object" if isinstance(value, dict) else "array" if isinstance(value, list) else type_of(value)
    types = _allowed_types(tool.parameters, key)
    return value if kind in types or (types and "string" not in types) else text


def _allowed_types(schema: Any, key: str) -> Collection[str]:
    with suppress(ValueError), budget.limited():
        return property_types(schema, key)
    # A tool that is not enforced may have a schema that no grammar could follow.
    with suppress(ValueError, LookupError, TypeError):
        return property_types({"properties": {key: {"type": schema["properties"][key]["type"]}}}, key)
    return ()
