"""Turns a conversation into a prompt, with the Jinja dialect that Hugging Face chat templates are written in."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxspec import checks

_END_MARK = "JAXSPEC_END_OF_FINAL_MESSAGE"


def render_chat(template: str, messages: Any, variables: Mapping[str, Any], *, continue_final_message: bool) -> str:
    conversation = [
        _checked_message(f"messages[{i}]", message)
        for i, message in enumerate(checks.items("messages", messages, "messages"))
    ]
    if not conversation:
        raise ValueError("messages must hold at least one message")
    if not continue_final_message:
        return _render(template, conversation, variables)

    # The space after the mark shows whether the template trims messages.
    conversation[-1]["content"] += f"{_END_MARK} "
    prompt, mark, rest = _render(template, conversation, variables).rpartition(_END_MARK)
    if not mark:
        raise ValueError("continue_final_message is set, but the chat template leaves the final message out")
    return prompt if rest.startswith(" ") else prompt.rstrip()


def _checked_message(field: str, message: Any) -> dict[str, Any]:
    """A copy whose content is one string."""
    if not isinstance(message, Mapping):
        checks.refuse(field, "an object with a role and a content", message)
    if not checks.text(f"{field}.role", message.get("role")):
        checks.refuse(f"{field}.role", "a name such as 'user'", "")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list | tuple):
        content = "\n".join(_part_text(f"{field}.content[{i}]", part) for i, part in enumerate(content))
    return {**message, "content": checks.text(f"{field}.content", content)}


def _part_text(field: str, part: Any) -> str:
    if not isinstance(part, Mapping):
        return checks.text(field, part)
    checks.choice(f"{field}.type", part.get("type"), ["text"])
    return checks.text(f"{field}.text", part.get("text"))


def _render(template: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    try:
        return _compile(template).render({**variables, "messages": messages})
    except Exception as error:  # a template is a program, and can raise anything
        raise ValueError(f"the chat template failed: {' '.join(str(error).split()) or type(error).__name__}") from error


@lru_cache(maxsize=32)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(template, {"raise_exception": _raise_exception, "strftime_now": _strftime_now})


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. In a prompt it only yields its body."""

    tags = {"generation"}  # noqa: RUF012  # as the base class declares it

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    checks.known_names("tojson", options, ["indent", "separators", "sort_keys"])
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
