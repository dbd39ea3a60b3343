"""Whatever a checkpoint's files hold, loading gives the right shapes or a one-line ValueError."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.loading.native.checkpoint import read_native
from jaxspec.specs.weights import shapes_of
from tests.drafters.harness import open_head
from tests.drafters.layouts import LAYOUTS, write_head
from tests.tiny import HEADS

SPECULATORS = Path(__file__).parents[1] / "drafters" / "fixtures"

# Each example overwrites the copy that the one before it damaged.
seeded = settings(
    max_examples=100, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from([0, 1, 10**400]),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values, max_size=2),
    max_leaves=3,
)


def assert_loads_or_explains(folder, open_folder=open_checkpoint):
    try:
        checkpoint = open_folder(folder)
        weights = load_weights(checkpoint, jnp.float32)
    except ValueError as error:
        assert folder.name in str(error)
        assert "\n" not in str(error)
    else:
        assert {name: weight.shape for name, weight in weights.items()} == shapes_of(checkpoint.config.weights())


def damage(data, content):
    """Removes or replaces one value, at any depth of a JSON object."""
    key = data.draw(st.sampled_from(sorted(content)))
    if isinstance(content[key], dict) and content[key] and data.draw(st.booleans()):
        return content | {key: damage(data, content[key])}
    if data.draw(st.booleans()):
        return {name: value for name, value in content.items() if name != key}
    return content | {key: data.draw(json_values)}


def damage_file(data, path):
    path.write_text(json.dumps(damage(data, json.loads(path.read_text()))))


@seeded
@given(
    st.data(),
    st.sampled_from(
        [
            "llama-yarn-options/config.json",
            "llama3-old-keys/config.json",
            "qwen3/config.json",
            "llama3-sharded/model.safetensors.index.json",
        ]
    ),
)
def test_damaged_json_values(copy_model, data, file):
    model, filename = file.split("/")
    path = copy_model(model) / filename
    damage_file(data, path)
    assert_loads_or_explains(path.parent)


@seeded
@given(st.data(), st.sampled_from([*LAYOUTS, "eagle3", "dflash-sliding", "dspark"]))
def test_damaged_config_of_a_head(tmp_path, data, name):
    folder = tmp_path / name
    if name in LAYOUTS:
        write_head(folder, name)
    else:
        shutil.copytree(SPECULATORS / name, folder, dirs_exist_ok=True)
    damage_file(data, folder / "config.json")
    assert_loads_or_explains(folder, open_head)


@seeded
@given(st.data(), st.sampled_from(["eagle3", "dflash"]))
def test_damaged_native_manifest(tmp_path, data, name):
    damage_file(data, Path(shutil.copy(HEADS / name / "jaxspec.json", tmp_path)))
    try:
        config, _ = read_native(tmp_path)
    except ValueError as error:
        assert "jaxspec.json" in str(error) and "\n" not in str(error)
    else:
        assert all(size > 0 for shape in shapes_of(config.weights()).values() for size in shape)


@seeded
@given(st.data())
def test_damaged_safetensors_header(copy_model, data):
    path = copy_model("smollm2") / "model.safetensors"
    content = path.read_bytes()
    header_end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(damage(data, json.loads(content[8:header_end]))).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[header_end:])
    assert_loads_or_explains(path.parent)


@seeded
@given(st.data(), st.binary(max_size=8), st.sampled_from([0, 1, 8, 10**6]))
def test_damaged_bytes(copy_model, data, inserted, num_removed):
    folder = copy_model("llama3-sharded")
    path = folder / data.draw(st.sampled_from(sorted(path.name for path in folder.glob("[cm]*"))))
    content = path.read_bytes()
    at = data.draw(st.integers(0, 1000))
    path.write_bytes(content[:at] + inserted + content[at + num_removed :])
    assert_loads_or_explains(folder)
