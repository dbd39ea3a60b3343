"""What all the keywords of one case say, together, about a value of each type."""

import functools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import msgspec

from jaxspec.grammar import budget
from jaxspec.grammar.formats import FORMATS, MAX_COUNTED_URI, URI_FORMATS, format_language
from jaxspec.grammar.languages import ANY_TEXT, Language
from jaxspec.grammar.numerals import Bound, as_written, numerals
from jaxspec.grammar.schemas import Schema, cases

Schemas = tuple[Schema, ...]  # A value has to satisfy all of them.

_KEYWORDS_BY_TYPE = {
    "object": ("properties", "patternProperties", "additionalProperties", "required", "propertyNames"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ALL_TYPES = frozenset({*_KEYWORDS_BY_TYPE, "integer", "boolean", "null"})


@dataclass(frozen=True)
class Constraints:
    """By default it describes the values to write, which every validator accepts.

    If `wide`, it describes all that any validator might accept, which is what a branch of `oneOf` has to avoid.
    """

    schemas: Schemas
    wide: bool = False

    @cached_property
    def types(self) -> frozenset[str]:
        """It includes "integer" whenever it includes "number"."""
        stated = [[each] if isinstance(each, str) else each for each in self._values("type")]
        if not stated and not self.wide:  # Whoever lists properties without a type expects an object.
            given = {key for schema in self.schemas if isinstance(schema.source, dict) for key in schema.source}
            stated = [[name for name, keys in _KEYWORDS_BY_TYPE.items() if given.intersection(keys)] or _ALL_TYPES]
        return _ALL_TYPES.intersection(*({*each, "integer"} if "number" in each else each for each in stated))

    @cached_property
    def scalars(self) -> list[Any] | None:
        """The valid scalars, if `enum` or `const` lists them."""
        lists = self._values("enum") + [[each] for each in self._values("const", unset=msgspec.UNSET)]
        if not lists:
            return None
        budget.spend(sum(map(len, lists)))
        # Python's True equals 1, and JSON's does not.
        typed = [{(type_of(x), x): x for x in each if not isinstance(x, list | dict)} for each in lists]
        return [x for key, x in typed[0].items() if all(key in each for each in typed) and self.allows_scalar(x)]

    def allows_scalar(self, value: Any) -> bool:
        """Checks every keyword except `enum` and `const`."""
        kind = type_of(value)
        if kind not in self.types:
            return False
        if kind == "string":
            return self._fits("length", len(value)) and all(value in language for language in self._text_languages)
        if kind in ("integer", "number"):
            lows, highs = self.bounds
            return (
                all(value > low or (value == low and not is_exclusive) for low, is_exclusive in lows)
                and all(value < high or (value == high and not is_exclusive) for high, is_exclusive in highs)
                and all(as_written(value) % factor == 0 for factor in self._factors)
            )
        return True

    def count_range(self, of: str) -> tuple[int, int | None]:
        """Returns the least and the most of "length", "items" or "properties"."""
        return max(self._values(f"min_{of}"), default=0), min(self._values(f"max_{of}"), default=None)

    @cached_property
    def strings(self) -> Language:
        if self.scalars is not None:
            return Language.of_words(value for value in self.scalars if isinstance(value, str))
        if "string" not in self.types:
            return Language.of_words([])
        least, most = self.count_range("length")
        if most is not None and not self.wide and not URI_FORMATS.isdisjoint(self._values("format")):
            most = min(most, max(least, MAX_COUNTED_URI))
        return functools.reduce(operator.and_, self._text_languages, Language.of_lengths(least, most))

    @cached_property
    def numerals(self) -> Language:
        return numerals(*self.bounds, self._factors, integers_only="number" not in self.types)

    @cached_property
    def bounds(self) -> tuple[list[Bound], list[Bound]]:
        lows: list[Bound] = []
        highs: list[Bound] = []
        for each in (schema.keywords for schema in self.schemas):
            lows += _bounds(each.minimum, each.exclusive_minimum)
            highs += _bounds(each.maximum, each.exclusive_maximum)
        return lows, highs

    @cached_property
    def num_prefix_items(self) -> int:
        """From this index on, all items have the same schemas."""
        lists = self._values("prefix_items") + [each for each in self._values("items") if isinstance(each, list)]
        return max(map(len, lists), default=0)

    def item(self, index: int) -> Schemas:
        found = []
        for schema in self.schemas:
            keywords = schema.keywords
            if index < len(keywords.prefix_items):
                found.append(schema.child("prefixItems", index))
            elif not isinstance(keywords.items, list):
                found += [] if keywords.items is None else [schema.child("items")]
            elif index < len(keywords.items):
                found.append(schema.child("items", index))
            elif keywords.additional_items is not None:
                found.append(schema.child("additionalItems"))
        return tuple(found)

    @cached_property
    def required(self) -> dict[str, None]:
        return {name: None for names in self._values("required") for name in names}

    @cached_property
    def names(self) -> dict[str, None]:
        """The properties that the schemas list or require, in their order."""
        return {name: None for names in self._values("properties") for name in names} | self.required

    def value_of(self, name: str) -> Schemas:
        found = []
        for schema in self.schemas:
            is_covered = name in (schema.keywords.properties or ())
            if is_covered:
                found.append(schema.child("properties", name))
            for pattern in schema.keywords.pattern_properties:
                if name in schema.matching("patternProperties", pattern, not self.wide):
                    found.append(schema.child("patternProperties", pattern))
                is_covered |= name in schema.matching("patternProperties", pattern, self.wide)
            if not is_covered and schema.keywords.additional_properties is not None:
                found.append(schema.child("additionalProperties"))
        return tuple(found)

    @cached_property
    def allowed_names(self) -> Language:
        schemas = [each.child("propertyNames") for each in self.schemas if each.keywords.property_names is not None]
        forbidden = ANY_TEXT
        for case in cases(schemas):
            for schema, _ in case.rivals:
                schema.refuse("oneOf", "it is inside propertyNames")
            forbidden -= Constraints(case.schemas).strings
        return ANY_TEXT - forbidden

    @property
    def may_be_empty(self) -> bool:
        """Whether an object may have no properties."""
        return self.count_range("properties")[0] == 0 and not self.required

    @property
    def lists_properties(self) -> bool:
        return bool(self._values("properties"))

    def other_properties(self) -> Iterator[tuple[Language, Schemas]]:
        """Yields groups of names that are not in `names`, each with the schemas of its values."""
        stated = self._values("additional_properties")
        is_open = bool(stated) or not (self.lists_properties or any(self._values("pattern_properties")))
        if not any(self._values("pattern_properties")) and (not is_open or False in stated):
            return
        # Each group has its names, the patterns that they match, and the schemas that those patterns belong to.
        groups: list[tuple[Language, Schemas, Schemas]] = [(self.allowed_names - Language.of_words(self.names), (), ())]
        for schema in self.schemas:
            for pattern in schema.keywords.pattern_properties:
                narrow, wide = (schema.matching("patternProperties", pattern, wide) for wide in (False, True))
                value = schema.child("patternProperties", pattern)
                split = [(names & narrow, (*values, value), (*owners, schema)) for names, values, owners in groups]
                split += [(names - wide, values, owners) for names, values, owners in groups]
                groups = [group for group in split if group[0]]
        for names, values, owners in groups:
            others = [s for s in self.schemas if s not in owners and s.keywords.additional_properties is not None]
            if values or is_open:
                yield names, values + tuple(schema.child("additionalProperties") for schema in others)

    def first_with(self, keyword: str) -> Schema | None:
        return next((each for each in self.schemas if isinstance(each.source, dict) and each.source.get(keyword)), None)

    def _values(self, field: str, unset: Any = None) -> list[Any]:
        budget.spend(1 + len(self.schemas) // 4)
        return [value for schema in self.schemas if (value := getattr(schema.keywords, field)) is not unset]

    def _fits(self, of: str, count: int) -> bool:
        least, most = self.count_range(of)
        return least <= count and (most is None or count <= most)

    @cached_property
    def _factors(self) -> list[Fraction]:
        return list(map(as_written, self._values("multiple_of")))

    @cached_property
    def _text_languages(self) -> list[Language]:
        languages = []
        for schema in self.schemas:
            if (pattern := schema.keywords.pattern) is not None:
                languages.append(schema.matching("pattern", pattern, self.wide))
            if (name := schema.keywords.format) is not None and not self.wide:  # A validator need not check formats.
                if name not in FORMATS:
                    schema.refuse("format", f"{name!r} is not one of {', '.join(FORMATS)}")
                languages.append(format_language(name))
        return languages


def type_of(scalar: Any) -> str:
    if scalar is None or isinstance(scalar, bool | str):
        return "null" if scalar is None else "boolean" if isinstance(scalar, bool) else "string"
    return "integer" if scalar == int(scalar) else "number"


def _bounds(inclusive: int | float | None, exclusive: int | float | bool) -> Iterable[Bound]:
    if inclusive is not None:
        yield Bound(inclusive, exclusive is True)
    if not isinstance(exclusive, bool):
        yield Bound(exclusive, True)
