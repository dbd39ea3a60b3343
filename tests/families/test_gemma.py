"""What only Gemma needs, beside the suite of every family."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxspec import LLM, SamplingParams
from jaxspec.layers.rope import LinearScaling
from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.models.families import parse_config
from tests.families.fixtures import MODELS, config_of, every_family
from tests.loading import four_bit_checkpoints as four_bit
from tests.loading import fp8_checkpoints as fp8
from tests.models.test_logits import FIXTURES, logits_of
from tests.text.layouts import added, layout, sentencepiece


def changed(name, changes, without=()):
    config = config_of(name)
    text = config.get("text_config", config)
    text.update(changes)
    for key in without:
        del text[key]
    return config


def test_gemma_3s_published_keys_describe_the_same_model():
    older = {
        "rope_theta": 900,
        "rope_local_base_freq": 50,
        "rope_scaling": {"rope_type": "linear", "factor": 3},
        "sliding_window_pattern": 2,
    }
    assert parse_config(changed("gemma3-text", older, ["rope_parameters", "layer_types"])) == MODELS["gemma3-text"]


def test_gemma_3s_multimodal_configs_leave_most_keys_out():
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    model = parse_config({"model_type": "gemma3", "text_config": text})
    assert (model.vocab_size, model.num_heads, model.num_kv_heads, model.head_dim) == (262208, 8, 4, 256)
    assert (model.rope_scaling, model.full.rope_scaling, model.max_positions) == (None, LinearScaling(8.0), 131072)
    assert [layer for layer in range(34) if not model.slides(layer)] == [5, 11, 17, 23, 29]


@pytest.mark.parametrize(("name", "kv_heads"), [("gemma4-multimodal", 2), ("gemma4-small", 1)])
def test_gemma_4s_published_keys_describe_the_same_model(name, kv_heads):
    """Without `attention_k_eq_v`, the full layers' own number of KV heads does not apply."""
    published = {"global_head_dim": 16, "num_global_key_value_heads": kv_heads}
    assert parse_config(changed(name, published, ["per_layer_config"])) == MODELS[name]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3-text", {"hidden_activation": "gelu"}),
        ("gemma3-text", {"attn_logit_softcapping": 50}),
        ("gemma3-text", {"use_bidirectional_attention": True}),
        ("gemma3-text", {"attention_bias": True}),
        ("gemma3-text", {"query_pre_attn_scalar": 0}),
        ("gemma3-text", {"rope_parameters": {"rope_theta": 5}}),
        ("gemma3-multimodal", {"sliding_window": None}),
        ("gemma4-multimodal", {"use_bidirectional_attention": "all"}),
        ("gemma4-multimodal", {"per_layer_config": {"1": {"head_dim": 16}}}),
        ("gemma4-multimodal", {"per_layer_config": {"2": {"intermediate_size": 16}}}),
        ("gemma4-multimodal", {"per_layer_config": [1]}),
        ("gemma4-multimodal", {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
        ("gemma4-experts", {"top_k_experts": None}),
        ("gemma4-small", {"num_kv_shared_layers": 4}),
        ("gemma4-small", {"vocab_size_per_layer_input": 40}),
    ],
)
def test_a_config_that_would_compute_something_else_is_refused(name, changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        parse_config(changed(name, changes))


def test_only_a_layer_that_borrows_a_cache_may_have_unused_values(tmp_path):
    def load_with_values_in(name, layer):
        folder, tensors = tmp_path / name, load_file(FIXTURES / name / "model.safetensors")
        shutil.copytree(FIXTURES / name, folder)
        extra = {f"model.layers.{layer}.self_attn.v_proj.weight": np.zeros((32, 20), np.float32)}
        save_file(tensors | extra, folder / "model.safetensors")
        return load_weights(open_checkpoint(folder), jnp.float32)

    load_with_values_in("gemma4-small", 4)
    with pytest.raises(ValueError, match=r"v_proj.* has no use"):
        load_with_values_in("gemma4-experts", 2)


@every_family("gemma4-small", among=["gemma3-multimodal", "gemma4-experts", "gemma4-small"])
@pytest.mark.parametrize(("files", "scheme"), [(four_bit, "awq"), (fp8, "fp8 blocks")], ids=["awq", "fp8"])
def test_a_quantized_release_stays_quantized_and_gives_its_twins_logits(name, files, scheme, tmp_path):
    sizes = {"hidden_size_per_layer_input": 32} if name == "gemma4-small" else {}
    source = four_bit.write_larger(name, tmp_path, **sizes)
    twins = files.write_twins(source, tmp_path, files.SCHEMES[scheme], lambda name: "embed_tokens" not in name)
    narrow, wide = ((each.config, load_weights(each, jnp.float32)) for each in map(open_checkpoint, twins))
    assert all(spec.scale_name in narrow[1] for spec in narrow[0].weights() if spec.scale_name)
    np.testing.assert_allclose(logits_of(*narrow, np.arange(32)), logits_of(*wide, np.arange(32)), atol=1e-4)


@pytest.mark.slow
def test_a_chat_stops_at_the_end_of_a_turn_and_takes_no_image(tmp_path):
    """As published: no space is added before the text, and only the outer config names the end of a turn."""
    spec, end_of_turn = sentencepiece(), 264
    spec["normalizer"], spec["decoder"]["decoders"] = (
        spec["normalizer"]["normalizers"][1],
        spec["decoder"]["decoders"][:3],
    )
    spec["pre_tokenizer"] = {
        "type": "Split",
        "pattern": {"String": " "},
        "behavior": "MergedWithPrevious",
        "invert": False,
    }
    spec["added_tokens"].append(added("<end_of_turn>", id=end_of_turn, special=True))
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}<end_of_turn>{% endfor %}"
    config = changed("gemma3-multimodal", {"vocab_size": 265, "eos_token_id": 1}) | {"eos_token_id": [1, end_of_turn]}
    for name, content in layout(
        spec, {"config.json": config}, tokenizer_class="GemmaTokenizer", chat_template=template
    ).items():
        (tmp_path / name).write_text(json.dumps(content))

    with LLM(tmp_path, load_format="dummy", max_model_len=64, max_num_seqs=1, max_num_batched_tokens=16) as llm:
        chat, tokenizer = [{"role": "user", "content": "go go"}], llm.get_tokenizer()
        (ended,), (spaced,) = (
            llm.chat(chat, SamplingParams(max_tokens=2, allowed_token_ids=[x])) for x in (end_of_turn, 263)
        )
        assert tokenizer.convert_ids_to_tokens(ended.prompt_token_ids) == ["<s>", "go", "▁go", "<end_of_turn>"]
        assert (ended.outputs[0].finish_reason, ended.outputs[0].text, spaced.outputs[0].text) == ("stop", "", " go go")
        with pytest.raises(ValueError, match="is an image, and this model has no vision tower"):
            llm.generate({"prompt": "go", "multi_modal_data": {"image": b"any"}})
