"""Translates the fields with which a request asks for structured output into one `StructuredOutputsParams`."""

from collections.abc import Mapping
from typing import Any

from jaxspec import checks
from jaxspec.protocol.fields import GUIDED_FIELDS, STRUCTURE_FIELDS, is_blank
from jaxspec.structured_outputs import StructuredOutputsParams, read_structured_outputs, schema_text


def with_structured_outputs(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options with `structured_outputs` in place of every field of that meaning."""
    others = {name: value for name, value in options.items() if name not in STRUCTURE_FIELDS}
    given = {name: _read(name, options[name]) for name in STRUCTURE_FIELDS if not is_blank(name, options.get(name))}
    restricting = {name: params for name, params in given.items() if params is not None}
    if len(restricting) > 1:
        raise ValueError(f"{' and '.join(restricting)} exclude each other")
    # A request that asks for plain text sets None, which overrides the command's schema.
    return others | {"structured_outputs": next(iter(restricting.values()), None)} if given else others


def _read(name: str, value: Any) -> StructuredOutputsParams | None:
    if name == "structured_outputs":
        return read_structured_outputs(value)
    if name in GUIDED_FIELDS:
        try:
            return StructuredOutputsParams(**{name.removeprefix("guided_"): value})
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    if not isinstance(value, Mapping):
        checks.refuse("response_format", "an object with a type", value)
    kind = checks.choice("response_format.type", value.get("type"), ["text", "json_object", "json_schema"])
    given = [field for field in value if value[field] is not None]
    known = ["type", "json_schema"] if kind == "json_schema" else ["type"]
    checks.known_names(f"a response_format of type {kind!r}", given, known)
    if kind != "json_schema":
        return StructuredOutputsParams(json_object=True) if kind == "json_object" else None
    described = value.get("json_schema")
    if not isinstance(described, Mapping):
        checks.refuse("response_format.json_schema", "an object with a name and a schema", described)
    return StructuredOutputsParams(json=schema_text("response_format.json_schema.schema", described.get("schema")))
