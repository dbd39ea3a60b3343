"""Spreads the state and the programs over a mesh. Without one, both stay just as they are."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxspec.models.shards import WHOLE, state_spec


def create(make: Callable[[], Any], mesh: Mesh | None, *, splits: bool) -> Any:
    """Makes a state straight in its shards, since a whole pool may not fit on one device."""
    if mesh is None:
        return make()
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, state_spec(x) if splits else WHOLE), jax.eval_shape(make))
    return jax.jit(make, out_shardings=shardings)()


def abstract(arrays: Any, mesh: Mesh | None) -> Any:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=None if mesh is None else x.sharding), arrays
    )


def trace_on(
    mesh: Mesh | None, program: jax.stages.Wrapped, static: tuple, arguments: tuple, results: Any
) -> jax.stages.Traced:
    """Each device runs all of the program, on its own shards.

    `results` outlines what it returns: the argument that it replaces, and `...` for what all devices have whole.
    """
    if mesh is None:
        return program.trace(*static, *arguments)
    shardings = jax.tree.map(lambda x: getattr(x, "sharding", NamedSharding(mesh, WHOLE)), (arguments, results))
    in_specs, out_specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
    # The kernels do not say which of their outputs vary between devices, so JAX cannot check that.
    spread = jax.shard_map(
        functools.partial(program, *static), mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    replaced = results[0] if type(results) is tuple else results
    donated = [index for index, argument in enumerate(arguments) if argument is replaced]
    return jax.jit(spread, in_shardings=shardings[0], out_shardings=shardings[1], donate_argnums=donated).trace(
        *arguments
    )
