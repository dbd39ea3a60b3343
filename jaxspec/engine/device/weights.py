"""One network's weights while the engine runs. They can be replaced, moved to the host, or dropped."""

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.typing import DTypeLike

from jaxspec.loading.placement import Placement
from jaxspec.loading.updates import WeightUpdate, place_update
from jaxspec.models.base import Network
from jaxspec.specs.sharding import REPLICATED
from jaxspec.specs.weights import Weights, WeightSpec


class LoadedWeights:
    def __init__(self, network: Network, arrays: Weights, dtype: DTypeLike, placement: Placement) -> None:
        self.network, self.arrays = network, dict(arrays)  # An array that has left the device stays here, deleted.
        self._dtype, self._placement = dtype, placement
        self._shardings = {name: array.sharding for name, array in arrays.items()}
        mesh = placement.mesh
        self._whole: Sharding = NamedSharding(mesh, REPLICATED) if mesh else next(iter(self._shardings.values()))
        self._on_host: dict[str, np.ndarray] = {}

    @property
    def missing(self) -> list[WeightSpec]:
        """The weights that are neither on the device nor on the host."""
        is_lost = {name: array.is_deleted() and name not in self._on_host for name, array in self.arrays.items()}
        return [spec for spec in self.network.weights() if is_lost[spec.name]]

    def replace(self, update: WeightUpdate) -> None:
        """Frees the old weights first. So it needs no spare memory, and a failure cannot leave old beside new."""
        for name in (name for spec in update for name in self._array_names(spec)):
            self.arrays[name].delete()
            self._on_host.pop(name, None)
        for spec, parts in update.items():
            self.arrays |= place_update(spec, parts, self._dtype, self._placement, self._whole)

    def offload(self) -> None:
        for name, array in self.arrays.items():
            if not array.is_deleted():
                self._on_host[name] = np.array(array)  # On a CPU, `asarray` would share the array's memory.
                array.delete()

    def drop(self) -> None:
        for array in self.arrays.values():
            array.delete()
        self._on_host.clear()

    def restore(self) -> None:
        for name in list(self._on_host):
            self.arrays[name] = jax.device_put(self._on_host[name], self._shardings[name]).block_until_ready()
            del self._on_host[name]

    def _array_names(self, spec: WeightSpec) -> set[str]:
        """In FP8, a weight has scales too, and a tied embedding has a rounded copy as the LM head."""
        projection = spec.projection or spec
        return self.arrays.keys() & {spec.name, projection.name, projection.scale_name or spec.name}
