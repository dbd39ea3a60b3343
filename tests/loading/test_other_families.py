"""Loading serves a family with other fields and weights than today's, from its descriptions alone."""

from dataclasses import dataclass

import numpy as np
import pytest

from jaxspec.loading.files.readers import StoredTensor
from jaxspec.loading.native import checkpoint
from jaxspec.loading.random import random_weights
from jaxspec.loading.tensors import match_tensors
from jaxspec.specs.weights import Source, WeightSpec, stored_as


@dataclass(frozen=True)
class Tower:
    depth: int


@dataclass(frozen=True)
class Hybrid:
    layer_types: tuple[str, ...]
    tower: Tower | None
    prefix: str = "model"
    extra_layers: int = 0
    gain: float | None = None

    def weights(self):
        table = WeightSpec("table", (4,), (Source("model.table", (4,)),), "range", dtype="int32")
        return stored_as("conv", "model.conv", (6, 1, 4)), table

    def ignores_tensor(self, name):
        return name.startswith("visual.")


MODEL = Hybrid(("recurrent", "full"), Tower(2), gain=0.5)


@pytest.mark.parametrize("model", [MODEL, Hybrid((), None)])
def test_its_config_and_random_weights_survive_a_native_checkpoint(model, tmp_path, monkeypatch):
    for classes in (checkpoint._NETWORKS, checkpoint._KINDS):
        monkeypatch.setitem(classes, "hybrid", Hybrid)
    weights = random_weights(model, "float32", seed=0)
    checkpoint.save_native(tmp_path / "native", model, weights)
    assert checkpoint.read_native(tmp_path / "native")[0] == model
    loaded = checkpoint.load_native_weights(tmp_path / "native", model, "float32")
    assert {name: str(weight.dtype) for name, weight in loaded.items()} == {"conv": "float32", "table": "int32"}
    np.testing.assert_array_equal(loaded["conv"], weights["conv"])


def test_it_decides_which_integer_and_unused_tensors_are_allowed():
    def match(unused):
        listed = [("model.conv", "BF16", (6, 1, 4)), ("model.table", "I64", (4,)), (unused, "F32", (1,))]
        return match_tensors(MODEL, {tensor[0]: StoredTensor(*tensor, read=None) for tensor in listed})

    assert [tensor.name for (tensor,) in match("visual.patches").values()] == ["model.conv", "model.table"]
    with pytest.raises(ValueError, match=r"'audio.patches', for which config.json has no use"):
        match("audio.patches")
