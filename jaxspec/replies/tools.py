"""Reads the tools that a request offers, and what it demands of their use. The names are OpenAI's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxspec import checks

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's name.
_CHOICES = "'none', 'auto', 'required' or {'type': 'function', 'function': {'name': ...}}"


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Any  # The JSON schema of its arguments, or None if it takes none.
    is_strict: bool


@dataclass(frozen=True)
class ToolUse:
    tools: Mapping[str, Tool]  # Those that the reply may call, by name.
    is_required: bool = False
    allows_many: bool = True
    is_explicit: bool = False  # Whether the request has a `tool_choice`, and so relies on the calls being read.

    @property
    def needs_grammar(self) -> bool:
        return self.is_required or not self.allows_many or any(tool.is_strict for tool in self.tools.values())


def read_tool_use(tools: Any, tool_choice: Any = None, parallel_tool_calls: Any = None) -> ToolUse | None:
    """Returns None if the reply is to call no tool."""
    named = _function_of(tool_choice).get("name")
    if not isinstance(named, str) and tool_choice not in (None, "none", "auto", "required"):
        checks.refuse("tool_choice", _CHOICES, tool_choice)
    if tool_choice == "none":
        return None

    offered: dict[str, Tool] = {}
    for index, given in enumerate(() if tools is None else checks.items("tools", tools, "JSON schemas")):
        function = _function_of(given)
        name = function.get("name")
        if isinstance(name, str) and name not in offered:
            offered[name] = _read_tool(f"tools[{index}]", name, {**given, **function})
        elif tool_choice is not None:  # Otherwise the entry is left to the chat template, which may know other forms.
            checks.refuse(f"tools[{index}]", "a function with a name of its own", given)

    if named is not None:
        if named not in offered:
            raise ValueError(f"tool_choice names {named!r}, which is not among the tools")
        return ToolUse({named: offered[named]}, is_required=True, allows_many=False, is_explicit=True)
    if tool_choice == "required" and not offered:
        raise ValueError("tool_choice is 'required', but there are no tools")
    if not offered:
        return None
    allows_many = parallel_tool_calls is None or checks.boolean("parallel_tool_calls", parallel_tool_calls)
    return ToolUse(offered, tool_choice == "required", allows_many, is_explicit=tool_choice is not None)


def _read_tool(field: str, name: str, fields: Mapping[str, Any]) -> Tool:
    parameters = next((fields[key] for key in _SCHEMA_KEYS if fields.get(key) is not None), None)
    is_strict = fields.get("strict") is not None and checks.boolean(f"{field}.strict", fields["strict"])
    return Tool(name, parameters, is_strict)


def _function_of(given: Any) -> Mapping[str, Any]:
    """OpenAI wraps a function's fields in `function`. transformers also takes them unwrapped."""
    function = given.get("function", given) if isinstance(given, Mapping) else None
    return function if isinstance(function, Mapping) else {}
