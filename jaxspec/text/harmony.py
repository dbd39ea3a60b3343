"""Fits a conversation to the chat template of OpenAI's harmony format, which gpt-oss uses.

That template silently leaves out every system message but the first, and every call of a message but the first. It also
fails on a tool without a description.
"""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from jaxspec.text.messages import Message, developer_as_system
from jaxspec.text.sandbox import Template


def is_harmony(template: Template) -> bool:
    return any("<|channel|>" in text for text in template.keys_and_literals if isinstance(text, str))


def fit_conversation(conversation: list[Message]) -> list[Message]:
    """Joins all instructions into the first message, and gives each call a message of its own."""
    instructions = [each | {"role": "developer"} for each in conversation if each["role"] in ("system", "developer")]
    others = [each for each in conversation if each["role"] not in ("system", "developer")]
    return [*developer_as_system(instructions), *_with_single_calls(others)]


def with_description(tool: Any) -> Any:
    if isinstance(tool, Mapping) and isinstance(function := tool.get("function"), Mapping):
        return {**tool, "function": {**function, "description": function.get("description") or ""}}
    return tool


def _with_single_calls(messages: list[Message]) -> Iterator[Message]:
    """Each result follows its own call, since the template names a result after the call before it."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = list(takewhile(lambda each: each["role"] == "tool", messages[index:]))
        index += len(results)
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": message["role"], "content": ""}
            # A result without an id belongs to the first call that has none yet.
            own = [i for i, result in enumerate(results) if result.get("tool_call_id") in (None, call.get("id"))]
            if own:
                yield results.pop(own[0])
        yield from results
