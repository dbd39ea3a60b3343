"""Adds to an automaton an object that is written as one tag for each property.

A string stands in its tag without quotes or escapes, and any other value is JSON. So the text `12` could be either.
It counts as JSON wherever the property allows that type, and such a text is never written for a string.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

from jaxspec.grammar.constraints import Constraints, Schemas, type_of
from jaxspec.grammar.documents import Documents
from jaxspec.grammar.expressions import Expression, Tags
from jaxspec.grammar.languages import Language
from jaxspec.grammar.nfa import Nfa
from jaxspec.grammar.overlap import check_one_of
from jaxspec.grammar.patterns import UnsupportedPattern, pattern_language
from jaxspec.grammar.schemas import Schema, cases
from jaxspec.grammar.spelling import add_language

PYTHON_LITERALS = {"True": True, "False": False, "None": None}  # Chat templates show earlier calls' values like this.

_NUMERAL = r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?"
# For each type, a pattern that matches at least the texts which are read as one of its values.
_READ_AS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": _NUMERAL,
    "number": _NUMERAL,
    "array": r"\[.*",
    "object": r"\{.*",
}


def property_types(schema: Any, name: str) -> frozenset[str]:
    """The types that an object's schema allows for a property. It is empty if the schema says nothing of it."""
    values = (Constraints(case.schemas).value_of(name) for case in cases([Schema("#", schema)]))
    return frozenset().union(*map(_types_of, filter(None, values)))


class TaggedObjects(Documents):
    def __init__(self, nfa: Nfa, tags: Tags, add_expression: Callable[[int, int, Expression], None]) -> None:
        super().__init__(nfa, tags.values)
        self._tags, self._add_expression = tags, add_expression
        self._schema = json.loads(tags.values.schema)
        self._cases = cases([Schema("#", self._schema)])
        try:
            self._names = pattern_language(tags.name_pattern)
        except UnsupportedPattern as error:
            raise ValueError(f"the pattern of a tag's name cannot be enforced: {error}") from None

    def add_document(self, source: int, target: int) -> None:
        for case in self._cases:
            members = Constraints(case.schemas)
            check_one_of(case, members)
            if "object" in members.types:
                if members.may_be_empty:
                    self.nfa.skip(source, target)
                self.nfa.skip(source, first := self.nfa.state())
                self._add_members(members, first, target, self._add_tag, self._after_separator)

    def _add_tag(self, source: int, name: str | Language, value: Schemas) -> int:
        tags = self._tags
        before_name, after_name, before_value, after_value, target = (self.nfa.state() for _ in range(5))
        self._add_expression(source, before_name, tags.before_name)
        add_language(self.nfa, before_name, after_name, self._writable(name) & self._names)
        self._add_expression(after_name, before_value, tags.before_value)
        if isinstance(name, str):
            types = property_types(self._schema, name)
        else:  # Another case may list this name, with any type.
            types = _types_of(value) if len(self._cases) == 1 else frozenset(_READ_AS)
        self._add_value(before_value, after_value, value, functools.partial(self._add_bare_string, types))
        self._add_expression(after_value, target, tags.after_value)
        return target

    def _add_bare_string(self, types: frozenset[str], source: int, target: int, content: str | Language) -> None:
        misread = [rf"\s*({pattern})\s*" for kind, pattern in _READ_AS.items() if kind in types]
        misread += [r"\s.*|.*\s"] * self._tags.is_trimmed
        excluded = pattern_language(f"(?s){'|'.join(misread) or '(?!)'}", wide=True)
        add_language(self.nfa, source, target, self._writable(content) - excluded)

    def _after_separator(self, source: int) -> int:
        self._add_expression(source, target := self.nfa.state(), self._tags.separator)
        return target


def _types_of(schemas: Schemas) -> frozenset[str]:
    types: set[str] = set()
    for case in cases(schemas):
        value = Constraints(case.schemas)
        types |= value.types if value.scalars is None else value.types & {"array", "object"}
        types.update(map(type_of, value.scalars or ()))
    return frozenset(types)
