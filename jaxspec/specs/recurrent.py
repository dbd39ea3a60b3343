"""The cache of a recurrent layer: a state of fixed size for each slot."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jaxtyping import Array, Int

from jaxspec.specs.caches import ArraySpec, Cache, Records
from jaxspec.specs.token_batch import TokenBatch
from jaxspec_kernels import Kernels, delta
from jaxspec_kernels.delta import DeltaInputs, DeltaParameters, DeltaState


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeltaRecords:
    """All that is needed to run the recurrence again, over the tokens that are kept."""

    inputs: DeltaInputs
    parameters: DeltaParameters
    kernels: Kernels = field(metadata={"static": True})


@dataclass(frozen=True)
class DeltaCache:
    """The state of the gated delta rule. Native checkpoints store these fields, so their names must never change."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def parts(self) -> tuple[int, int, int, int]:
        """The sizes of a token's queries, keys, values and output gates."""
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return keys, keys, values, values

    def arrays(self, page_size: int) -> Any:
        matrix = self.value_heads, self.value_dim, self.key_dim
        history = self.value_heads, self.taps - 1, 2 * self.key_dim + self.value_dim
        return ArraySpec("slot", matrix, shard_axis=0, dtype="float32"), ArraySpec("slot", history, shard_axis=0)

    def commit(self, cache: Cache, records: Records, batch: TokenBatch, kept: Int[Array, "segments"]) -> Cache:
        segments, state = batch.segments._replace(counts=kept), DeltaState(*cache)
        return tuple(delta.commit(records.inputs, records.parameters, state, segments, batch.width, records.kernels))

    def record_bytes(self, item_bytes: int) -> int:
        return sum(self.parts) * item_bytes + 2 * self.value_heads * 4

    def why_no_kernel(self, page_size: int) -> str | None:
        return delta.why_unsupported(self.key_dim, self.value_dim)

    def xla_scratch_bytes(self, segments: int, width: int, context: int, item_bytes: int) -> int:
        """XLA holds two copies of the matrices that it gathers."""
        return 2 * segments * self.value_heads * self.value_dim * self.key_dim * 4

    def operations_per_token(self, context: int) -> int:
        """The matrix is multiplied by the key and by the query, and gains an outer product."""
        return 6 * self.value_heads * self.value_dim * self.key_dim
