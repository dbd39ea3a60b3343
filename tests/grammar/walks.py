"""A small vocabulary, and ways to read and write texts under a grammar without a model."""

import json

import numpy as np

from jaxspec.grammar.compiler import compile_grammar
from jaxspec.grammar.expressions import Json
from jaxspec.grammar.tables import DEAD, END, Position
from jaxspec.grammar.vocabulary import Vocabulary

# These cross the borders of strings, characters, escapes and brackets.
LONGER_TOKENS = [
    *(b'{"', b'":', b'",', b'"}', b'"}]},', b"}}", b"]]", b"}}}}}", b"[[", b"[[[[[", b'[{"', b"{}", b"[]", b"},{"),
    *(b' "', b'": "', b"\n  ", b'\n  "', b"name", b"ab", b"true", b"null", b"12", b"0.", b"\\n", b"\\u00", b'\\"'),
    *("é".encode(), 'é"'.encode(), "日本".encode(), b"\xe6\x97", b'\xa5"}', b"\xa5\xe6", b"\xf0\x9f", b"</", b"k>{"),
]
TOKENS = [bytes([byte]) for byte in range(256)] + LONGER_TOKENS + [b"", b""]
SPECIAL, PADDING = len(TOKENS) - 2, len(TOKENS) - 1
VOCABULARY = Vocabulary(TOKENS, {"<|special|>": SPECIAL})


def compiled(expression):
    return compile_grammar(expression, VOCABULARY)


def for_schema(schema, **options):
    return compiled(Json(json.dumps(schema), **options))


def can_end(grammar, position):
    return grammar.table[position.state, END] != DEAD


def allows(grammar, text):
    return can_end(grammar, grammar.walk(text.encode() if isinstance(text, str) else text))


def random_tokens(grammar, rng, most=300):
    """Returns a finished output, or None if it grew too long. Every class that a state allows is equally likely."""
    position, tokens = Position(), []
    for _ in range(most):
        if can_end(grammar, position) and rng.random() < 0.3:
            return tokens
        candidates = np.flatnonzero(grammar.table[position.state, grammar.class_of])
        weights = 1 / np.bincount(grammar.class_of[candidates])[grammar.class_of[candidates]]
        ordered = candidates[np.argsort(rng.exponential(size=len(candidates)) / weights)]
        token = next((int(token) for token in ordered if grammar.step(position, token).state != DEAD), None)
        if token is None:
            assert can_end(grammar, position), f"{spelled(tokens)} can neither end nor go on"
            return tokens
        position = grammar.step(position, token)
        tokens.append(token)
    return None


def random_texts(grammar, count, seed=0):
    rng = np.random.default_rng(seed)
    outputs = (random_tokens(grammar, rng) for _ in range(count))
    return [spelled(tokens).decode() for tokens in outputs if tokens is not None]


def spelled(tokens):
    return b"".join(TOKENS[token] for token in tokens)
