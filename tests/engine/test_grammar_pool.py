import random

import numpy as np

from jaxspec.engine.scheduling.grammar_pool import BLOCK_WORDS, NUM_BLOCKS, GrammarPool
from jaxspec.grammar.tables import MAX_PUSHES, MAX_STATES, MAX_TABLE_ENTRIES, Grammar


def grammar_of(blocks):
    return Grammar(np.zeros(blocks * BLOCK_WORDS - 1, np.int8), *[np.zeros(0)] * 3)


def test_a_grammar_in_use_is_on_the_device_and_is_never_overwritten():
    rng, pool, device, held = random.Random(0), GrammarPool(8), [None] * 8, []
    sizes = {grammar_of(size): size for size in (1, 1, 2, 2, 3, 5, 8)}
    for _ in range(2000):
        if held and rng.random() < 0.55:
            pool.release(held.pop(rng.randrange(len(held)))[0])
        elif (first := pool.acquire(grammar := rng.choice(list(sizes)))) is not None:
            held.append((grammar, first))
        else:
            assert held
        for grammar, first in pool.take_unsent():
            device[first : first + sizes[grammar]] = [grammar] * sizes[grammar]
        assert len(device) == 8 and pool.in_use == bool(held)
        assert all(device[first : first + sizes[grammar]] == [grammar] * sizes[grammar] for grammar, first in held)


def test_a_grammar_is_sent_once_while_there_is_room():
    pool, grammar = GrammarPool(2), grammar_of(1)
    for _ in range(3):
        pool.acquire(grammar)
        pool.release(grammar)
    assert pool.take_unsent() == [(grammar, 0)]


def test_the_largest_grammar_fits_in_the_pool():
    assert (1 << 20) + MAX_TABLE_ENTRIES + MAX_STATES * (MAX_PUSHES + 2) <= NUM_BLOCKS * BLOCK_WORDS
