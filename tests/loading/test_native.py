import json
import shutil
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.cli import main
from jaxspec.loading import store
from jaxspec.loading.native import is_native, load_native_weights, read_native, save_native
from jaxspec.models.config import Llama3Scaling, ModelConfig, YarnScaling
from jaxspec.models.head_config import HeadConfig

MODEL = ModelConfig(32, 16, 24, 1, 2, 1, 8, 64, rope_scaling=Llama3Scaling(8.0, 1.0, 4.0, 16), qkv_bias=True)
HEAD = HeadConfig(
    **vars(replace(MODEL, rope_scaling=YarnScaling(2.0, 32, 1.1))),
    method="dflash",
    taps=(0, 1),
    target_hidden_size=16,
    draft_vocab_size=8,
    has_lm_head=True,
    block_size=4,
    sliding_layers=(0,),
    sliding_window=16,
)


def weights_for(config):
    rng = np.random.default_rng(0)
    return {
        name: np.arange(*shape) * 3 if name == "token_ids" else rng.standard_normal(shape).astype(jnp.bfloat16)
        for name, shape in config.weight_shapes().items()
    }


def convert(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["convert", *map(str, arguments)])
    return ended.value.code


@pytest.fixture
def saved(tmp_path):
    save_native(tmp_path / "saved", MODEL, weights_for(MODEL))
    return tmp_path / "saved"


@pytest.mark.parametrize("config", [MODEL, HEAD])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_round_trip(tmp_path, config, dtype):
    weights = weights_for(config)
    assert not is_native(tmp_path)
    save_native(tmp_path, config, weights | {"borrowed": np.ones(1)}, end_token_ids=frozenset({3, 1}))
    assert is_native(tmp_path)
    assert read_native(tmp_path) == (config, {1, 3})
    loaded = load_native_weights(tmp_path, config, dtype)
    assert loaded.keys() == weights.keys()
    for name, weight in weights.items():
        assert loaded[name].dtype == ("int32" if name == "token_ids" else dtype)
        np.testing.assert_array_equal(np.asarray(loaded[name], np.float32), weight.astype(np.float32))


def test_the_folder_survives_git(saved, tmp_path):
    for path in filter(lambda path: path.is_file(), list(saved.rglob("*"))):
        assert tmp_path.name.encode() not in path.read_bytes()
        copy = tmp_path / "clone" / path.relative_to(saved)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    shutil.rmtree(saved)
    assert load_native_weights(tmp_path / "clone", MODEL, "float32").keys() == MODEL.weight_shapes().keys()


def test_a_converted_model_gives_the_same_tokens(tiny_model, tmp_path):
    assert convert(tiny_model, tmp_path / "native") == 0

    def answer(model):
        with LLM(model, max_num_seqs=1, max_num_batched_tokens=32) as llm:
            (output,) = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(seed=1, max_tokens=12, logprobs=1))
        return output.prompt_token_ids, output.outputs

    assert answer(tmp_path / "native") == answer(tiny_model)


def test_convert_refuses(tiny_model, saved, tmp_path, capsys):
    assert convert(tiny_model, saved) == 2
    assert "already exists" in capsys.readouterr().err
    assert read_native(saved)[0] == MODEL
    assert convert(tiny_model, tmp_path / "new", "--layout", "speculators") == 2
    assert "is for a head" in capsys.readouterr().err


def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(store, "write_arrays", fail)
    with pytest.raises(OSError, match="No space"):
        save_native(tmp_path / "model", MODEL, weights_for(MODEL))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("outer", "inner", "message"),
    [
        ({"format_version": 2}, {}, "format version 2.*upgrade jaxspec"),
        ({"format_version": None}, {}, "format_version"),
        ({"end_token_ids": [-1]}, {}, "end_token_ids"),
        ({"config": []}, {}, "config must be an object"),
        ({}, {"kind": "yarn"}, "kind of config"),
        ({}, {"experts": 8}, "does not know 'experts'"),
        ({}, {"hidden_size": None}, "hidden_size"),
        ({}, {"num_layers": 10**9}, "num_layers"),
        ({}, {"num_kv_heads": 3}, "multiple of num_kv_heads"),
        ({}, {"qk_norm": 1}, "qk_norm"),
        ({}, {"rope_scaling": {"kind": "linear"}}, "factor"),
        ({}, {"intermediate_size": 25}, "shape of 'layers.0.mlp.down.weight'"),
        ({}, {"qkv_bias": False}, "qkv.bias"),
    ],
)
def test_a_bad_manifest_is_refused(saved, outer, inner, message):
    manifest = json.loads((saved / "jaxspec.json").read_text())
    (saved / "jaxspec.json").write_text(json.dumps(manifest | {"config": manifest["config"] | inner} | outer))
    with pytest.raises(ValueError, match=message):
        load_native_weights(saved, read_native(saved)[0], "float32")


@pytest.mark.parametrize("pattern", ["jaxspec.json", "weights/_METADATA", "weights/manifest.ocdbt", "weights/**/d/*"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:20])])
def test_damage_is_one_line(saved, pattern, damage):
    for path in list(saved.glob(pattern)):
        damage(path)
    with pytest.raises(ValueError, match=r"\A.*saved.*\Z"):
        load_native_weights(saved, read_native(saved)[0], "float32")
