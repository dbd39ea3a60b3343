"""How an array is split among devices."""

from jax.sharding import PartitionSpec

AXIS = "shards"  # the name of the mesh's only axis
REPLICATED = PartitionSpec()


def partition(shape: tuple[int, ...], shard_axis: int | None, shards: int) -> PartitionSpec:
    """Splits an array along `shard_axis`. Every device holds all of it if that axis does not divide evenly."""
    if shard_axis is None or shards == 1 or shape[shard_axis] % shards:
        return REPLICATED
    return PartitionSpec(*[None] * shard_axis, AXIS)
