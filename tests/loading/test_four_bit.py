"""A published 4-bit checkpoint stays packed, and computes what its codes and scales stand for."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import loop_of
from jaxspec.layers.linear import linear_weights
from jaxspec.loading.checkpoint import Checkpoint, load_weights, open_checkpoint, stored_scales
from jaxspec.loading.drafter import open_mtp_head
from jaxspec.loading.placement import Placement, unquantized_lm_head
from jaxspec.loading.quantization_config import parse_quantization
from jaxspec.loading.random import random_weights
from jaxspec.specs.weights import Source
from jaxspec_kernels.linear import FP8
from jaxspec_kernels.linear.reference import dequantize
from tests.loading.conftest import FIXTURES, peak_host_bytes
from tests.loading.four_bit_checkpoints import (
    AWQ,
    GPTQ,
    SCHEMES,
    mxfp4,
    pack_quantized,
    save,
    write_larger,
    write_twins,
)
from tests.loading.test_published_fp8 import SIZES, load, to_native

QUERY = "model.layers.0.self_attn.q_proj"


def packed_names(weights):
    return {name for name, x in weights.items() if x.dtype == jnp.uint16 and name.endswith("weight")}


def assert_same_values(narrow, wide):
    scales = {name: name.removesuffix("weight") + "scale" for name in packed_names(narrow)}
    assert narrow.keys() == wide.keys() | set(scales.values())
    for name, expected in wide.items():
        found = jax.jit(dequantize)(narrow[name], narrow[scales[name]]) if name in scales else narrow[name]
        np.testing.assert_array_equal(found, expected, err_msg=name)


def checkpoints_of(folder):
    model = open_checkpoint(folder, text_only=True)
    return list(filter(None, (model, open_mtp_head(model))))


def generate(folder, **options):
    with LLM(folder, **SIZES | {"language_model_only": True} | options) as llm:
        params = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
        output = llm.generate({"prompt_token_ids": [5, 9, 2]}, params)[0].outputs[0]
        return output.token_ids, output.cumulative_logprob, loop_of(llm).runner.weights.target


@pytest.fixture
def llama(tmp_path):
    return write_larger("llama2", tmp_path)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        *(("qwen2", scheme) for scheme in SCHEMES),
        ("qwen3_next", "gptq"),
        ("qwen3_5_moe", "symmetric"),
        ("mixtral", "awq"),
    ],
)
def test_every_projection_stays_packed_with_its_exact_values_and_budget(name, scheme, tmp_path):
    source = write_larger(name, tmp_path)
    twins = write_twins(source, tmp_path, SCHEMES[scheme], lambda name: "proj" in name and "visual" not in name)
    for packed, twin in zip(*map(checkpoints_of, twins), strict=True):
        weights, specs = load_weights(packed, jnp.float32), packed.config.weights()
        assert_same_values(weights, load_weights(twin, jnp.float32))
        assert packed_names(weights) == {spec.name for spec in specs if spec.scale_name and "layers" in spec.name}
        planned = Placement(stored_scales=stored_scales(packed)).size(specs, "float32")
        assert planned == sum(x.nbytes for x in weights.values())
        assert stored_scales(packed, random=True).keys() == packed_names(weights)


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "qwen3_5_moe"])
def test_published_names_and_fused_experts_load_and_odd_sizes_are_widened(name, tmp_path):
    def is_packed(name):
        return "layers" in name and "conv" not in name

    twins = write_twins(FIXTURES / name, tmp_path, SCHEMES["asymmetric"], is_packed)
    assert_same_values(*(load_weights(open_checkpoint(each, text_only=True), jnp.float32) for each in twins))


def test_each_tensor_decides_for_itself(llama, tmp_path):
    """The embedding, and a projection of which only a part has 4 bits, are widened."""
    packed, twin = write_twins(llama, tmp_path, SCHEMES["awq"], lambda name: "k_proj" not in name and ".1." not in name)
    weights, wide = load(packed), load(twin)
    assert_same_values(weights, wide)
    in_layers = {f"layers.0.{name}.weight" for name in ("attention.out", "mlp.gate_up", "mlp.down")}
    assert packed_names(weights) == in_layers | {"head.weight"}
    np.testing.assert_array_equal(unquantized_lm_head(weights), wide["head.weight"])
    rounded = load_weights(open_checkpoint(packed), jnp.float32, Placement(fp8=True))
    assert packed_names(rounded) == packed_names(weights) and rounded["layers.1.mlp.down.weight"].dtype == FP8


def test_the_parts_of_a_projection_may_differ_in_kind_and_group_size(llama, tmp_path):
    first, twin = write_twins(llama, tmp_path / "a", SCHEMES["symmetric"], lambda name: "gate_proj" in name)
    second, twin = write_twins(twin, tmp_path / "b", SCHEMES["asymmetric"]._replace(group=16), lambda x: "up_proj" in x)
    tensors = load_file(first / "model.safetensors") | load_file(second / "model.safetensors")
    save({name: x for name, x in tensors.items() if not name.endswith(("gate_proj.weight", "up_proj.weight"))}, first)
    assert set(stored_scales(open_checkpoint(first)).values()) == {("asymmetric", 16)}
    assert_same_values(load(first), load(twin))


def test_mxfp4_experts_load_as_their_transposed_and_interleaved_export_does(tmp_path):
    experts, hidden, width = 3, 96, 5
    runs = tuple(range(first + i, first + 2 * width, 2) for first in range(0, 30, 2 * width) for i in (0, 1))
    (spec,) = linear_weights("experts", {"any": experts * 2 * width}, hidden)
    spec = replace(spec, sources=(Source("proj", (experts, hidden, 2 * width)),), row_order=runs, is_transposed=True)

    class Network:
        weights, standard_name, ignores_tensor = (lambda _: [spec]), str, (lambda *_: False)

    def load_saved(tensors, config):
        save(tensors, tmp_path)
        return load_weights(Checkpoint(str(tmp_path), tmp_path, Network(), frozenset(), config), jnp.float32)

    blocks, scales, values = mxfp4(np.empty(spec.sources[0].shape))
    config = parse_quantization({"quantization_config": {"quant_method": "mxfp4"}})
    packed, wide = (
        load_saved({"proj_blocks": blocks, "proj_scales": scales}, config),
        load_saved({"proj": values}, None),
    )
    assert sum(x.nbytes for x in packed.values()) == blocks.nbytes + scales.nbytes
    assert_same_values(packed, wide)
    np.testing.assert_array_equal(wide["experts.weight"][2 * width + width], values[1, :, 1])
    spec = replace(spec, scale_name=None)
    assert_same_values(load_saved({"proj_blocks": blocks, "proj_scales": scales}, config), wide)


@pytest.mark.parametrize("scheme", ["symmetric", "gptq"])
def test_convert_keeps_the_codes_and_scales(scheme, llama, tmp_path):
    packed, _ = write_twins(llama, tmp_path, SCHEMES[scheme])
    native = to_native(packed, tmp_path / "native")
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), load(native), load(packed))
    assert stored_scales(open_checkpoint(native)) == stored_scales(open_checkpoint(packed))


@pytest.mark.slow
def test_the_engine_gives_the_twins_text_after_convert(llama, tmp_path):
    packed, twin = write_twins(llama, tmp_path, SCHEMES["gptq"])
    native = to_native(packed, tmp_path / "native")
    (tokens, logprob, weights), expected = generate(native), generate(twin)
    assert packed_names(weights) and (tokens, logprob) == (expected[0], pytest.approx(expected[1], abs=1e-4))


@pytest.mark.parametrize("config", [AWQ, pack_quantized(), {"quant_method": "mxfp4"}], ids=lambda x: x["quant_method"])
def test_random_weights_take_the_format_that_the_config_declares(config, tmp_path):
    folder = write_larger("mixtral", tmp_path, quantization_config=config)
    checkpoint = open_checkpoint(folder)
    placement = Placement(stored_scales=stored_scales(checkpoint, random=True))
    weights = random_weights(checkpoint.config, jnp.float32, 0, placement)
    assert placement.size(checkpoint.config.weights(), "float32") == sum(x.nbytes for x in weights.values())
    assert ("layers.0.attention.qkv.weight" in packed_names(weights)) == (config["quant_method"] != "mxfp4")
    matrix = dequantize(*(weights[f"layers.0.mlp.experts.down.{part}"] for part in ("weight", "scale"))) * 192**0.5
    assert (float(matrix.mean()), float(matrix.std())) == pytest.approx((0, 1), abs=0.07)


def test_a_packed_matrix_is_not_updated_and_activations_are_not_rounded(llama, tmp_path):
    packed, twin = write_twins(llama, tmp_path, SCHEMES["awq"])
    with pytest.raises(ValueError, match=r"quantize_activations.*4-bit"):
        LLM(packed, quantize_activations=True, **SIZES)
    with LLM(packed, **SIZES) as llm:
        with pytest.raises(ValueError, match=r"no weight was updated.*kept in 4 bits"):
            llm.update_weights(load_file(twin / "model.safetensors"))
        llm.update_weights({"model.norm.weight": np.zeros(96, np.float32)})
        assert not loop_of(llm).runner.weights.target["norm.weight"].any()


def test_loading_holds_only_a_few_weights_on_the_host(tmp_path):
    source = write_larger("llama2", tmp_path, hidden_size=256, intermediate_size=512, num_hidden_layers=40)
    packed, _ = write_twins(source, tmp_path, SCHEMES["awq"])
    assert peak_host_bytes(packed) < (packed / "model.safetensors").stat().st_size / 3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "not 'bitsandbytes'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt's 'NVFP4'"),
        (pack_quantized() | {"format": "nvfp4-pack-quantized"}, "not 'nvfp4-pack-quantized'"),
        (pack_quantized(num_bits=8), "num_bits must be 4, not 8"),
        (pack_quantized(actorder="group"), "actorder 'group'"),
        (pack_quantized(strategy="block"), "not 'block'"),
        (pack_quantized(group_size=0), "group_size"),
        (AWQ | {"version": "gemv"}, "not 'gemv'"),
        (AWQ | {"bits": 3}, "bits must be 4, not 3"),
        (AWQ | {"zero_point": False}, "zero_point"),
        (AWQ | {"backend": "llm-awq"}, "not 'llm-awq'"),
        (GPTQ | {"bits": 8}, "bits must be 4, not 8"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"checkpoint_format": "marlin"}, "not 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "not 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "not 'hadamard'"),
    ],
)
def test_other_schemes_are_refused_by_name(config, message, copy_model):
    with pytest.raises(ValueError, match=f"quantization_config is not supported.*{message}"):
        open_checkpoint(copy_model("llama2", quantization_config=config))


@pytest.mark.parametrize("options", [{"meta": {"static_groups": True}}, {"group_size": -1}])
def test_desc_act_is_accepted_where_it_leaves_the_groups_in_order(options, copy_model):
    open_checkpoint(copy_model("llama2", quantization_config=GPTQ | {"desc_act": True} | options))


@pytest.mark.parametrize(
    ("scheme", "suffix", "change", "message"),
    [
        ("gptq", "g_idx", lambda x: x[::-1], "g_idx' is unordered"),
        ("gptq", "qzeros", lambda x: np.tile(x, 2), "qzeros' has shape .* 4-bit weights call for"),
        ("gptq", "qweight", lambda x: x[:0], "qweight' has shape"),
        ("gptq", "bias", lambda _: np.ones(4), "bias' is F64"),
        ("gptq", "bias", lambda _: np.ones(4, np.float16), "bias', for which config.json has no use"),
        ("awq", "scales", lambda x: None, "lack .*scales"),
        ("awq", "scales", lambda x: x * np.inf, "not finite"),
        ("awq", "qweight", lambda x: x[:-1], "has shape .* config.json calls for"),
        ("awq", "weight", lambda _: np.ones(4, np.float16), "both in 4 bits and unquantized"),
        ("asymmetric", "weight_zero_point", lambda x: None, "lack .*weight_zero_point"),
        ("asymmetric", "weight_packed", lambda x: np.tile(x, 2), "weight_packed' has shape"),
        ("asymmetric", "weight_packed", lambda x: x.astype(np.uint8), "is U8, not I32"),
        ("symmetric", "weight_scale", lambda x: np.tile(x, 5), "10 groups, which do not fit 96"),
    ],
)
def test_tensors_that_disagree_are_refused(scheme, suffix, change, message, llama, tmp_path):
    packed, _ = write_twins(llama, tmp_path, SCHEMES[scheme], lambda name: QUERY in name)
    tensors, name = load_file(packed / "model.safetensors"), f"{QUERY}.{suffix}"
    tensors[name] = change(tensors.get(name))
    save({key: x for key, x in tensors.items() if x is not None}, packed)
    with pytest.raises(ValueError, match=message):
        load(packed)


def test_a_bias_of_zeros_that_the_model_lacks_is_dropped(llama, tmp_path):
    packed, twin = write_twins(llama, tmp_path, SCHEMES["gptq"])
    save(load_file(packed / "model.safetensors") | {f"{QUERY}.bias": np.zeros(4, np.float16)}, packed)
    assert_same_values(load(packed), load(twin))


@pytest.mark.parametrize("entry", [{}, {"kind": "nf4", "group_size": 32}, {"kind": "symmetric", "group_size": 64}])
def test_a_native_manifest_with_an_impossible_packing_is_refused(entry, llama, tmp_path):
    manifest = to_native(llama, tmp_path / "native") / "jaxspec.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"scales": {"head.weight": entry}}))
    with pytest.raises(ValueError, match=r"scales.*jaxspec\.json"):
        load(manifest.parent)
