"""Copies the state that the target keeps in a slot to a snapshot of the prefix cache, and back."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Int

from jaxspec.models.base import Model
from jaxspec.specs.caches import ArraySpec, Caches, arrays_of

Snapshots = list[Array]  # one array for each of `snapshot_arrays`, with an entry for each snapshot


class SnapshotCopy(NamedTuple):
    """A copy to a slot or a snapshot that is out of range does nothing."""

    slot: Int[Array, ""]
    snapshot: Int[Array, ""]


def snapshot_arrays(target: Model) -> list[ArraySpec]:
    return [spec for spec in _array_specs(target) if spec.per == "slot"]


def save_snapshot(target: Model, snapshots: Snapshots, caches: Caches, copy: SnapshotCopy) -> Snapshots:
    arrays = zip(_array_specs(target), jax.tree.leaves(caches), strict=True)
    states = [array[copy.slot] for spec, array in arrays if spec.per == "slot"]
    return [old.at[copy.snapshot].set(new, mode="drop") for old, new in zip(snapshots, states, strict=True)]


def restore_snapshot(target: Model, snapshots: Snapshots, caches: Caches, copy: SnapshotCopy) -> Caches:
    arrays, structure = jax.tree.flatten(caches)
    states = (array[copy.snapshot] for array in snapshots)
    restored = [
        array.at[copy.slot].set(next(states), mode="drop") if spec.per == "slot" else array
        for spec, array in zip(_array_specs(target), arrays, strict=True)
    ]
    return jax.tree.unflatten(structure, restored)


def _array_specs(target: Model) -> list[ArraySpec]:
    return jax.tree.leaves(arrays_of(target.caches(), page_size=1))
