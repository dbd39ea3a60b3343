"""How plans go to the device and results come back.

A transfer of small arrays costs much the same whatever their size, so they cross packed into one array.

Such an array has a new address at every step, and the host must update the CUDA graph for each kernel that touches it.
So a program first copies its plan to its own memory, and keeps XLA from using its outputs as scratch space.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxspec.sampling_params import MAX_LOGPROBS
from jaxspec.step.state import Emitted


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedArrays:
    """A tree of 32-bit and boolean arrays, laid end to end in one array of int32."""

    words: Any
    tree: Any = field(metadata={"static": True})
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = field(metadata={"static": True})

    @classmethod
    def pack(cls, arrays: Any) -> "PackedArrays":
        leaves, tree = jax.tree.flatten(arrays)
        xp: Any = jnp if isinstance(leaves[0], jax.Array) else np
        leaves = [x.astype(np.int32) if x.dtype == np.int64 else x for x in leaves]  # JAX's 64-bit mode makes these
        words = [(x.astype(np.int32) if x.dtype == np.bool_ else x.view(np.int32)).reshape(-1) for x in leaves]
        return cls(xp.concatenate(words), tree, tuple((x.shape, x.dtype) for x in leaves))

    def unpack(self) -> Any:
        """For use inside a program. The barrier makes XLA copy the arrays out, so no later kernel reads `words`."""
        return lax.optimization_barrier(self._split(self.words))

    def to_host(self) -> Any:
        """Waits for the program that computes the arrays, and returns them as NumPy arrays."""
        return self._split(np.asarray(self.words))

    def equals(self, other: "PackedArrays") -> bool:
        return (self.tree, self.leaves) == (other.tree, other.leaves) and np.array_equal(self.words, other.words)

    def _split(self, words: Any) -> Any:
        arrays, start = [], 0
        for shape, dtype in self.leaves:
            part, start = words[start : start + math.prod(shape)].reshape(shape), start + math.prod(shape)
            arrays.append(part != 0 if dtype == np.bool_ else part.view(dtype))
        return self.tree.unflatten(arrays)


class StepOutput(NamedTuple):
    """What a step emitted, still on the device. The host fetches the logprobs only if a request wants them."""

    tokens: PackedArrays  # the tokens, drafts, finish codes and sources of `Emitted`
    logprobs: PackedArrays
    prompt_logprobs: PackedArrays | None = None


class OutputBuffers(NamedTuple):
    tokens: Array
    logprobs: Array

    def fill(self, emitted: Emitted) -> StepOutput:
        parts = (emitted.tokens, emitted.drafts, emitted.finish, emitted.sources), emitted.logprobs
        return StepOutput(*map(_write_into, self, map(PackedArrays.pack, parts)))


def reserve_outputs(plan: Any, positions: int) -> tuple[Any, OutputBuffers]:
    """Allocates a step's outputs before anything reads the returned plan.

    XLA would otherwise use their memory for values that are dead before the outputs are written.
    """
    # Allocate one extra int32. XLA replaces a buffer that is overwritten whole, which would undo the reservation.
    sizes = 3 * positions + 1, (2 + 2 * MAX_LOGPROBS) * positions + 1
    return lax.optimization_barrier((plan, OutputBuffers(*(jnp.zeros(size, jnp.int32) for size in sizes))))


def _write_into(buffer: Array, packed: PackedArrays) -> PackedArrays:
    return replace(packed, words=lax.dynamic_update_slice(buffer, packed.words, [0]))
