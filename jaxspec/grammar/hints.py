"""Finds the token that a model is likely to write in each state. A hint is only a draft, so it may be wrong."""

import numpy as np

from jaxspec.grammar.dfa import Dfa
from jaxspec.grammar.nfa import NUM_BYTES
from jaxspec.grammar.tables import DEAD, NO_HINT
from jaxspec.grammar.vocabulary import Vocabulary

MAX_HINT_BYTES = 20

_SPACE = ord(" ")
_WHITESPACE = list(b" \t\n")


def find_hints(dfa: Dfa, vocabulary: Vocabulary) -> np.ndarray:
    """Returns `Grammar.hints`. A hint is the longest token that spells the start of the text that a state expects."""
    kind_of = dfa.kind_of[:NUM_BYTES]
    allowed = (dfa.goto != DEAD)[kind_of]
    num_allowed, num_whitespace = allowed.sum(axis=0), allowed[_WHITESPACE].sum(axis=0)
    is_forced = (num_allowed == 1) & ~dfa.accepting
    # Whitespace is expected only where nothing else is allowed.
    allowed[_WHITESPACE] &= is_forced
    has_one_byte = is_forced | ((num_allowed - num_whitespace == 1) & ~dfa.accepting)
    only_byte = np.where(has_one_byte, allowed.argmax(axis=0), NO_HINT).tolist()
    likely_spaces, kinds = dfa.likely_spaces.tolist(), kind_of.tolist()

    def hint(state: int) -> int:
        text, stack, token = b"", [], NO_HINT
        while state > 0 and len(text) < MAX_HINT_BYTES:
            byte = _SPACE if likely_spaces[state] and not text.endswith(b" ") else only_byte[state]
            if byte == NO_HINT:
                break
            if pushed := dfa.push.item(kinds[byte], state):
                stack.append(pushed)
            if (state := dfa.goto.item(kinds[byte], state)) < 0 and stack:
                state = dfa.goto.item(-state, stack.pop())
            if state != DEAD:
                text += bytes([byte])
                token = vocabulary.id_of.get(text, token)
        return token

    tokens = np.array([hint(state) for state in range(len(only_byte))], np.int32)
    return np.stack([np.where(is_forced, tokens, NO_HINT), tokens], axis=1)
