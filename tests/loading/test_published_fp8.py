"""A published FP8 checkpoint stays FP8, and computes what its values and scales stand for."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save_file

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import loop_of
from jaxspec.loading.checkpoint import load_weights, open_checkpoint, stored_scales
from jaxspec.loading.convert import convert
from jaxspec.loading.placement import Placement, unquantized_lm_head
from jaxspec_kernels.linear import FP8
from jaxspec_kernels.linear.reference import dequantize
from tests.loading.conftest import FIXTURES, peak_host_bytes
from tests.loading.fp8_checkpoints import SCHEMES, by_blocks, compressed_tensors, write_twins

SIZES = {"dtype": "float32", "kernels": "xla", "max_model_len": 32, "max_num_seqs": 1, "skip_tokenizer_init": True}
QUERY = "model.layers.0.self_attn.q_proj.weight"


def load(folder):
    return load_weights(open_checkpoint(folder), jnp.float32)


def fp8_names(weights):
    return {name for name, x in weights.items() if x.dtype == FP8}


def assert_same_values(narrow, wide):
    scales = {name: name.removesuffix("weight") + "scale" for name in fp8_names(narrow)}
    assert narrow.keys() == wide.keys() | set(scales.values())
    for name, expected in wide.items():
        found = dequantize(narrow[name], narrow[scales[name]]) if name in scales else narrow[name]
        np.testing.assert_array_equal(found, expected, err_msg=name)


def to_native(source, output):
    convert(str(source), output, target=None, revision=None, dtype="float32", layout="native")
    return output


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_loads_exactly_and_is_budgeted_exactly(scheme, tmp_path):
    fp8, twin = write_twins(FIXTURES / "qwen2", tmp_path, SCHEMES[scheme])
    weights, checkpoint = load(fp8), open_checkpoint(fp8)
    assert_same_values(weights, load(twin))
    assert fp8_names(weights) == {name for name, x in weights.items() if x.ndim == 2 and name.endswith("weight")} - {
        "embed.weight",
        "head.weight",
    }
    assert weights["layers.0.mlp.down.scale"].ndim == (2 if "blocks" in scheme else 1)
    planned = Placement(stored_scales=stored_scales(checkpoint)).size(checkpoint.config.weights(), "float32")
    assert planned == sum(x.nbytes for x in weights.values())


def test_each_tensor_decides_for_itself(tmp_path):
    """The config's list is wrong here. The embedding, and a projection that is only partly FP8, are widened."""
    scheme = SCHEMES["fp8 blocks"]
    scheme = scheme._replace(config=scheme.config | {"modules_to_not_convert": ["lm_head"]})
    fp8, twin = write_twins(
        FIXTURES / "llama2", tmp_path, scheme, lambda name: "k_proj" not in name and ".1." not in name
    )
    weights, wide = load(fp8), load(twin)
    assert_same_values(weights, wide)
    in_layers = {f"layers.0.{name}.weight" for name in ("attention.out", "mlp.gate_up", "mlp.down")}
    assert fp8_names(weights) == in_layers | {"head.weight"}
    np.testing.assert_array_equal(unquantized_lm_head(weights), wide["head.weight"])


def test_the_engine_gives_the_twins_text_before_and_after_convert(tmp_path):
    fp8, twin = write_twins(FIXTURES / "qwen3", tmp_path, SCHEMES["fp8 blocks"])
    native = to_native(fp8, tmp_path / "native")
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), load(native), load(fp8))
    params, outputs = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True), []
    for folder in native, twin:
        with LLM(folder, **SIZES) as llm:
            outputs.append(llm.generate({"prompt_token_ids": [5, 9, 2]}, params)[0].outputs[0])
            assert bool(fp8_names(loop_of(llm).runner.weights.target)) == (folder == native)
    assert outputs[0].token_ids == outputs[1].token_ids
    assert outputs[0].cumulative_logprob == pytest.approx(outputs[1].cumulative_logprob, abs=1e-4)


def test_the_quantization_option_rounds_only_what_is_not_fp8_yet(tmp_path):
    fp8, _ = write_twins(FIXTURES / "llama2", tmp_path, SCHEMES["fp8 blocks"])
    stored, rounded = load(fp8), load_weights(open_checkpoint(fp8), jnp.float32, Placement(fp8=True))
    assert fp8_names(rounded) - fp8_names(stored) == {"head.weight"}
    assert all(np.array_equal(x, rounded[name]) for name, x in stored.items() if name != "head.weight")


def test_random_weights_take_the_format_that_the_config_declares(copy_model):
    folder = copy_model("llama2", quantization_config=by_blocks((16, 8)).config)
    (folder / "model.safetensors").unlink()
    with LLM(folder, load_format="dummy", **SIZES) as llm:
        weights = loop_of(llm).runner.weights.target
        assert {name for name, x in weights.items() if x.ndim == 2 and "layers" in name} == fp8_names(weights) | {
            name.removesuffix("weight") + "scale" for name in fp8_names(weights)
        }
        matrix, scales = weights["layers.0.mlp.down.weight"], weights["layers.0.mlp.down.scale"]
        assert (matrix.shape[0] // scales.shape[0], matrix.shape[1] // scales.shape[1]) == (16, 8)
        assert float(dequantize(matrix, scales).std()) == pytest.approx(matrix.shape[1] ** -0.5, rel=0.3)


def test_loading_holds_only_a_few_weights_on_the_host(copy_model):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 40}
    folder = copy_model("llama2", quantization_config=by_blocks((128, 128)).config, **sizes)
    tensors = {}
    for name, shape in (source for spec in open_checkpoint(folder).config.weights() for source in spec.sources):
        tensors[name] = np.zeros(shape, FP8 if "proj" in name else np.float32)
        if "proj" in name:
            tensors[name + "_scale_inv"] = np.ones([-(-size // 128) for size in shape], np.float32)
    save_file(tensors, folder / "model.safetensors")
    assert peak_host_bytes(folder) < sum(x.nbytes for x in tensors.values()) / 4


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq", "bits": 4}, "quant_method.*not 'hqq'"),
        ({"quant_method": "modelopt"}, "not 'modelopt'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "not 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size must be a list of two"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        (compressed_tensors() | {"format": "pack-quantized"}, "'pack-quantized' weights.*not 'float'"),
        (compressed_tensors() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed_tensors() | {"config_groups": []}, "config_groups"),
        (compressed_tensors(type="int"), "not 'int'"),
        (compressed_tensors(num_bits=4), "num_bits"),
        (compressed_tensors(symmetric=False), "symmetric"),
        (compressed_tensors(strategy="group"), "not 'group'"),
        ("fp8", "must be an object"),
    ],
)
def test_other_schemes_are_refused_by_name(config, message, copy_model):
    with pytest.raises(ValueError, match=f"quantization_config is not supported.*{message}"):
        open_checkpoint(copy_model("llama2", quantization_config=config))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (QUERY + "_scale_inv", lambda x: None, "is FP8, but the weights lack"),
        (QUERY + "_scale_inv", lambda x: x[1:], "which is not one scale"),
        (QUERY + "_scale_inv", lambda x: x.astype(np.uint8), "a scale must be"),
        (QUERY + "_scale_inv", lambda x: x * np.inf, "not all finite"),
        (QUERY, lambda x: x.astype(np.float32), "weight_scale_inv', for which config.json has no use"),
        (QUERY, lambda x: x.astype(jnp.float8_e5m2), "is F8_E5M2"),
    ],
)
def test_tensors_and_scales_that_disagree_are_refused(name, change, message, tmp_path):
    fp8, _ = write_twins(FIXTURES / "llama2", tmp_path, SCHEMES["fp8 blocks"])
    types = {"F8_E4M3": FP8, "BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32}
    tensors = {
        key: np.frombuffer(entry["data"], types[entry["dtype"]]).reshape(entry["shape"])
        for key, entry in deserialize((fp8 / "model.safetensors").read_bytes())
    }
    tensors[name] = change(tensors[name])
    save_file({key: x for key, x in tensors.items() if x is not None}, fp8 / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load(fp8)


@pytest.mark.parametrize("scales", [[], {"norm.weight": [1]}, {"head.weight": [7, 7]}, {"head.weight": [0, 1]}])
def test_a_native_manifest_with_impossible_scales_is_refused(scales, tmp_path):
    manifest = to_native(FIXTURES / "llama2", tmp_path / "native") / "jaxspec.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"scales": scales}))
    with pytest.raises(ValueError, match=r"scales.*jaxspec\.json"):
        load(manifest.parent)
