"""What is particular to models with latent attention. tests/families compares them with transformers."""

import json
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import SamplingParams
from jaxspec.bench.models import loop_of
from jaxspec.layers.group_router import GroupRouting
from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.models.families import parse_config
from tests.experts.families import tensors_of, write_copy
from tests.experts.test_files import assert_same_networks, networks_of
from tests.families.fixtures import MODELS, OPTIONS, config_of
from tests.hybrid.harness import make_llm
from tests.loading import four_bit_checkpoints as four_bit
from tests.loading.fp8_checkpoints import by_blocks, write_twins
from tests.loading.test_hybrid_files import convert
from tests.loading.test_published_fp8 import assert_same_values, fp8_names
from tests.models.test_logits import FIXTURES, logits_of, relative_error

NAME = "deepseek_v3"
MODEL = MODELS[NAME]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048}, "sparse indexer.*DeepseekV32ForCausalLM"),
        ({"index_topk": 2048}, "sparse indexer"),
        ({"model_type": "deepseek_v2"}, "model_type"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"n_group": 5}, "n_group"),
        ({"n_group": 12}, "n_group"),
        ({"topk_group": 5}, "topk_group"),
        ({"num_experts_per_tok": 7}, "topk_group"),
        ({"kv_lora_rank": None}, "kv_lora_rank"),
        ({"first_k_dense_replace": 2}, "without any layer of experts"),
        ({"mlp_layer_types": ["sparse"]}, "mlp_layer_types"),
    ],
)
def test_a_config_that_would_compute_something_else_is_refused(changes, named):
    with pytest.raises(ValueError, match=named):
        parse_config(config_of(NAME) | changes)


def test_the_recorded_logits_feel_the_groups():
    assert relative_error(NAME, routing=GroupRouting(1, 1, MODEL.routing.scale)) > 0.01


def test_the_routers_bias_is_not_rounded():
    loaded = load_weights(open_checkpoint(FIXTURES / NAME), jnp.bfloat16)["layers.1.mlp.router.choice_bias"]
    np.testing.assert_array_equal(loaded, tensors_of(NAME)["model.layers.1.mlp.gate.e_score_correction_bias"])


def test_kimis_text_model_loads_without_its_tower(tmp_path):
    tower = dict.fromkeys(["vision_tower.patch_embed.proj.bias", "mm_projector.pre_norm.bias"], np.ones(3, "float32"))
    tensors = {f"language_model.{name}": x for name, x in tensors_of(NAME).items()} | tower
    text = config_of(NAME) | {"model_type": "kimi_k2"}
    whole = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "text_config": text}
    (write_copy(NAME, tmp_path / "kimi", tensors) / "config.json").write_text(json.dumps(whole))
    assert_same_networks(tmp_path / "kimi", FIXTURES / NAME)
    assert parse_config(text) == MODEL


def test_a_checkpoint_that_has_lost_its_head_has_none(tmp_path):
    tensors = {name: x for name, x in tensors_of(NAME).items() if not name.startswith("model.layers.2.")}
    assert len(networks_of(write_copy(NAME, tmp_path / "copy", tensors))) == 1


def test_a_release_in_fp8_loads_exactly_and_converts_with_its_head(tmp_path):
    """The 23 rows of kv_a_proj_with_mqa end in a partial block, as the published 576 do."""
    fp8, twin = write_twins(FIXTURES / NAME, tmp_path, by_blocks((8, 4)))
    for (_, narrow), (_, wide) in zip(networks_of(fp8), networks_of(twin), strict=True):
        assert_same_values(narrow, wide)
        attention = {name.split(".")[3] for name in fp8_names(narrow) if ".attention." in name}
        assert attention == {"compress", "query", "out"}
    np.testing.assert_allclose(*(logits_of(*networks_of(each)[0], np.arange(32)) for each in (fp8, twin)), atol=1e-4)
    assert_same_networks(convert(fp8, tmp_path / "native"), fp8)


@pytest.mark.slow
def test_a_release_in_four_bits_gives_its_twins_logits(tmp_path):
    source = four_bit.write_larger(NAME, tmp_path, q_lora_rank=32, kv_lora_rank=64, v_head_dim=16)
    twins = four_bit.write_twins(source, tmp_path, four_bit.SCHEMES["symmetric"])
    packed, twin = (networks_of(each)[0] for each in twins)
    assert packed[1]["layers.1.attention.compress.weight"].dtype == np.uint16
    np.testing.assert_allclose(logits_of(*packed, np.arange(32)), logits_of(*twin, np.arange(32)), atol=1e-4)


@pytest.mark.slow
def test_a_token_caches_one_short_vector_which_may_be_in_fp8():
    options = {"kv_cache_dtype": "fp8", "block_size": 16, "num_gpu_blocks_override": 16}
    with make_llm(FIXTURES / NAME, **OPTIONS | options) as llm:
        llm.generate([[1, 2, 3]], SamplingParams(max_tokens=5, detokenize=False))
        pages = loop_of(llm).runner.state.caches
        assert [(x.shape, x.dtype) for x in pages] == [((16, 16, 13 + 10), jnp.float8_e4m3fn)] * 2
        assert all(x.astype(jnp.float32).any() for x in pages)


def test_an_update_names_tensors_as_the_files_do():
    name = "model.layers.1.self_attn.kv_b_proj.weight"
    with make_llm(FIXTURES / NAME, **OPTIONS) as llm:
        llm.update_weights({name: np.ones_like(tensors_of(NAME)[name])})
        assert (loop_of(llm).runner.weights.target["layers.1.attention.expand.weight"] == 1).all()


def test_a_model_with_several_heads_runs_without_them():
    with pytest.raises(ValueError, match="num_nextn_predict_layers"):
        replace(MODEL, mtp_layers=2).mtp_head()
    assert replace(MODEL, mtp_layers=2).ignores_tensor("model.layers.3.enorm.weight")


def test_a_model_with_several_heads_converts_without_them(tmp_path, caplog):
    source = write_copy(NAME, tmp_path / "copy", tensors_of(NAME))
    (source / "config.json").write_text(json.dumps(config_of(NAME) | {"num_nextn_predict_layers": 2}))
    assert open_checkpoint(convert(source, tmp_path / "native")).config == replace(MODEL, mtp_layers=2)
    assert "num_nextn_predict_layers" in caplog.text
