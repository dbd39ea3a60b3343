"""Checks a conversation, and converts it from the form of OpenAI's API to the form that chat templates read."""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from jaxspec import checks

Message = dict[str, Any]


def read_messages(messages: Any) -> list[Message]:
    """Returns copies of the messages. Each content is one string, or an object if a tool returned one."""
    listed = checks.items("messages", messages, "messages")
    if not listed:
        raise ValueError("messages must hold at least one message")
    return [_read_message(f"messages[{i}]", message) for i, message in enumerate(listed)]


def developer_as_system(messages: list[Message]) -> list[Message]:
    """Renames the `developer` role, and joins such a message with adjacent system messages.

    Many templates allow only one system message.
    """
    converted = []
    for _, group in groupby(messages, key=lambda message: message["role"] in ("system", "developer")):
        run = list(group)
        if any(message["role"] == "developer" for message in run):
            run = [run[0] | {"role": "system", "content": "\n\n".join(message["content"] for message in run)}]
        converted += run
    return converted


class _JsonObject(dict[str, Any]):
    """An object that turns into JSON text if a template prints it or adds it to a string.

    Most templates expect a tool's arguments and result as objects, but some expect text.
    """

    def __init__(self, fields: Mapping[str, Any], text: str | None = None) -> None:
        super().__init__(fields)
        self._text = text

    def __str__(self) -> str:
        return self._text or json.dumps(self, ensure_ascii=False)

    def __add__(self, other: str) -> str:
        return str(self) + other

    def __radd__(self, other: str) -> str:
        return other + str(self)


def _read_message(field: str, given: Any) -> Message:
    # The OpenAI SDK writes unused fields as null, whereas templates test whether a field is present.
    fields = _read_object(field, given, "an object with a role and a content")
    message = {name: value for name, value in fields.items() if value is not None}
    if not checks.text(f"{field}.role", message.get("role")):
        checks.refuse(f"{field}.role", "a name such as 'user'", "")
    if calls := checks.items(f"{field}.tool_calls", message.pop("tool_calls", []), "tool calls"):
        message["tool_calls"] = [_read_tool_call(f"{field}.tool_calls[{i}]", call) for i, call in enumerate(calls)]
    if calls or message["role"] == "assistant":
        message.setdefault("content", message.get("refusal", ""))
    if (reasoning := message.get("reasoning", message.get("reasoning_content"))) is not None:
        message = {"reasoning": reasoning, "reasoning_content": reasoning} | message  # Templates use either name.
    return message | {"content": _read_content(f"{field}.content", message.get("content"), message["role"])}


def _read_content(field: str, content: Any, role: str) -> str | _JsonObject:
    if isinstance(content, Mapping) and role in ("tool", "ipython"):
        return _JsonObject(content)
    if isinstance(content, list | tuple):
        return "\n".join(_read_part(f"{field}[{i}]", part) for i, part in enumerate(content))
    return checks.text(field, content)


def _read_part(field: str, part: Any) -> str:
    if not isinstance(part, Mapping):
        return checks.text(field, part)
    kind = checks.choice(f"{field}.type", part.get("type"), ["text", "refusal"])
    return checks.text(f"{field}.{kind}", part.get(kind))


def _read_tool_call(field: str, given: Any) -> dict[str, Any]:
    call = _read_object(field, given, "an object")
    if call.get("function") is None:  # transformers also allows the name and the arguments directly in the call.
        return call | {"arguments": _parse_arguments(call["arguments"])} if "arguments" in call else call
    function = _read_object(f"{field}.function", call["function"], "an object with a name and arguments")
    return call | {"function": function | {"arguments": _parse_arguments(function.get("arguments"))}}


def _parse_arguments(arguments: Any) -> Any:
    """Text that is not a JSON object is kept, because a model may have written it in an earlier turn."""
    if arguments is None or arguments == "":
        return _JsonObject({})
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
    return _JsonObject(parsed, arguments) if isinstance(parsed, dict) else arguments


def _read_object(field: str, value: Any, expected: str) -> dict[str, Any]:
    if hasattr(value, "model_dump"):  # Scripts append the SDK's replies, which are pydantic models, to the history.
        value = value.model_dump()
    if not isinstance(value, Mapping):
        checks.refuse(field, expected, value)
    return dict(value)
