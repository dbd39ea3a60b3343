"""What crosses the jit boundary."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxspec.drafters.base import Drafter, DrafterState
from jaxspec.models.config import ModelConfig
from jaxspec.models.layers import Weights
from jaxspec.models.transformer import Cache
from jaxspec.sampling.logprobs import Logprobs
from jaxspec.sampling.rows import Rows, Slots
from jaxspec.sampling.verifiers import Verifier
from jaxspec_kernels import Kernels


@dataclass(frozen=True)
class Setup:
    """The static part of every program."""

    target: ModelConfig
    drafter: Drafter | None
    verifier: Verifier
    kernels: Kernels
    page_size: int
    mesh: Mesh | None = None  # of the devices that share the target, if there are several
    splits_drafter: bool = False

    @property
    def taps(self) -> tuple[int, ...]:
        return () if self.drafter is None else self.drafter.taps


class Models(NamedTuple):
    target: Weights
    drafter: Weights


class State(NamedTuple):
    slots: Slots
    cache: Cache
    drafter: DrafterState


class Plan(NamedTuple):
    """The host's whole say in a decoding step: which slots run, and where their pages are."""

    slots: Int[Array, "rows"]
    page_table: Int[Array, "rows max_pages"]

    def rows(self, setup: Setup, slots: Slots) -> Rows:
        return Rows(slots, self.slots, self.page_table, context=self.page_table.shape[1] * setup.page_size)


class Finish(enum.IntEnum):
    NOT_YET = 0
    STOP = 1
    LENGTH = 2
    ERROR = 3


class Emitted(NamedTuple):
    """A step's result. It is apart from the state, so the host can fetch it while later steps run."""

    tokens: Int[Array, "rows width"]  # padded with NO_TOKEN, as are the drafts
    drafts: Int[Array, "rows depth"]
    finish: Int[Array, "rows"]
    logprobs: Logprobs
