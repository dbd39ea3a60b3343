"""Small arrays cross between host and device as one, since a transfer costs much the same whatever its size."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Parcel:
    """A tree of 32-bit and boolean arrays, laid end to end."""

    words: Any
    tree: Any = field(metadata={"static": True})
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, arrays: Any) -> "Parcel":
        leaves, tree = jax.tree.flatten(arrays)
        xp: Any = jnp if isinstance(leaves[0], jax.Array) else np
        leaves = [x.astype(np.int32) if x.dtype == np.int64 else x for x in leaves]  # under JAX's 64-bit mode
        words = [(x.astype(np.int32) if x.dtype == np.bool_ else x.view(np.int32)).reshape(-1) for x in leaves]
        return cls(xp.concatenate(words), tree, tuple((x.shape, x.dtype) for x in leaves))

    def open(self) -> Any:
        """Inside a program. The parcel's address changes from call to call, and every kernel that reads it must then
        be updated in the CUDA graph. Behind the barrier, that is only the first few."""
        return lax.optimization_barrier(self._split(self.words))

    def fetch(self) -> Any:
        """On the host. It waits for the program that fills the parcel."""
        return self._split(np.asarray(self.words))

    def equals(self, other: "Parcel") -> bool:
        return self.leaves == other.leaves and np.array_equal(self.words, other.words)

    def _split(self, words: Any) -> Any:
        arrays, start = [], 0
        for shape, dtype in self.leaves:
            part, start = words[start : start + math.prod(shape)].reshape(shape), start + math.prod(shape)
            arrays.append(part != 0 if dtype == np.bool_ else part.view(dtype))
        return self.tree.unflatten(arrays)
