"""The description of a weight. Loading, sharding, quantizing, random weights and the memory budget all read it."""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec_kernels.linear import FP8, Packing, Scaling
from jaxspec_kernels.linear.packed import CODES_PER_WORD, SCALE_TYPES, WORD

Weights = dict[str, Array]  # by the names in the specs
Shape = tuple[int, ...]
ScaleShapes = Mapping[str, Scaling]  # for each weight that is stored in FP8 or in 4 bits

# The values of a weight that is not loaded. "residual" marks a matrix whose output is added to the residual stream,
# which training starts smaller than a "normal" one. "range" is 0, 1, 2, ...
Init = Literal["normal", "residual", "ones", "zeros", "range"]


class Source(NamedTuple):
    """A tensor of a published checkpoint."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class WeightSpec:
    name: str  # native checkpoints store it, so it must never change
    shape: tuple[int, ...]
    sources: tuple[Source, ...]  # the published tensors that it is made of, joined along the first axis
    init: Init = "normal"
    shard_axis: int | None = None
    dtype: str | None = None  # None is the engine's dtype
    parts: tuple[int, ...] = ()  # the sizes of the projections that its first axis joins; each is sharded separately
    scale_name: str | None = None  # only for a projection's matrix: the name of its scales, if it is quantized
    tied: "WeightSpec | None" = None  # the LM head tied to this embedding; a separate array only in FP8
    row_order: tuple[range, ...] = ()  # if set, it holds these runs of the joined sources' rows, in this order
    # Only for the matrices of a layer's experts, which it holds one after another along its first axis.
    num_experts: int = 0
    experts_per_token: int = 0
    fused: Source | None = None  # one tensor, with an axis for the experts, that some files have instead of `sources`
    is_transposed: bool = False  # `fused` is [experts, inputs, outputs], and the only source

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_for_a_token(self) -> int:
        """How many of its numbers one token is multiplied by."""
        return self.size // self.num_experts * self.experts_per_token if self.num_experts else self.size

    @property
    def projection(self) -> "WeightSpec | None":
        """The matrix that tokens are multiplied by, if this weight serves as one. Only these are quantized."""
        return self if self.scale_name is not None else self.tied

    def sources_among(self, names: Container[str]) -> tuple[Source, ...]:
        """Its sources in a checkpoint with these tensors. One checkpoint can have both layouts, in different layers."""
        return (self.fused,) if self.fused is not None and self.fused.name in names else self.sources

    def arrange(self, joined: Any) -> Any:
        """Turns its joined sources into the weight."""
        weight = (joined.swapaxes(-1, -2) if self.is_transposed else joined).reshape(self.shape)
        return weight[np.concatenate(self.row_order)] if self.row_order else weight

    def quantized(self, scaling: Scaling) -> "WeightSpec":
        """The values of a quantized projection."""
        if not isinstance(scaling, Packing):
            return replace(self, dtype=np.dtype(FP8).name)
        return replace(self, shape=(self.shape[0], self.shape[1] // CODES_PER_WORD), dtype=np.dtype(WORD).name)

    def scales(self, scaling: Scaling) -> "WeightSpec":
        """The scales of a quantized projection: one for each row, or an even grid. They are split as the matrix is."""
        assert self.scale_name is not None
        shape: Shape
        if isinstance(scaling, Packing):
            shape, dtype = (self.shape[0], self.shape[1] // scaling.group_size), SCALE_TYPES[scaling.kind]
        else:
            shape, dtype = scaling, "float32"
        shard_axis = self.shard_axis if self.shard_axis in range(len(shape)) else None
        parts = tuple(part * shape[0] // self.shape[0] for part in self.parts)
        return WeightSpec(self.scale_name, shape, (), "ones", shard_axis, dtype, parts)

    def constant_value(self, dtype: DTypeLike) -> np.ndarray | None:
        """Its initial value, or None if that is random."""
        if self.init in ("normal", "residual"):
            return None
        values = np.arange(self.size) if self.init == "range" else np.full(self.shape, self.init == "ones")
        return values.astype(self.dtype or dtype)


def stored_as(name: str, source: str, shape: tuple[int, ...], init: Init = "normal") -> WeightSpec:
    """A weight that is one published tensor, and that every device holds whole."""
    return WeightSpec(name, shape, (Source(source, shape),), init)


def shapes_of(specs: Iterable[WeightSpec]) -> dict[str, tuple[int, ...]]:
    return {spec.name: spec.shape for spec in specs}


def projections_of(specs: Iterable[WeightSpec]) -> list[WeightSpec]:
    return [spec.projection for spec in specs if spec.projection is not None]
