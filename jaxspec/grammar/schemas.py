"""Reads a JSON Schema, and rewrites its references and combinators as a list of cases."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, NoReturn
from urllib.parse import unquote

import msgspec

from jaxspec.grammar import budget
from jaxspec.grammar.languages import Language
from jaxspec.grammar.patterns import UnsupportedPattern, pattern_language

Type = Literal["object", "array", "string", "number", "integer", "boolean", "null"]
Count = Annotated[int, msgspec.Meta(ge=0)]
Subschema = dict[str, Any] | bool

_UNSUPPORTED = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
    *("extends", "disallow", "divisibleBy"),
)


class Keywords(msgspec.Struct, rename="camel"):
    """The keywords that limit a value. Annotations, and keys that JSON Schema does not define, are skipped."""

    ref: str | None = msgspec.field(default=None, name="$ref")
    all_of: list[Subschema] = []
    any_of: list[Subschema] | None = None
    one_of: list[Subschema] | None = None
    type: Type | list[Type] | None = None
    enum: list[Any] | None = None
    const: Any = msgspec.UNSET

    min_length: Count = 0
    max_length: Count | None = None
    pattern: str | None = None
    format: str | None = None

    minimum: int | float | None = None
    maximum: int | float | None = None
    exclusive_minimum: int | float | bool = False  # Draft 4 has a flag, which applies to `minimum`.
    exclusive_maximum: int | float | bool = False
    multiple_of: Annotated[float, msgspec.Meta(gt=0)] | None = None

    prefix_items: list[Subschema] = []
    items: Subschema | list[Subschema] | None = None  # Older drafts have a list, and `additionalItems` after it.
    additional_items: Subschema | None = None
    min_items: Count = 0
    max_items: Count | None = None
    unique_items: bool = False

    properties: dict[str, Subschema] | None = None
    pattern_properties: dict[str, Subschema] = {}
    additional_properties: Subschema | None = None
    property_names: Subschema | None = None
    required: list[str] = []
    min_properties: Count = 0
    max_properties: Count | None = None


@dataclass(frozen=True)
class Schema:
    """A schema or a part of one. Its path identifies it, which is how recursion is noticed."""

    path: str
    source: Any = field(compare=False)
    base: "Schema | None" = field(default=None, compare=False)  # What `#` means in the schema around this one.

    @cached_property
    def keywords(self) -> Keywords:
        budget.spend(20)
        if isinstance(self.source, bool):
            return Keywords() if self.source else Keywords(type=[])
        try:
            keywords = msgspec.convert(self.source, Keywords)
        except msgspec.ValidationError as error:
            raise ValueError(f"the JSON schema is not valid at {self.path}: {error}") from None
        for keyword in _UNSUPPORTED:
            if keyword in self.source:
                self.refuse(keyword)
        return keywords

    def child(self, *steps: str | int) -> "Schema":
        has_own_id = isinstance(self.source, dict) and str(self.source.get("$id", "#"))[:1] not in "#"
        path, source = self.path, self.source
        for step in steps:
            path, source = f"{path}/{str(step).replace('~', '~0').replace('/', '~1')}", source[step]
        return Schema(path, source, self if has_own_id or self.base is None else self.base)

    def derived(self, label: str, source: Any) -> "Schema":
        """Returns a schema that is not in the user's text, but follows from this one."""
        return Schema(f"{self.path}/{label}", source, self.base)

    def referenced(self, reference: str) -> "Schema":
        target = self.child().base
        assert target is not None
        address, _, pointer = reference.partition("#")
        if address not in ("", str(target.source.get("$id", "")).partition("#")[0]) or pointer[:1] not in "/":
            self.refuse("$ref", f"{reference!r} is not a pointer into this schema, such as '#/$defs/name'")
        try:
            for step in unquote(pointer).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target.child(int(key) if isinstance(target.source, list) else key)
        except (LookupError, TypeError, ValueError):
            self.refuse("$ref", f"there is nothing at {reference!r}")
        return target

    def matching(self, keyword: str, pattern: str, wide: bool) -> Language:
        """Returns the texts in which one of this schema's patterns is found."""
        if (pattern, wide) not in self._languages:
            try:
                self._languages[pattern, wide] = pattern_language(pattern, anywhere=True, wide=wide)
            except UnsupportedPattern as error:
                self.refuse(keyword, str(error))
        return self._languages[pattern, wide]

    def refuse(self, keyword: str, reason: str = "") -> NoReturn:
        message = f"the JSON schema's {keyword!r} at {self.path} cannot be enforced"
        raise ValueError(f"{message}: {reason}" if reason else message) from None

    @cached_property
    def _languages(self) -> dict[tuple[str, bool], Language]:
        return {}


class Case(NamedTuple):
    """One way to satisfy some schemas: satisfy the keywords of all `schemas`, apart from their combinators."""

    schemas: tuple[Schema, ...] = ()
    rivals: tuple[tuple[Schema, Schema], ...] = ()  # Each is a schema with `oneOf`, and a branch that must not match.


def cases(schemas: Iterable[Schema], open_paths: tuple[str, ...] = ()) -> list[Case]:
    """A value satisfies all the schemas if it satisfies one of the returned cases."""
    result = [Case()]
    for schema in schemas:
        result = _both(result, _cases_of(schema, open_paths))
    return result


def _cases_of(schema: Schema, open_paths: tuple[str, ...]) -> list[Case]:
    if schema.path in open_paths:
        schema.refuse("$ref", "the schema refers to itself outside any object or array")
    keywords, open_paths = schema.keywords, (*open_paths, schema.path)
    parts = [] if keywords.ref is None else [schema.referenced(keywords.ref)]
    parts += [schema.child("allOf", index) for index in range(len(keywords.all_of))]
    result = _both(cases(parts, open_paths), [Case((schema,))])
    if keywords.any_of is not None:
        branches = [schema.child("anyOf", index) for index in range(len(keywords.any_of))]
        result = _both(result, [case for branch in branches for case in _cases_of(branch, open_paths)])
    if keywords.one_of is not None:
        result = _both(result, _one_of_cases(schema, len(keywords.one_of), open_paths))
    if keywords.const is not msgspec.UNSET:
        result = _both(result, _literal_cases(schema, "const", [keywords.const]))
    if keywords.enum is not None:
        result = _both(result, _literal_cases(schema, "enum", keywords.enum))
    return result


def _one_of_cases(schema: Schema, count: int, open_paths: tuple[str, ...]) -> list[Case]:
    budget.spend(count**2)
    branches = [schema.child("oneOf", index) for index in range(count)]
    # pydantic needs a tagged union's tag, but does not list it as required if it has a default.
    match schema.source.get("discriminator"):
        case {"propertyName": str(tag)}:
            tagged: tuple[Schema, ...] = (schema.derived("discriminator", {"required": [tag]}),)
        case _:
            tagged = ()
    return [
        Case(case.schemas + tagged, case.rivals + tuple((schema, rival) for rival in branches if rival is not branch))
        for branch in branches
        for case in _cases_of(branch, open_paths)
    ]


def _literal_cases(schema: Schema, keyword: str, values: list[Any]) -> list[Case]:
    """Scalars share one case. An array or an object becomes a schema, so that other keywords can apply to its parts."""
    budget.spend(len(values))
    sources: list[Any] = [{"type": ["string", "number", "boolean", "null"]}]
    for value in values:
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            sources.append({"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)})
        elif isinstance(value, dict):
            properties = {name: {"const": item} for name, item in value.items()}
            closed = {"type": "object", "additionalProperties": False}
            sources.append(closed | {"properties": properties, "required": list(value)})
    return [Case((schema.derived(f"{keyword}[{index}]", source),)) for index, source in enumerate(sources)]


def _both(firsts: list[Case], seconds: list[Case]) -> list[Case]:
    result = []
    for first in firsts:
        for second in seconds:
            result.append(Case(tuple(dict.fromkeys(first.schemas + second.schemas)), first.rivals + second.rivals))
            budget.spend(4 + len(result[-1].schemas) + len(result[-1].rivals))
    return result
