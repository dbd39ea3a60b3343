"""Adds to an automaton the JSON documents that a schema allows."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from jaxspec.grammar.constraints import Constraints, Schemas, type_of
from jaxspec.grammar.expressions import Json
from jaxspec.grammar.languages import Language
from jaxspec.grammar.nfa import Nfa, symbols_of
from jaxspec.grammar.overlap import check_one_of
from jaxspec.grammar.patterns import holding_any
from jaxspec.grammar.schemas import Schema, cases
from jaxspec.grammar.spelling import add_language, add_text

MAX_INDENT = 24  # Unlimited whitespace would let a model pad until `max_tokens`.
MAX_UNIQUE_CHOICES = 8  # `uniqueItems` needs a state for every subset of the choices.
MAX_STATES_WITH_WHOLE_TAGS = 66  # A `maxLength` of 64 has this many.

_QUOTE = symbols_of(b'"')

AddString = Callable[[int, int, str | Language], None]


class Documents:
    """Each `add_` method adds the ways from the state `source` to the state `target`."""

    def __init__(self, nfa: Nfa, options: Json) -> None:
        self.nfa, self.options = nfa, options

    def add_document(self, source: int, target: int) -> None:
        root = Schema("#", json.loads(self.options.schema))
        self._add_value(self._after_gap(source), target, (root,))

    def _add_value(self, source: int, target: int, schemas: Schemas, add_string: AddString | None = None) -> None:
        add_string = add_string or self._add_string
        for case in cases(schemas):
            value = Constraints(case.schemas)
            check_one_of(case, value)
            for kind, add in (("object", self._add_object), ("array", self._add_array)):
                if kind in value.types:
                    self.nfa.call(source, target, (self.options, kind, value), functools.partial(add, value))
            if value.scalars is not None:
                for scalar in value.scalars:
                    (add_string if isinstance(scalar, str) else self._add_scalar)(source, target, scalar)
                continue
            for scalar in (None, True, False):
                if type_of(scalar) in value.types:
                    self._add_scalar(source, target, scalar)
            if "integer" in value.types:
                add_language(self.nfa, source, target, value.numerals)
            if "string" in value.types:
                add_string(source, target, value.strings)

    def _add_scalar(self, source: int, target: int, value: Any) -> None:
        if isinstance(value, str):
            self._add_string(source, target, value)
        else:
            # Older drafts do not count 1.0 as an integer, so a whole number is written without a point.
            is_whole = type_of(value) == "integer"
            add_text(self.nfa, source, target, json.dumps(int(value) if is_whole else value))

    def _add_string(self, source: int, target: int, content: str | Language) -> None:
        self._add_rest_of_string(self.nfa.after(source, b'"'), target, content)

    def _writable(self, content: str | Language) -> Language:
        """Leaves out the strings that hold a forbidden text. Each state is multiplied by those texts' lengths, so in a
        large language their first two characters are forbidden instead."""
        if isinstance(content, str):
            return Language.of_words([] if any(text in content for text in self.options.without) else [content])
        is_large = len(content.accepting) > MAX_STATES_WITH_WHOLE_TAGS
        return content - holding_any(text[:2] if is_large else text for text in self.options.without)

    def _add_rest_of_string(self, source: int, target: int, content: str | Language) -> None:
        end, content = self.nfa.state(), self._writable(content) if self.options.without else content
        if isinstance(content, str):
            add_text(self.nfa, source, end, content, in_json=True)
        else:
            add_language(self.nfa, source, end, content, in_json=True)
        self.nfa.edge(end, _QUOTE, target)

    def _add_array(self, array: Constraints, source: int, target: int) -> None:
        least, most = array.count_range("items")
        opened, closing = self.nfa.after(source, b"["), self._before_closing(b"]", target)
        if least == 0:
            self.nfa.edge(opened, symbols_of(b"]"), target)
        before_item = self._after_gap(opened)
        if (unique := array.first_with("uniqueItems")) and (most is None or most > 1):
            self._add_unique_items(array, unique, before_item, closing)
            return
        # Without a limit, the last of these items repeats.
        num_items = max(least, array.num_prefix_items + 1) if most is None else most
        for count in range(1, num_items + 1):
            after_item = self.nfa.state()
            self._add_value(before_item, after_item, array.item(count - 1))
            if count >= least:
                self.nfa.skip(after_item, closing)
            if count < num_items:
                before_item = self._after_comma(after_item)
            elif most is None:
                self.nfa.skip(self._after_comma(after_item), before_item)

    def _add_unique_items(self, array: Constraints, schema: Schema, source: int, closing: int) -> None:
        choices: dict[tuple, Any] = {}
        for case in cases(array.item(0)):
            item = Constraints(case.schemas)
            check_one_of(case, item)
            choices |= {(type_of(scalar), scalar): scalar for scalar in item.scalars or ()}
            is_listed = item.scalars is not None and item.types.isdisjoint({"object", "array"})
            if array.num_prefix_items or not is_listed or len(choices) > MAX_UNIQUE_CHOICES:
                schema.refuse(
                    "uniqueItems", f"the items must come from an enum of at most {MAX_UNIQUE_CHOICES} scalars"
                )
        least, most = array.count_range("items")
        after: dict[int, int] = defaultdict(self.nfa.state)  # By the set of choices so far, with a bit for each.
        for used in range(1 << len(choices)):
            if used and least <= used.bit_count():
                self.nfa.skip(after[used], closing)
            if most is None or used.bit_count() < most:
                before_item = self._after_comma(after[used]) if used else source
                for index, scalar in enumerate(choices.values()):
                    if not used >> index & 1:
                        self._add_scalar(before_item, after[used | 1 << index], scalar)

    def _add_object(self, members: Constraints, source: int, target: int) -> None:
        nfa = self.nfa
        opened, closing = nfa.after(source, b"{"), self._before_closing(b"}", target)
        if members.may_be_empty:
            nfa.edge(opened, symbols_of(b"}"), target)

        def add_member(in_name: int, name: str | Language, value: Schemas) -> int:
            self._add_rest_of_string(in_name, after_name := nfa.state(), name)
            self._add_value(self._after_colon(after_name), after_value := nfa.state(), value)
            return after_value

        def after_separator(after_value: int) -> int:
            return self._after_name_quote(nfa.after(after_value, b","), likely_space=True)

        self._add_members(members, self._after_name_quote(opened), closing, add_member, after_separator)

    def _add_members(
        self,
        members: Constraints,
        source: int,
        target: int,
        add_member: Callable[[int, str | Language, Schemas], int],
        after_separator: Callable[[int], int],
    ) -> None:
        """Adds one property or more. Both functions take a state, and return the state after what they add.

        Listed properties come in the schema's order, since any order would need a state for every subset.
        """
        nfa, (least, most) = self.nfa, members.count_range("properties")
        is_closed = members.lists_properties and not self.options.additional_properties
        others = [] if is_closed else list(members.other_properties())
        if others and least > len(members.required) + 1 and (schema := members.first_with("minProperties")):
            schema.refuse("minProperties", "a model could repeat a name that the schema does not list")

        names = list(members.names)
        last_required = max((index for index, name in enumerate(names) if name in members.required), default=-1)
        # Properties are counted only as far as a limit needs it.
        highest_count = least if most is None else most
        # Maps a count of properties to the state where the next one starts.
        starts = {0: source}

        def add_property(name: str | Language, value: Schemas, index: int, count: int, comma: Callable) -> None:
            if most is None or count < most:
                new_count, after_value = min(count + 1, highest_count), add_member(starts[count], name, value)
                if index >= last_required and new_count >= least:
                    nfa.skip(after_value, target)
                nfa.skip(after_separator(after_value), comma(new_count))

        for index, name in enumerate(names):
            following: dict[int, int] = defaultdict(nfa.state)
            for count, state in starts.items():
                if name in members.allowed_names:
                    add_property(name, members.value_of(name), index, count, following.__getitem__)
                if name not in members.required:
                    nfa.skip(state, following[count])
            starts = following
        starts = defaultdict(nfa.state, starts)
        for count in range(highest_count + 1 if others else 0):
            for language, value in others:
                add_property(language, value, len(names), count, starts.__getitem__)

    def _after_colon(self, source: int) -> int:
        colon = self.nfa.after(source, b":")
        self.nfa.likely_spaces.add(colon)
        self.nfa.skip(colon, spaced := self.nfa.after(colon, b" "))
        return spaced

    def _after_comma(self, source: int) -> int:
        comma = self.nfa.after(source, b",")
        self.nfa.likely_spaces.add(comma)
        return self._after_gap(comma)

    def _before_closing(self, bracket: bytes, target: int) -> int:
        source = self.nfa.state()
        self.nfa.edge(self._after_gap(source), symbols_of(bracket), target)
        return source

    def _after_gap(self, source: int) -> int:
        """A gap is nothing, a space, or a line break with an indent."""
        target = self.nfa.after(source, b" ")
        self.nfa.skip(source, target)
        if self.options.any_whitespace:
            self.nfa.skip(self._after_line_break(source), target)
        return target

    def _after_name_quote(self, source: int, likely_space: bool = False) -> int:
        """Reads a gap and a quote. The line break is a call, so that all properties share the indent's states."""
        nfa = self.nfa
        nfa.edge(source, _QUOTE, target := nfa.after(source, b' "'))
        if likely_space:
            nfa.likely_spaces.add(source)
        if self.options.any_whitespace:
            nfa.call(
                source, target, "indent", lambda first, last: nfa.edge(self._after_line_break(first), _QUOTE, last)
            )
        return target

    def _after_line_break(self, source: int) -> int:
        state, target = self.nfa.after(source, b"\n"), self.nfa.state()
        for _ in range(MAX_INDENT):
            self.nfa.skip(state, target)
            self.nfa.edge(state, symbols_of(b" \t"), state := self.nfa.state())
            self.nfa.likely_spaces.add(state)
        self.nfa.skip(state, target)
        return target
