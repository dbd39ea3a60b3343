"""Compares the compiler with `jsonschema` on generated schemas, in both directions."""

import json
import random
import tracemalloc

import pytest
from jsonschema import Draft202012Validator

from jaxspec.grammar.expressions import Json
from tests.grammar.walks import allows, compiled, for_schema, random_texts

NAMES = ["a", "ab", "é", "type"]
NUMBERS = [-10, -2.5, -1, 0, 0.1, 0.5, 1, 2, 3, 10, 12.75, 100]
SCALARS = [None, True, False, *NUMBERS, "", "a", "ab", "b1", 'q"\n', "é😀", "abab"]
EXPECTED_REFUSALS = (
    "'oneOf' at",
    "'minProperties' at",
    "'uniqueItems' at",
    "no output can satisfy",
    "refers to itself",
)


def some(rng, **options):
    return {name: value for name, value in options.items() if rng.random() < 0.35}


def random_value(rng, depth=2):
    if depth == 0 or rng.random() < 0.4:
        return rng.choice(SCALARS)
    if rng.random() < 0.4:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {name: random_value(rng, depth - 1) for name in NAMES if rng.random() < 0.4}


def random_schema(rng, depth, exact):
    """With `exact`, every valid document whose names are in the order of NAMES has to be allowed."""

    def part():
        return random_schema(rng, depth - 1, exact)

    kind = rng.choice(["string", "number", "enum", "other"] + ["object", "array", "union"] * 3 * (depth > 0))
    if kind == "string":
        pattern = rng.choice(["b", "^[a-z]+$", r"^\S{2}", "^(?!a)"] if not exact else ["b", "^[a-z]+$", "^(?!a)"])
        schema = {"type": kind, **some(rng, minLength=rng.randrange(3), maxLength=rng.randrange(4), pattern=pattern)}
    elif kind == "number":
        bounds = {key: rng.choice(NUMBERS) for key in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")}
        schema = {"type": rng.choice([kind, "integer"]), **some(rng, **bounds, multipleOf=rng.choice([0.25, 2, 3]))}
    elif kind == "enum":
        values = [random_value(rng, 1) for _ in range(4)]
        schema = {"enum": values, **some(rng, type=["string", "integer", "array"], minimum=1, maxItems=1)}
    elif kind == "other":
        return rng.choice([True, {}, False, {"type": ["null", "boolean"]}, {"$ref": "#"}, {"const": random_value(rng)}])
    elif kind == "array":
        counts = {"minItems": rng.randrange(3), "maxItems": rng.randrange(4)}
        schema = {"type": kind, "items": part(), **some(rng, prefixItems=[part()], **counts)}
        schema |= some(rng, uniqueItems=rng.random() < 0.3)
    elif kind == "object":
        names = NAMES if exact else rng.sample(NAMES, 2)
        schema = {"type": kind, "properties": {name: part() if rng.random() < 0.5 else {} for name in names}}
        schema |= some(rng, required=rng.sample(NAMES, 1), additionalProperties=part(), maxProperties=2)
        schema |= some(rng, patternProperties={"^a": part()}, minProperties=rng.choice([1, 1, 2]))
        schema |= some(rng, propertyNames={"maxLength": 2})
    else:
        return {rng.choice(["anyOf", "anyOf", "oneOf", "allOf"]): [part(), part()]}
    if not exact and rng.random() < 0.2:
        schema.pop("type", None)
    return schema


def compiled_schemas(seed, count, exact):
    rng = random.Random(seed)
    for _ in range(count):
        schema = random_schema(rng, 2, exact)
        try:
            yield schema, for_schema(schema), rng
        except ValueError as error:
            assert any(refusal in str(error) for refusal in EXPECTED_REFUSALS), (schema, error)
            if exact and "no output" in str(error):
                yield schema, None, rng


@pytest.mark.parametrize("seed", range(3))
def test_nothing_invalid_is_allowed(seed):
    num_outputs = 0
    for schema, grammar, rng in compiled_schemas(seed, 40, exact=False):
        allowed = [text for _ in range(60) if allows(grammar, text := json.dumps(random_value(rng)))]
        for text in random_texts(grammar, 6) + allowed:
            assert Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
            num_outputs += 1
    assert num_outputs > 200


@pytest.mark.parametrize("seed", range(3))
def test_valid_documents_are_not_blocked(seed):
    num_valid = 0
    for schema, grammar, rng in compiled_schemas(100 + seed, 40, exact=True):
        if "allOf" in json.dumps(schema) and '"const": {' in json.dumps(schema):
            continue  # A constant object's names come before the other branch's.
        for value in filter(Draft202012Validator(schema).is_valid, [random_value(rng) for _ in range(200)]):
            layout = rng.choice([{}, {"indent": 2}, {"indent": "\t"}, {"separators": ",:"}, {"ensure_ascii": False}])
            assert grammar is not None and allows(grammar, json.dumps(value, **layout)), (schema, value)
            num_valid += 1
    assert num_valid > 300


def test_a_schema_that_is_nested_too_deeply_is_refused():
    with pytest.raises(ValueError, match="the grammar is too large"):
        compiled(Json('{"items": ' * 2000 + "{}" + "}" * 2000))


@pytest.mark.slow
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "maxLength": 10**9},
        {"type": "string", "maxLength": 40_000},
        {"type": "array", "maxItems": 10**9},
        {"type": "array", "minItems": 10**9},
        {"type": "object", "maxProperties": 10**9},
        {"type": "integer", "multipleOf": 999_999_937},
        {"allOf": [{"anyOf": [{"minimum": index}, {"maximum": index}]} for index in range(40)]},
        {"oneOf": [{"const": index} for index in range(5000)]},
        {"patternProperties": {letter: {} for letter in "abcdefghijklmnopqrstuvwxyz"}},
        {"enum": [f"{index**3:x}" * 4 for index in range(30_000)]},
    ],
)
def test_a_schema_that_is_too_large_is_refused_in_bounded_memory(schema):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="the grammar is too large"):
            for_schema(schema)
        assert tracemalloc.get_traced_memory()[1] < 500 * 2**20
    finally:
        tracemalloc.stop()
