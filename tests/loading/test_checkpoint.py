import json
import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.specs.weights import shapes_of

pytestmark = pytest.mark.installed

EMBED, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
INDEX = "model.safetensors.index.json"


def load(folder, dtype=jnp.float32):
    return load_weights(open_checkpoint(folder), dtype)


def change_tensors(folder, changes):
    """A tensor that is changed to None is removed."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ["llama2", "qwen2", "llama3-sharded"], ids=["F16", "F32", "BF16"])
def test_weights_have_the_configs_shapes_and_the_asked_dtype(copy_model, name, dtype):
    checkpoint = open_checkpoint(copy_model(name))
    weights = load_weights(checkpoint, dtype)
    assert {name: weight.shape for name, weight in weights.items()} == shapes_of(checkpoint.config.weights())
    assert all(isinstance(weight, jax.Array) and weight.dtype == dtype for weight in weights.values())


def test_loading_compiles_nothing(copy_model, caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        load(copy_model("mistral"), jnp.bfloat16)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


def test_weights_do_not_depend_on_the_file_once_loaded(copy_model):
    folder = copy_model("qwen2")
    expected = load_file(folder / "model.safetensors")[EMBED].copy()
    weights = load(folder)
    (folder / "model.safetensors").write_bytes(bytes(100_000))
    np.testing.assert_array_equal(weights["embed.weight"], expected)


def test_end_tokens_come_from_both_configs(copy_model):
    assert open_checkpoint(copy_model("llama2")).end_token_ids == frozenset()
    folder = copy_model("llama2", eos_token_id=0)
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 7]}')
    assert open_checkpoint(folder).end_token_ids == {0, 5, 7}


def test_end_tokens_outside_the_vocabulary_are_dropped(copy_model):
    assert open_checkpoint(copy_model("smollm2", eos_token_id=[39, 40, 2**40])).end_token_ids == {39}


def test_an_adapter_is_called_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(ValueError, match="is an adapter"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_head_may_be_stored(copy_model, keep_embedding):
    folder = copy_model("smollm2")
    embedding = load_file(folder / "model.safetensors")[EMBED]
    change_tensors(folder, {HEAD: embedding, EMBED: embedding if keep_embedding else None})
    weights = load(folder, jnp.bfloat16)
    assert "head.weight" not in weights
    np.testing.assert_array_equal(weights["embed.weight"], embedding)


def test_old_rotary_buffers_are_skipped(copy_model):
    folder = copy_model("llama2")
    change_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)})
    assert load(folder).keys() == shapes_of(open_checkpoint(folder).config.weights()).keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, "lack 'model.norm.weight'"),
        ({"fc.weight": np.ones(2, np.float32)}, "hold 'fc.weight'"),
        ({NORM: np.ones(31, np.float32)}, r"'model.norm.weight' has shape \(31,\).*\(32,\)"),
        ({NORM: np.ones(32, np.int8)}, "I8.*quantized"),
        ({HEAD: np.ones((40, 32), np.float32)}, "tie_word_embeddings"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(copy_model, changes, message):
    folder = copy_model("smollm2")
    change_tensors(folder, changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize("other_format", ["pytorch_model.bin", "model.gguf"])
def test_other_weight_formats_are_refused(copy_model, other_format):
    folder = copy_model("llama2")
    (folder / "model.safetensors").rename(folder / other_format)
    with pytest.raises(ValueError, match=r"no model\.safetensors.*pickle.*GGUF"):
        load(folder)


def test_a_folder_without_a_config_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"no config\.json"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors"])
def test_a_truncated_file_is_named(copy_model, filename):
    path = copy_model("llama2") / filename
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{filename} is damaged.*download it again"):
        load(path.parent)


def test_a_missing_shard_is_named(copy_model):
    shard = max(copy_model("llama3-sharded").glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(ValueError, match=f"has no {shard.name}"):
        load(shard.parent)


def test_a_tensor_in_two_shards_is_refused(copy_model):
    first, second, *_ = sorted(copy_model("llama3-sharded").glob("*.safetensors"))
    shutil.copy(first, second)
    with pytest.raises(ValueError, match="in two shards"):
        load(first.parent)


@pytest.mark.parametrize("absolute", [False, True])
def test_shards_must_lie_in_the_folder(copy_model, absolute):
    outside = copy_model("llama3-old-keys") / "model.safetensors"
    folder = copy_model("llama3-sharded")
    shard = str(outside) if absolute else "../llama3-old-keys/model.safetensors"
    (folder / INDEX).write_text(json.dumps({"weight_map": {EMBED: shard}}))
    with pytest.raises(ValueError, match="in the same folder"):
        load(folder)
