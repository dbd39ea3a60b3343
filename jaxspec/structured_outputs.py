"""The option that restricts an output to a schema, a pattern or a list of texts. Its names are vLLM's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxspec import checks, vllm_options
from jaxspec.grammar.expressions import Choice, Expression, Json, Regex

KINDS = ("json", "regex", "choice", "json_object")
MAX_SOURCE_LENGTH = 1_000_000  # The characters of a schema, a pattern, or all choices together.


@checks.named_options(lambda options: vllm_options.STRUCTURED_OUTPUTS)
@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Takes exactly one of `json`, `regex`, `choice` and `json_object`. See `docs/structured-output.md`."""

    json: Any = None  # A schema as a dict, as JSON text or as a pydantic model. It is kept as JSON text.
    regex: str | None = None
    choice: Sequence[str] | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False

    def __post_init__(self) -> None:
        for flag in ("disable_any_whitespace", "disable_additional_properties"):
            setattr(self, flag, checks.boolean(flag, getattr(self, flag)))
        if self.json_object is not None:
            self.json_object = checks.boolean("json_object", self.json_object) or None
        if len(given := [kind for kind in KINDS if getattr(self, kind) is not None]) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"structured_outputs takes exactly one of {', '.join(KINDS)}, and it has {found}")
        if self.json is not None:
            self.json = schema_text("json", self.json)
        if self.regex is not None:
            _check_length("regex", len(checks.text("regex", self.regex)))
        if self.choice is not None:
            texts = [checks.text("each choice", text) for text in checks.items("choice", self.choice, "strings")]
            self.choice = texts or checks.refuse("choice", "a list of at least one string", texts)
            _check_length("choice", sum(map(len, texts)))


def read_structured_outputs(value: Any) -> StructuredOutputsParams | None:
    """Returns a checked copy. A dict of the fields is accepted too, since that is how a request's JSON has them."""
    fields = vars(value) if isinstance(value, StructuredOutputsParams) else value
    if fields is None or (isinstance(fields, list | tuple | dict) and not fields):
        return None
    if not isinstance(fields, Mapping) or not all(isinstance(name, str) for name in fields):
        checks.refuse("structured_outputs", "a StructuredOutputsParams, or a dict of its fields", value)
    return StructuredOutputsParams(**{name: field for name, field in fields.items() if field is not None})


def expression_of(params: StructuredOutputsParams) -> Expression:
    if params.regex is not None:
        return Regex(params.regex)
    if params.choice is not None:
        return Choice(tuple(params.choice))
    schema = params.json or '{"type": "object"}'
    return Json(schema, not params.disable_any_whitespace, not params.disable_additional_properties)


def schema_text(field: str, schema: Any) -> str:
    """Returns a schema as JSON text in one spelling. The keys keep their order, which the output follows."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(parsed, allow_nan=False) if isinstance(parsed, dict) else None
        json.dumps(parsed, ensure_ascii=False, default=str).encode()  # JSON can escape half a surrogate pair.
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{field} is not valid JSON: {error}") from None
    if text is None:
        checks.refuse(field, "a JSON schema: a dict, its JSON text or a pydantic model class", schema)
    # JSON Schema skips keys that it does not define, so this would allow any JSON.
    if isinstance(parsed.get("schema"), dict) and parsed.keys() <= {"name", "description", "schema", "strict"}:
        raise ValueError(f"{field} is OpenAI's wrapper round a schema; pass only the value of its 'schema'")
    _check_length(field, len(text))
    return text


def _check_length(field: str, length: int) -> None:
    if length > MAX_SOURCE_LENGTH:
        raise ValueError(f"{field} has {length} characters; the limit is {MAX_SOURCE_LENGTH}")
