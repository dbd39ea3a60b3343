"""An image's place in a prompt, and the rotary positions that follow from it (M-RoPE).

A token's position counts the tokens before it, and gives its place in the cache. RoPE alone uses a *shifted* position,
which has three axes: time, row and column. Text has the same shift on all three.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class PlacedImage:
    start: int  # the position of its first token
    rows: int  # of tokens
    columns: int
    patches: np.ndarray  # [patches, 3, side, side] bytes, ordered by token, and row by row within a token
    digest: bytes  # a hash of the pixels and their shape

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


def shift_after(images: Sequence[PlacedImage]) -> int:
    """The shift of the text after these images. For RoPE, an image is only as long as its longer side."""
    return sum(max(image.rows, image.columns) - image.rows * image.columns for image in images)


def rope_shifts(images: Sequence[PlacedImage], start: int, end: int) -> np.ndarray:
    """The three shifts of each token from position `start` up to `end`."""
    positions, shifts = np.arange(start, end), np.zeros((end - start, 3), np.int32)
    for image in images:
        inside = (image.start <= positions) & (positions < image.end)
        within = positions[inside] - image.start
        shifts[inside] += np.stack([0 * within, *np.divmod(within, image.columns)], axis=1) - within[:, None]
        shifts[positions >= image.end] += shift_after([image])
    return shifts
