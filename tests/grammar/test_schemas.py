import datetime
import enum
import ipaddress
import itertools
import json
import uuid
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import pytest

from jaxspec.grammar.compiler import Compiler, compile_grammar
from jaxspec.grammar.expressions import Choice, Json, Regex
from jaxspec.grammar.tables import DEAD, MAX_DEPTH, NO_HINT, Position
from jaxspec.grammar.vocabulary import Vocabulary
from tests.grammar.walks import TOKENS, VOCABULARY, allows, for_schema, random_texts, random_tokens, spelled

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    value: Annotated[float, pydantic.Field(gt=0, le=1)]


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]


class Sum(pydantic.BaseModel):
    left: "Sum | Product | int"
    plus: bool


class Product(pydantic.BaseModel):
    left: "Sum | Product | int"
    times: None


@pytest.mark.parametrize(
    "annotation",
    [
        *(Branch, Sum | Product, Colour, set[Colour], dict[Colour, bool], tuple[int, str], list[int] | None),
        *(dict[str, Any], datetime.date, datetime.datetime, datetime.time, datetime.timedelta, uuid.UUID),
        *(pydantic.UUID4, ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.AnyUrl),
        *(pydantic.Base64UrlBytes, pydantic.Base64Bytes),
        Annotated[int, pydantic.Field(ge=-15, lt=1000, multiple_of=7)],
        Annotated[str, pydantic.Field(min_length=2, max_length=4, pattern="^[^a]+$")],
    ],
    ids=str,
)
def test_pydantic_accepts_what_its_schema_allows(annotation):
    adapter = pydantic.TypeAdapter(annotation)
    texts = random_texts(for_schema(adapter.json_schema()), 25)
    assert len(texts) >= 5
    for text in texts:
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("schema", "allowed", "blocked"),
    [
        # Lengths count characters.
        ({"minLength": 2, "maxLength": 2}, ['"é😀"', r'"\ud83d\uDE00\n"', r'"\u0041\/"'], ['"é"', r'"\ud83d\ude00"']),
        (STRING, ['""', '"\x7f"'], ['"\n"', r'"\ud83d"', r'"\ude00"', r'"\x41"', '"']),
        # A pattern is unanchored, and applies to the unescaped text.
        ({"pattern": 'a"\n'}, [r'"xa\"\ny"', r'"a\u0022\u000A"'], [r'"a\\\"\\n"']),
        # Whitespace is bounded and optional, and none follows the document.
        ({}, [' {"a":1}', '{\n\t"a": [\n  1,\n  2\n ]\n}', "[1,2]"], ["1 ", "{}\n", "[  1]", "[\n\n1]", "[1,]"]),
        ({}, ["[\n" + " " * 24 + "1]", "9" * 20, "-0.5e-10"], ["[\n" + " " * 25 + "1]", "9" * 21, "01", "1.", "1e999"]),
        # A reader rounds a number to a float, which has to be within the bounds too.
        ({"exclusiveMinimum": 0.1}, ["0.11", "0.10000000000000002"], ["0.1", "0.10000000000000000001", "1e-9"]),
        ({"minimum": 1, "exclusiveMinimum": True, "maximum": 2}, ["2", "2.00", "1.01"], ["1", "1.0", "2.01", "10"]),
        ({"minimum": 0}, ["0", "0.0"], ["-0", "-1"]),
        ({"type": "integer", "minimum": 2**60 + 1}, [str(2**60 + 1)], [str(2**60)]),
        ({"multipleOf": 0.01}, ["0.07", "3", "1.100"], ["0.075"]),
        # Sibling keywords all apply.
        ({"type": "string", "enum": ["a", 1, "bc"], "maxLength": 1}, ['"a"'], ["1", '"bc"']),
        ({"enum": [True, 1.0], "const": 1}, ["1"], ["true"]),
        # A property may have the name of a keyword.
        ({"properties": {"type": INTEGER, "$ref": STRING, "not": {}}}, ['{"type":1,"$ref":""}'], ['{"$ref":1}']),
        # Listed properties close an object unless it says otherwise, and keep their order and types.
        ({"properties": {"b": INTEGER, "a": {}}}, ['{"b":1,"a":1}'], ['{"a":1,"b":1}', '{"c":1}', '{"b":1,"b":1}']),
        ({"properties": {"b": INTEGER}, "additionalProperties": True}, ['{"bb":""}'], ['{"b":""}', r'{"\u0062":""}']),
        ({"type": "object"}, ['{"x":{"y":[null]}}'], ["[]"]),
        ({"items": [INTEGER], "additionalItems": STRING}, ['[1,"a","b"]'], ["[1,2]", '["a"]']),
        ({"items": {"$ref": "#"}}, ["[[[]],[]]"], ["[[]", "[]]", "[1]"]),
        ({"$defs": {"a/b c": INTEGER}, "$ref": "#/$defs/a~1b%20c"}, ["1"], ['""']),
        (
            {"items": {"$id": "inner", "$defs": {"x": STRING}, "$ref": "#/$defs/x"}, "$defs": {"x": {}}},
            ['[""]'],
            ["[1]"],
        ),
        ({"oneOf": [{"type": "integer", "maximum": 0}, {"type": "integer", "minimum": 2}]}, ["0", "2"], ["1"]),
        ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"', '"2024-04-31"']),
        ({"format": "email"}, ['"a.b+c@mail.example"'], ['"a@b"', '"a..b@c.de"']),
    ],
)
def test_what_a_schema_allows(schema, allowed, blocked):
    grammar = for_schema(schema)
    assert [text for text in allowed + blocked if allows(grammar, text)] == allowed


def test_commas_are_right_for_every_subset_of_optional_properties():
    grammar = for_schema({"properties": dict.fromkeys("abcd", INTEGER), "required": ["c"]})
    for size in range(5):
        for names in itertools.combinations("abcd", size):
            text = json.dumps(dict.fromkeys(names, 1))
            assert allows(grammar, text) == ("c" in names)
            assert not allows(grammar, text[:-1] + ",}") and not allows(grammar, "{," + text[1:])


def test_the_options_for_whitespace_and_additional_properties():
    schema = {"properties": {"a": {}}, "additionalProperties": True}
    assert allows(for_schema(schema), '{\n"a": 1, "b": 2}')
    assert allows(for_schema(schema, any_whitespace=False), '{"a": 1, "b": 2}')
    assert not allows(for_schema(schema, any_whitespace=False), '{\n"a": 1}')
    assert not allows(for_schema(schema, additional_properties=False), '{"a": 1, "b": 2}')


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": {"not": STRING}}}, "'not' at #/properties/a cannot be enforced"),
        ({"items": {"if": STRING}}, "'if' at #/items "),
        ({"contains": STRING}, "'contains' at # "),
        ({"items": STRING, "uniqueItems": True}, "'uniqueItems' at # "),
        ({"type": "object", "minProperties": 2}, "'minProperties' at # "),
        ({"format": "semver"}, "'format' at # .*'semver' is not one of"),
        ({"anyOf": [{"pattern": r"\bx"}]}, "'pattern' at #/anyOf/0 .*word boundary"),
        ({"oneOf": [{"type": "number"}, INTEGER]}, "'oneOf' at # .*#/oneOf/1"),
        ({"oneOf": [{"format": "date"}, {"format": "time"}]}, "'oneOf' at # "),
        ({"$ref": "other.json#/a"}, r"'\$ref' at # .*not a pointer into this schema"),
        ({"$ref": "#/$defs/missing"}, r"'\$ref' at # .*nothing at"),
        ({"anyOf": [STRING, {"$ref": "#"}]}, r"'\$ref' at # .*refers to itself"),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no output can satisfy"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no output can satisfy"),
        ({"items": {"minLength": "3"}}, "not valid at #/items: .*minLength"),
        ({"type": "text"}, "not valid at #: .*type"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_keyword_and_path(schema, message):
    with pytest.raises(ValueError, match=message):
        for_schema(schema)


def test_a_token_does_what_its_bytes_do():
    grammar, rng = for_schema({"type": "array", "items": {"anyOf": [{}, {"maxLength": 2}]}}), np.random.default_rng(0)
    too_many_brackets = {b"}}}}}", b"[[[[["}
    positions = {grammar.walk(b'[[{"a":{"a":{"a":{"a":{"a":1'), grammar.walk(b'[{"a":[{"a":"\xe6\x97')}
    for tokens in filter(None, (random_tokens(grammar, rng) for _ in range(20))):
        positions |= set(itertools.accumulate(tokens, grammar.step, initial=Position()))
    for position in positions:
        for token, text in enumerate(TOKENS[256:-2], 256):
            by_bytes = list(itertools.accumulate(text, grammar.step, initial=position))[-1]
            is_cut = text in too_many_brackets and len(by_bytes.stack) != len(position.stack)
            assert grammar.step(position, token) == (Position(DEAD) if is_cut else by_bytes), (position, text)


def test_nesting_has_a_limit():
    grammar = for_schema({})
    assert allows(grammar, "[" * MAX_DEPTH + "]" * MAX_DEPTH)
    assert grammar.walk(b"[" * (MAX_DEPTH + 1)).state == DEAD


def test_a_byte_that_no_token_has_leaves_no_dead_end():
    vocabulary = Vocabulary([b"" if byte == 0xF1 else bytes([byte]) for byte in range(256)], {})
    grammar = compile_grammar(Choice(("a\U00040000", "b")), vocabulary)
    assert grammar.walk(b"a").state == DEAD and allows(grammar, "b")
    with pytest.raises(ValueError, match="no tokens for its characters"):
        compile_grammar(Regex("\U00040000"), vocabulary)


def test_hints_spell_the_keys_and_punctuation():
    grammar = for_schema({"properties": {"name": STRING, "ab": STRING}, "required": ["name", "ab"]})

    def hinted(text, column):
        position, tokens = grammar.walk(text), []
        while (token := grammar.hints[position.state, column]) != NO_HINT:
            position = grammar.step(position, token)
            tokens.append(token)
        return [spelled([token]) for token in tokens]

    assert hinted(b"", column=1) == [b'{"', b"name", b'": "']
    assert hinted(b'{"name": "x"', column=1) == [b",", b' "', b"ab", b'": "']
    # Where whitespace is possible, a hint is only a guess.
    assert hinted(b'{"name": "x"', column=0) == [b","]
    assert hinted(b'{"name": "', column=1) == []


def test_the_compiler_keeps_grammars_and_refusals_by_their_text():
    compiler, texts = Compiler(VOCABULARY), ['{"properties": {"a": {}, "b": {}}}', '{"properties": {"b": {}, "a": {}}}']
    assert compiler.compile(Json(texts[0])) is compiler.compile(Json(texts[0]))
    assert compiler.compile(Json(texts[0])) is not compiler.compile(Json(texts[1]))
    for _ in range(2):
        with pytest.raises(ValueError, match="'not' at #"):
            compiler.compile(Json('{"not": {}}'))


def test_the_long_limit_of_an_http_url_is_narrowed_instead_of_refused():
    grammar = for_schema(pydantic.TypeAdapter(pydantic.HttpUrl).json_schema())
    assert allows(grammar, f'"https://example.com/{"a" * 140}"')
    assert not allows(grammar, f'"https://example.com/{"a" * 2083}"')
