"""Groups a vocabulary's tokens by what they do in an automaton.

The effect of a text is a column of `Grammar.table`: its entry for every state. Tokens are read from their last byte to
their first, and equal effects are computed once. So the work grows with the number of effects, not of tokens.
"""

from collections.abc import Sequence

import numpy as np

from jaxspec.grammar import budget
from jaxspec.grammar.dfa import Dfa
from jaxspec.grammar.nfa import NUM_BYTES
from jaxspec.grammar.tables import DEAD, END, MAX_CLASSES, MAX_PUSHES, MAX_STATES, MAX_TABLE_ENTRIES, STATE_BITS
from jaxspec.grammar.vocabulary import Vocabulary

MAX_EFFECT_ENTRIES = 2 * MAX_TABLE_ENTRIES  # The endings of tokens have more effects than the tokens do.
MAX_EFFECTS = 4 * MAX_CLASSES
MAX_PUSH_LISTS = 1 << 31 - STATE_BITS

_EMPTY_TEXT = END + 1  # The effect of reading nothing.
_UNKNOWN = -1


def classify(dfa: Dfa, vocabulary: Vocabulary, special_ids: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the `class_of`, `table` and `pushes` of a `Grammar`. `special_ids` are the symbols after the bytes."""
    effects, effect_of = _Effects(dfa), np.full(vocabulary.size, DEAD, np.int32)
    of_suffixes = np.array([_EMPTY_TEXT])
    for suffixes in vocabulary.suffixes:
        of_suffixes = effects.prepend(dfa.kind_of[suffixes.first_bytes], of_suffixes[suffixes.rests])
        effect_of[suffixes.tokens] = of_suffixes[suffixes.token_suffixes]
    effect_of[list(special_ids)] = effects.prepend(dfa.kind_of[NUM_BYTES:], np.full(len(special_ids), _EMPTY_TEXT))

    # The classes are the effects of whole tokens, and those that follow their pops.
    is_class = np.zeros(effects.count, bool)
    new = np.append(effect_of, [DEAD, END])
    while len(new):
        was_class = is_class.copy()
        is_class[new] = True
        entries = effects.rows[np.flatnonzero(is_class & ~was_class)]
        new = -entries[entries < 0]
    num_classes, num_states = int(is_class.sum()), len(dfa.accepting)
    if num_classes > MAX_CLASSES:
        budget.refuse_size(f"it tells more than {MAX_CLASSES:,} classes of tokens apart")
    if num_classes * num_states > MAX_TABLE_ENTRIES:
        budget.refuse_size(f"its table has more than {MAX_TABLE_ENTRIES:,} entries")
    class_number = np.cumsum(is_class, dtype=np.int32) - 1
    table = np.ascontiguousarray(effects.rows[np.flatnonzero(is_class)].T)
    table[table < 0] = -class_number[-table[table < 0]]
    pushes = [(*states, *[DEAD] * (MAX_PUSHES - len(states))) for states in effects.push_lists]
    return class_number[effect_of], table, np.array(pushes, np.int32)


class _Effects:
    def __init__(self, dfa: Dfa) -> None:
        self.dfa, (num_kinds, num_states) = dfa, dfa.goto.shape
        capacity = min(MAX_EFFECTS, MAX_EFFECT_ENTRIES // num_states)
        self.rows = np.empty((capacity, num_states), np.int32)  # The system provides memory only as rows are written.
        self.prepended = np.empty((capacity, num_kinds), np.int32)  # The effect of a symbol in front of each effect.
        self.count = 0
        self.numbers: dict[bytes, int] = {}
        self.push_lists: list[tuple[int, ...]] = [()]
        self.list_numbers: dict[tuple[int, int], int] = {}
        states = np.arange(num_states, dtype=np.int32)
        self._number(np.zeros_like(states))
        self.prepended[DEAD] = DEAD
        self._append(states * dfa.accepting)
        self._append(states)

    def prepend(self, kinds: np.ndarray, rests: np.ndarray) -> np.ndarray:
        """Returns the effect of each symbol in front of the text that has each effect in `rests`."""
        pairs = rests * self.prepended.shape[1] + kinds
        known = self.prepended.reshape(-1)
        is_missing = np.zeros(self.count * self.prepended.shape[1], bool)
        is_missing[pairs[known[pairs] == _UNKNOWN]] = True
        missing_rests, missing_kinds = np.divmod(np.flatnonzero(is_missing), self.prepended.shape[1])
        for kind in np.unique(missing_kinds):
            self._compute(kind, missing_rests[missing_kinds == kind])
        return known[pairs]

    def _compute(self, kind: int, rests: np.ndarray) -> None:
        goto, push = self.dfa.goto[kind], self.dfa.push[kind]
        budget.spend(len(rests) * (2 + len(goto) // 400))
        effects = self.rows[rests].take(np.maximum(goto, DEAD), axis=1)
        for return_kind in -np.unique(goto[goto < 0]):
            effects[:, goto == -return_kind] = -self.prepend(np.full(len(rests), return_kind), rests)[:, None]
        if len(pushing := np.flatnonzero(push)):
            effects[:, pushing] = self._after_push(push[pushing], effects[:, pushing])
        self.prepended[rests, kind] = [self._number(effect) for effect in effects]

    def _after_push(self, pushed: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Puts a push in front of each entry. If the entry starts with a pop, the two cancel."""
        result = self.rows[np.maximum(-entries, DEAD), pushed]
        rows, columns = np.nonzero(entries > 0)
        lists, states = np.divmod(entries[rows, columns], MAX_STATES)
        pairs, pair_of = np.unique(lists * MAX_STATES + pushed[columns], return_inverse=True)
        budget.spend(len(pairs) // 2 + len(rows) // 16)
        longer = np.array([self._push_list(*divmod(pair, MAX_STATES)) for pair in pairs.tolist()], np.int32)[pair_of]
        result[rows, columns] = np.where(longer > 0, states | longer << STATE_BITS, DEAD)
        return result

    def _push_list(self, inner: int, outer_state: int) -> int:
        """Returns the number of the list that pushes a state and then another list, or 0 if that is too long."""
        if len(self.push_lists[inner]) == MAX_PUSHES:
            return 0
        if (inner, outer_state) not in self.list_numbers:
            if len(self.push_lists) == MAX_PUSH_LISTS:
                budget.refuse_size(f"it has more than {MAX_PUSH_LISTS:,} ways to open a value or a character")
            self.list_numbers[inner, outer_state] = len(self.push_lists)
            self.push_lists.append((*self.push_lists[inner], outer_state))
        return self.list_numbers[inner, outer_state]

    def _number(self, effect: np.ndarray) -> int:
        if (number := self.numbers.setdefault(effect.tobytes(), self.count)) == self.count:
            self._append(effect)
        return number

    def _append(self, effect: np.ndarray) -> None:
        if self.count == len(self.rows):
            budget.refuse_size(f"its table has more than {MAX_TABLE_ENTRIES:,} entries or {MAX_CLASSES:,} classes")
        self.rows[self.count], self.prepended[self.count] = effect, _UNKNOWN
        self.count += 1
