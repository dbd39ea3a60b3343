"""What the step asks of a drafter."""

import abc
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxspec.models.heads import Features
from jaxspec.models.layers import Weights
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.verifiers import Drafts
from jaxspec_kernels.attention import Segments

DrafterState = Any  # a pytree of arrays, donated with the rest of the state


@runtime_checkable
class Choose(Protocol):
    """Turns a drafter's logits from the position `offset` past each row's end on into the target's token ids."""

    def __call__(
        self,
        logits: Float[Array, "rows *width ids"],
        offset: Int[Array, ""] | int,
        ids: Int[Array, "ids"] | None = None,
    ) -> Int[Array, "rows *width"]: ...


@dataclass(frozen=True)
class Drafter(abc.ABC):
    """A static, hashable description; weights and state are passed in. Its pages share the target's page table."""

    @property
    def taps(self) -> tuple[int, ...]:
        """Which of the target's hidden states make up `features`. With none, their last axis is empty."""
        return ()

    def initial_state(self, num_slots: int, num_pages: int, page_size: int, dtype: DTypeLike) -> DrafterState:
        return ()

    def prefill(
        self, weights: Weights, state: DrafterState, rows: Rows, segments: Segments, features: Features
    ) -> DrafterState:
        """Takes in tokens that the slots already hold: a chunk of the prompt, or what it missed at depth 0."""
        return state

    def observe(
        self, weights: Weights, state: DrafterState, rows: Rows, segments: Segments, features: Features
    ) -> DrafterState:
        """Ends every round, at any depth. The real tokens of `segments` are the ones that the target kept."""
        return state

    @abc.abstractmethod
    def propose(
        self, weights: Weights, state: DrafterState, rows: Rows, usable: Int[Array, "rows"], depth: int, choose: Choose
    ) -> tuple[Drafts, DrafterState]:
        """Guesses `depth` tokens for each row. Only a row's first `usable` count, and only those have pages."""
