"""Compiles an expression for one vocabulary, and keeps the recent results."""

import reprlib
import threading
from functools import partial

import cachetools

from jaxspec.grammar import budget
from jaxspec.grammar.dfa import determinize
from jaxspec.grammar.documents import Documents
from jaxspec.grammar.expressions import (
    Braces,
    Choice,
    Concat,
    Either,
    Expression,
    FreeText,
    Json,
    Marker,
    Regex,
    Repeat,
    Tags,
    Text,
)
from jaxspec.grammar.hints import find_hints
from jaxspec.grammar.languages import ANY_TEXT
from jaxspec.grammar.nfa import NUM_BYTES, Nfa, symbol_range
from jaxspec.grammar.patterns import UnsupportedPattern, holding_any, pattern_language
from jaxspec.grammar.spelling import add_language, add_text
from jaxspec.grammar.tables import Grammar
from jaxspec.grammar.tags import TaggedObjects
from jaxspec.grammar.token_classes import classify
from jaxspec.grammar.vocabulary import Vocabulary

CACHED_ENTRIES = 1 << 26  # 256 MiB of tables.
_REFUSAL_ENTRIES = 1 << 18  # A refusal counts as this many, since its key holds the schema's text.


class Compiler:
    """Any thread may use it. Refusals are kept too, because every row of a job may bring the same schema."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        cache: cachetools.LRUCache = cachetools.LRUCache(CACHED_ENTRIES, _cached_size)
        self._cached = cachetools.cached(cache, condition=threading.Condition())(self._grammar_or_refusal)

    def compile(self, expression: Expression) -> Grammar:
        if isinstance(result := self._cached(expression), str):
            raise ValueError(result)
        return result

    def _grammar_or_refusal(self, expression: Expression) -> Grammar | str:
        try:
            return compile_grammar(expression, self.vocabulary)
        except ValueError as error:
            return str(error)


def compile_grammar(expression: Expression, vocabulary: Vocabulary) -> Grammar:
    with budget.limited():
        builder = _Builder(vocabulary)
        nfa = builder.nfa
        builder.add(nfa.start, nfa.end, expression)
        nfa.build_bodies()
        num_symbols = NUM_BYTES + len(builder.special_ids)
        if not nfa.trim(vocabulary.available_bytes | symbol_range(NUM_BYTES, num_symbols - 1)):
            reasons = "its rules conflict, it never ends, or the model has no tokens for its characters"
            raise ValueError(f"no output can satisfy the grammar: {reasons}")
        dfa = determinize(nfa, num_symbols)
        return Grammar(*classify(dfa, vocabulary, builder.special_ids), find_hints(dfa, vocabulary))


class _Builder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.nfa, self.vocabulary = Nfa(), vocabulary
        self.special_ids: list[int] = []

    def add(self, source: int, target: int, expression: Expression) -> None:
        nfa = self.nfa
        match expression:
            case Marker(text) if text in self.vocabulary.special_ids:
                if (token := self.vocabulary.special_ids[text]) not in self.special_ids:
                    self.special_ids.append(token)
                nfa.edge(source, 1 << NUM_BYTES + self.special_ids.index(token), target)
            case Text(text) | Marker(text):
                add_text(nfa, source, target, text)
            case Choice(texts):
                for text in texts:
                    add_text(nfa, source, target, text)
            case Regex(pattern):
                try:
                    add_language(nfa, source, target, pattern_language(pattern))
                except UnsupportedPattern as error:
                    raise ValueError(f"the regex {reprlib.repr(pattern)} cannot be enforced: {error}") from None
            case FreeText(markers):
                add_language(nfa, source, target, ANY_TEXT - holding_any(markers))
            case Json():
                Documents(nfa, expression).add_document(source, target)
            case Tags():
                TaggedObjects(nfa, expression, self.add).add_document(source, target)
            case Braces(part):
                nfa.call(source, target, expression, partial(self._add_braces, part))
            case Concat(parts):
                for part in parts:
                    self.add(source, source := nfa.state(), part)
                nfa.skip(source, target)
            case Either(options):
                for option in options:
                    self.add(source, target, option)
            case Repeat(part, separator):
                nfa.skip(source, before := nfa.state())
                self.add(before, after := nfa.state(), part)
                self.add(after, before, separator)
                nfa.skip(after, target)

    def _add_braces(self, part: Expression, first: int, last: int) -> None:
        nfa = self.nfa
        self.add(nfa.after(first, b"{"), before_closing := nfa.state(), part)
        nfa.edge(before_closing, 1 << ord("}"), last)


def _cached_size(result: Grammar | str) -> int:
    return _REFUSAL_ENTRIES if isinstance(result, str) else max(result.size, _REFUSAL_ENTRIES)
