"""The target's answers, packed into rows of one width so that one compiled program handles them all."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Answer(NamedTuple):
    prompt_token_ids: list[int]
    token_ids: list[int]
    max_tokens: int

    @property
    def length(self) -> int:
        return len(self.prompt_token_ids) + len(self.token_ids)


class Examples(NamedTuple):
    """Each field is `[rows, width]`. An anchor is a token that a round can start from, so its `remaining` is not 0."""

    tokens: Any
    positions: Any  # The position within the token's own sequence.
    remaining: Any  # How many tokens of the answer follow. It is 0 in prompts and padding.
    max_drafts: Any  # How many drafts the length limit leaves room for.

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(*(field[rows] for field in self))


def pack(answers: Sequence[Answer], width: int) -> Examples:
    """Places the longest answers first, each in the fullest row that has room for it."""
    gaps: list[tuple[int, int]] = []  # Each row's free space and its index, in sorted order.
    places = []
    for answer in sorted(answers, key=lambda answer: -answer.length):
        found = bisect_left(gaps, (answer.length, 0))
        free, row = gaps.pop(found) if found < len(gaps) else (width, len(gaps))
        insort(gaps, (free - answer.length, row))
        places.append((answer, row, width - free))

    examples = Examples(*np.zeros((4, len(gaps), width), np.int32))
    for answer, row, start in places:
        count, end = len(answer.token_ids), start + answer.length
        examples.tokens[row, start:end] = answer.prompt_token_ids + answer.token_ids
        examples.positions[row, start:end] = np.arange(answer.length)
        examples.remaining[row, end - count : end] = np.arange(count)[::-1]
        examples.max_drafts[row, end - count : end] = np.maximum(answer.max_tokens - 2 - np.arange(count), 0)
    return examples


def random_anchors(examples: Examples, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `count` anchors of each row. A row with too few is padded with columns that add nothing to the loss."""
    order = np.argsort(rng.random(examples.remaining.shape) + (examples.remaining == 0), axis=1)
    return order[:, :count].astype(np.int32)
