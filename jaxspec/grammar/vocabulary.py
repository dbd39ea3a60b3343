"""A model's tokens as bytes, arranged once so that each grammar can read all of them quickly."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxspec.grammar.nfa import symbols_of


class Suffixes(NamedTuple):
    """The distinct endings of tokens that have one length. Each is a byte in front of an ending one byte shorter."""

    first_bytes: np.ndarray
    rests: np.ndarray
    tokens: np.ndarray  # The tokens of exactly this length.
    token_suffixes: np.ndarray  # The ending that is the whole of each such token.


class Vocabulary:
    def __init__(self, tokens: Sequence[bytes], special_ids: Mapping[str, int]) -> None:
        """`tokens` has an entry for each logit. It is empty for a special token, and for an id that is only padding."""
        self.size, self.special_ids = len(tokens), special_ids
        self.id_of = {text: token for token, text in enumerate(tokens) if text}
        lengths = np.array([len(text) for text in tokens])
        all_bytes, ends = np.frombuffer(b"".join(tokens), np.uint8), np.cumsum(lengths)
        self.available_bytes = symbols_of(np.unique(all_bytes).tolist())

        self.suffixes: list[Suffixes] = []  # By length, from one byte up.
        unfinished = np.flatnonzero(lengths)
        suffix_of = np.zeros(len(unfinished), np.int64)
        while len(unfinished):
            length = len(self.suffixes) + 1
            pairs, suffix_of = np.unique(suffix_of * 256 + all_bytes[ends[unfinished] - length], return_inverse=True)
            is_whole = lengths[unfinished] == length
            self.suffixes.append(Suffixes(pairs % 256, pairs // 256, unfinished[is_whole], suffix_of[is_whole]))
            unfinished, suffix_of = unfinished[~is_whole], suffix_of[~is_whole]
