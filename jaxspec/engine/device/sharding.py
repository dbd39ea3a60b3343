"""Runs an engine on several devices. With one device there is no mesh, and these functions change nothing."""

import functools
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxspec.config import EngineConfig
from jaxspec.drafters.base import Drafter
from jaxspec.models.base import Model
from jaxspec.specs.caches import ArraySpec, ArraySpecs, CacheSizes
from jaxspec.specs.sharding import AXIS, REPLICATED, partition


def choose_mesh(shards: int, target: Model) -> Mesh | None:
    if shards == 1:
        return None
    if reason := target.why_indivisible(shards):
        raise ValueError(f"tensor_parallel_size={shards} does not divide the model: {reason}")
    devices = jax.devices()
    if shards > len(devices):
        found = f"{len(devices)} ({devices[0].device_kind})"
        raise ValueError(f"tensor_parallel_size={shards} needs as many devices, and JAX finds {found}")
    return Mesh(devices[:shards], (AXIS,))


def splits_drafter(config: EngineConfig, drafter: Drafter | None) -> bool:
    """If not, every device runs the whole drafter."""
    options = config.speculative_config
    if options is None or options.draft_tensor_parallel_size == 1 or drafter is None or drafter.network is None:
        return False
    return drafter.needs.can_shard and drafter.network.why_indivisible(config.tensor_parallel_size) is None


def allocate(specs: ArraySpecs, sizes: CacheSizes, mesh: Mesh | None, shards: int) -> Any:
    """Each device creates only its own shard, since a whole pool may not fit on one."""
    if mesh is None:
        return sizes.zeros(specs)

    def sharding(spec: ArraySpec) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(None, *partition(spec.shape, spec.shard_axis, shards)))

    return jax.jit(lambda: sizes.zeros(specs), out_shardings=jax.tree.map(sharding, specs))()


def abstract(arrays: Any, mesh: Mesh | None) -> Any:
    """The arrays' shapes, types and shardings, which is all that tracing needs."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=None if mesh is None else x.sharding), arrays
    )


def trace_on(
    mesh: Mesh | None, program: jax.stages.Wrapped, static: tuple, arguments: tuple, results: Any
) -> jax.stages.Traced:
    """Traces a program so that each device runs all of it, on its own shards.

    `results` has the structure of what the program returns. It holds the argument that the program updates in place,
    and `...` for each result that every device has whole.
    """
    if mesh is None:
        return program.trace(*static, *arguments)
    shardings = jax.tree.map(lambda x: getattr(x, "sharding", NamedSharding(mesh, REPLICATED)), (arguments, results))
    in_specs, out_specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
    # The kernels do not say which of their outputs vary between devices, so JAX cannot check that.
    sharded = jax.shard_map(
        functools.partial(program, *static), mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    updated = results[0] if type(results) is tuple else results
    donated = [index for index, argument in enumerate(arguments) if argument is updated]
    jitted = jax.jit(sharded, in_shardings=shardings[0], out_shardings=shardings[1], donate_argnums=donated)
    return jitted.trace(*arguments)
