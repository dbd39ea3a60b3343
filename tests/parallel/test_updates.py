"""A trainer shards its arrays in its own way, and over other devices than the engine's."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

from tests.engine.harness import loop_of
from tests.loading.conftest import FIXTURES
from tests.parallel.family import runner_of
from tests.parallel.test_equality import SIZES, load


@pytest.mark.parametrize("shards", [1, 2])
def test_an_update_and_a_sleep_leave_each_device_the_shard_of_a_fresh_load(shards):
    folder, by_rows = FIXTURES / "qwen2", NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
    llm, fresh = load(shards, folder, load_format="dummy"), runner_of(folder, shards, **SIZES)
    llm.update_weights(jax.device_put(load_file(folder / "model.safetensors"), by_rows))
    llm.sleep()
    llm.wake_up()
    for name, array in loop_of(llm).runner.weights.target.items():
        np.testing.assert_array_equal(array, fresh.weights.target[name])
        assert array.sharding == fresh.weights.target[name].sharding
