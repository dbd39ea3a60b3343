"""The device must read a grammar's tables exactly as the host does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.engine.scheduling.grammar_pool import BLOCK_WORDS
from jaxspec.grammar.expressions import Regex
from jaxspec.grammar.tables import DEAD, MAX_DEPTH, Position
from jaxspec.sampling.grammar import STACK_SIZE, Grammars, Layouts, Positions
from tests.grammar.walks import SPECIAL, TOKENS, can_end, compiled, for_schema, random_tokens

TREE = {"properties": {"name": {"type": "string"}, "ab": {"type": "array", "items": {"$ref": "#"}}}, "type": "object"}


def cursor_at(grammar, positions):
    """A row for each position. The grammar does not start at the beginning of the pool, and SPECIAL is the stop id."""
    pool = np.concatenate([np.full(BLOCK_WORDS, 7), *grammar.arrays], axis=None, dtype=np.int32)
    starts = BLOCK_WORDS + np.cumsum([0, *(array.size for array in grammar.arrays[:-1])])
    layouts = Layouts(*(jnp.full(len(positions), value) for value in [*starts, grammar.table.shape[1]]))
    stacks = [[*stack, *[DEAD] * (STACK_SIZE - len(stack))] for _, stack in positions]
    on_device = Positions(jnp.array([state for state, _ in positions]), jnp.array(stacks))
    stop_ids = jnp.array([[SPECIAL, -1]] * len(positions))
    return Grammars(jnp.asarray(pool), layouts, on_device).cursor(jnp.arange(len(positions)), stop_ids, len(TOKENS))


def on_host(cursor):
    rows = zip(
        cursor.positions.state.ravel().tolist(), cursor.positions.stack.reshape(-1, STACK_SIZE).tolist(), strict=True
    )
    return [Position(state, tuple(s for s in stack if s != DEAD) if state != DEAD else ()) for state, stack in rows]


@jax.jit
def allowed_and_next(cursor, tokens):
    return cursor.mask(jnp.zeros((len(tokens), 1, len(TOKENS))))[:, 0] == 0, cursor.after(tokens[:, None])


@pytest.mark.parametrize(
    "make", [lambda: for_schema({}), lambda: for_schema(TREE), lambda: compiled(Regex("(ab|日本)+é?"))]
)
def test_masks_and_moves_equal_the_host_s(make):
    grammar, rng = make(), np.random.default_rng(0)
    outputs = [random_tokens(grammar, rng, most=60) or [] for _ in range(40)]
    outputs += [list(b"[" * (MAX_DEPTH + 1))] * (grammar.walk(b"[[").state != DEAD)
    places = [(grammar.walk(tokens[:i]), tokens[i]) for tokens in outputs for i in range(len(tokens))][-200:]
    positions, tokens = zip(*places, strict=True)

    allowed, after = allowed_and_next(cursor_at(grammar, positions), jnp.array(tokens))
    assert on_host(after) == [grammar.step(*place) for place in places]
    for position, row in zip(positions, allowed.tolist(), strict=True):
        expected = [grammar.step(position, token).state != DEAD for token in range(len(TOKENS))]
        expected[SPECIAL] = can_end(grammar, position)
        assert row == expected


def test_each_draft_has_its_own_stack_and_nothing_is_masked_after_a_forbidden_one():
    grammar, drafts = for_schema({}), list(b"],{x}")
    start = grammar.walk(b"[[1")
    along = cursor_at(grammar, [start]).along(jnp.array([drafts]))
    assert on_host(along) == [grammar.walk([*b"[[1", *drafts[:count]]) for count in range(6)]
    is_unmasked = jnp.isfinite(along.mask(jnp.zeros((1, 6, len(TOKENS))))).all(axis=-1)
    assert is_unmasked.tolist() == [[False] * 4 + [True] * 2]
