import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import folder_of
from jaxspec.layers.rope import YarnScaling
from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.loading.convert import check_exportable
from jaxspec.loading.draft_nets.export import export_speculators
from jaxspec.loading.files.readers import list_tensors
from jaxspec.loading.native.checkpoint import save_native
from jaxspec.models.draft_nets import with_borrowed
from jaxspec.models.llama import Llama
from jaxspec.specs.weights import shapes_of
from tests.drafters.harness import open_head
from tests.drafters.layouts import HIDDEN, KEPT_IDS, LAYOUTS, TARGET, VOCAB, random_tensors, tensors_of, write_head

SPECULATORS = Path(__file__).parents[1] / "drafters" / "fixtures"
EAGLE, EAGLE3, DFLASH, DSPARK = "yuhuili-eagle", "specforge-eagle3", "z-lab-dflash", "deepspec-dspark"
TAPS = "eagle_aux_hidden_state_layer_ids"
ONES = np.ones(HIDDEN, np.float16)


def copy_speculators(folder, name, **changes):
    shutil.copytree(SPECULATORS / name, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


def as_native(folder, head):
    save_native(folder, head.config, load_weights(head, jnp.float32))
    return folder


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_is_recognised(name, tmp_path):
    layout, head = LAYOUTS[name], open_head(write_head(tmp_path, name))
    config, weights = head.config, load_weights(head, jnp.bfloat16)
    assert (config.method, config.taps) == (layout.method, layout.taps)
    assert (config.max_positions, head.end_token_ids) == (TARGET.max_positions, set())
    assert {name: x.shape for name, x in weights.items()} == shapes_of(config.weights())
    if "draft_vocab_size" in layout.config:
        np.testing.assert_array_equal(weights.pop("token_ids"), KEPT_IDS.astype(np.int32), strict=True)
    assert {x.dtype.name for x in weights.values()} == {"bfloat16"}
    with pytest.raises(ValueError, match="is a drafter's head"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(("name", "taps"), [("eagle3", (2, 4, 5)), ("eagle3-fc-norm", (0, 5)), ("dspark", (1, 4))])
def test_the_speculators_layout_names_layers_by_their_input(name, taps):
    assert open_head(SPECULATORS / name).config.taps == taps


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        (EAGLE3, {}, {"midlayer.extra.weight": ONES}, "hold 'midlayer.extra.weight'"),
        (EAGLE3, {}, {"input_norm.weight": ONES}, "hold 'input_norm.weight'"),
        (EAGLE3, {}, {"model.norm.weight": ONES}, "hold both"),
        (EAGLE3, {}, {"mask_hidden": ONES}, "P-EAGLE"),
        (EAGLE3, {"fc_norm": True}, {}, "lack 'fc_norm.0.weight'"),
        (EAGLE3, {"fc_norm": True, "norm_before_fc": True}, {}, "exclude each other"),
        (EAGLE3, {}, {"lm_head.weight": None}, "lack 'lm_head.weight'"),
        (EAGLE3, {}, {"d2t": None}, "lack 'd2t'"),
        (EAGLE3, {}, {"d2t": KEPT_IDS}, "'d2t' does not hold offsets"),
        (EAGLE3, {}, {"d2t": -np.arange(16)}, "'d2t' does not hold offsets to distinct ids"),
        (EAGLE3, {}, {"d2t": np.zeros(16, int), "t2d": np.zeros(VOCAB, bool)}, "never filled in"),
        (EAGLE3, {}, {"d2t": np.zeros(16, int), "t2d": np.ones(VOCAB, bool)}, "never filled in"),
        (DFLASH, {}, {"d2t": np.arange(VOCAB)[::-1] - np.arange(VOCAB)}, "'d2t' reorders the vocabulary"),
        (DFLASH, {"num_hidden_layers": 3}, {}, "lack 'layers.2"),
        (EAGLE3, {}, {"d2t": ONES}, "'d2t' must hold 16 integers"),
        (EAGLE3, {}, {"t2d": np.arange(VOCAB) < 16}, "'t2d' is not a mask"),
        (EAGLE3, {"eagle_config": {TAPS: [1, 2]}}, {}, r"its fc has shape \(16, 48\)"),
        (EAGLE3, {"eagle_config": {TAPS: [1, 2, 11]}}, {}, "for this target, must be an integer from -1 to 10"),
        (EAGLE3, {"eagle_config": [1]}, {}, "eagle_config must be an object"),
        (EAGLE3, {"hidden_act": "gelu"}, {}, "hidden_act"),
        (EAGLE, {}, {"layers.0.input_layernorm.weight": ONES}, "hold 'layers.0.input_layernorm.weight'"),
        (DFLASH, {"num_target_layers": 36}, {}, "num_target_layers must be the target's 12"),
        (DFLASH, {"dflash_config": {}}, {}, "mask_token_id"),
        (DFLASH, {"block_size": 1}, {}, "block_size"),
        (DFLASH, {"is_neox_style": False}, {}, "is_neox_style must be True"),
        (DFLASH, {"dflash_config": {"attention_value_scale": 0.6}}, {}, "attention_value_scale must be 1"),
        (DFLASH, {"dflash_config": {"input_embedding_scale": 12}}, {}, "input_embedding_scale must be 1"),
        (DFLASH, {"is_causal": True}, {}, "is_causal"),
        (DFLASH, {"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}, {}, "sliding_attention"),
        (DSPARK, {"markov_head_type": "gated"}, {}, "markov_head_type"),
        (DSPARK, {"markov_rank": 0}, {}, "hold 'markov_head"),
    ],
)
def test_a_head_that_we_would_compute_wrongly_is_refused(tmp_path, name, config, tensors, message):
    with pytest.raises(ValueError, match=f"cannot run '{tmp_path}': .*{message}"):
        open_head(write_head(tmp_path, name, config, tensors))


def test_a_head_with_a_separate_mask_embedding_is_refused(tmp_path):
    (write_head(tmp_path, DFLASH) / "mask_embedding.pt").touch()
    with pytest.raises(ValueError, match=r"mask_embedding\.pt are not supported"):
        open_head(tmp_path)


def assert_same_head(folder, other):
    heads = open_head(folder), open_head(other)
    assert heads[0].config == heads[1].config
    np.testing.assert_equal(*(jax.device_get(load_weights(head, jnp.float32)) for head in heads))


@pytest.mark.parametrize(
    ("config", "tensors"),
    [
        ({"num_hidden_layers": 40}, {}),
        ({}, {"t2d": np.zeros(VOCAB, bool)}),
        ({}, {"t2d": np.ones(VOCAB, bool)}),
        ({"eagle_config": None, "aux_hidden_states_layer_ids": [0, 3, 10]}, {}),
    ],
    ids=["the target's depth", "t2d all false", "t2d all true", "AngelSlim's layer ids"],
)
def test_variants_of_an_eagle3_head_load_as_the_same_head(tmp_path, config, tensors):
    assert_same_head(write_head(tmp_path / "a", EAGLE3, config, tensors), write_head(tmp_path / "b", EAGLE3))


def test_markov_tensors_may_lack_their_prefix(tmp_path):
    markov = {name: x for name, x in tensors_of(LAYOUTS[DSPARK]).items() if name.startswith("markov_head.")}
    renamed = dict.fromkeys(markov) | {name.removeprefix("markov_head."): x for name, x in markov.items()}
    assert_same_head(write_head(tmp_path / "a", DSPARK, tensors=renamed), write_head(tmp_path / "b", DSPARK))


@pytest.mark.parametrize(("name", "ids"), [(EAGLE3, KEPT_IDS), (DSPARK, np.arange(VOCAB))])
def test_a_draft_vocabulary_may_be_in_any_order(tmp_path, name, ids):
    order, stored = np.random.default_rng(0).permutation(len(ids)), tensors_of(LAYOUTS[name])
    shuffled = {key: stored[key][order] for key in stored.keys() & {"lm_head.weight", "markov_head.markov_w2.weight"}}
    shuffled["d2t"] = ids[order] - np.arange(len(ids))
    assert_same_head(write_head(tmp_path / "a", name, tensors=shuffled), write_head(tmp_path / "b", name))


def test_dspark_drafts_from_the_anchor_by_default_only_outside_the_speculators_layout(tmp_path):
    path = copy_speculators(tmp_path / "a", "dspark") / "config.json"
    config = json.loads(path.read_text())
    del config["sample_from_anchor"]
    path.write_text(json.dumps(config))
    assert not open_head(path.parent).config.sample_from_anchor
    assert open_head(write_head(tmp_path / "b", DSPARK)).config.sample_from_anchor


@pytest.mark.parametrize("kind", ["peagle", "dflash2", "mtp"])
def test_other_speculators_are_refused_by_name(tmp_path, kind):
    with pytest.raises(ValueError, match=f"speculators_model_type must be .* not '{kind}'"):
        open_head(copy_speculators(tmp_path, "dflash", speculators_model_type=kind))


@pytest.mark.parametrize("is_native", [False, True])
def test_a_head_must_fit_its_target_and_takes_overrides(tmp_path, is_native):
    folder = write_head(tmp_path / "published", "yuhuili-eagle3")
    original = open_head(folder)
    folder = as_native(tmp_path / "native", original) if is_native else folder
    for change, message in [
        ({"hidden_size": 32}, "hidden size 16, not 32"),
        ({"vocab_size": 50}, "vocabulary of 48, not 50"),
        ({"num_layers": 1}, "but the target has 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            open_head(folder, replace(TARGET, **change))
    for options, message in [
        ({TAPS: [1, 2]}, TAPS),
        ({TAPS: []}, TAPS),
        ({TAPS: [1, 2, 13]}, "but the target has 12"),
        ({"method": "eagle"}, "its method is 'eagle3', not 'eagle'"),
        ({"method": "draft_model"}, "its method is 'eagle3'"),
    ]:
        with pytest.raises(ValueError, match=message):
            open_head(folder, **options)
    with pytest.raises(ValueError, match="is a drafter's head"):
        open_checkpoint(folder)

    head = open_head(folder, method="eagle3", rope_theta=77, eagle_aux_hidden_state_layer_ids=[0, 1, 3])
    assert head.config == replace(original.config, rope_theta=77.0, taps=(0, 1, 3))
    np.testing.assert_array_equal(load_weights(head, jnp.bfloat16)["token_ids"], KEPT_IDS)


def test_an_override_mends_the_taps_of_a_config(tmp_path):
    folder = write_head(tmp_path, EAGLE3, {"eagle_config": {TAPS: [40]}})
    assert open_head(folder, eagle_aux_hidden_state_layer_ids=[1, 2, 3]).config.taps == (1, 2, 3)


def test_the_first_eagle_has_no_taps_to_override(tmp_path):
    with pytest.raises(ValueError, match="only the target's final state"):
        open_head(write_head(tmp_path, EAGLE), eagle_aux_hidden_state_layer_ids=[3])


def test_dspark_without_its_markov_part_may_be_called_dflash(tmp_path):
    assert open_head(write_head(tmp_path, "deepspec-dflash"), method="dflash").config.sample_from_anchor
    with pytest.raises(ValueError, match="its method is 'dspark'"):
        open_head(write_head(tmp_path, DSPARK), method="dflash")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "eagle"}, "its method is 'draft_model'"),
        ({"method": "dflash"}, "its method is 'draft_model'"),
        ({"rope_theta": 100}, "apply only to heads"),
        ({TAPS: [1]}, "apply only to heads"),
    ],
)
def test_a_draft_model_takes_no_options_of_a_head(tiny_draft, options, message):
    assert type(open_head(tiny_draft).config) is Llama
    with pytest.raises(ValueError, match=message):
        open_head(tiny_draft, **options)


@pytest.mark.parametrize(
    ("name", "target", "taps", "size"),
    [
        ("eagle3-llama-3.1-8b", "llama-3.1-8b", (2, 16, 29), 424_689_664 + 32000),
        ("dflash-qwen3-8b", "qwen3-8b", (2, 10, 18, 26, 34), 1_048_626_432),
    ],
)
def test_the_benchmark_shapes_have_the_published_sizes(name, target, taps, size):
    head = open_head(folder_of(name), open_checkpoint(folder_of(target)).config)
    assert (head.config.taps, sum(map(math.prod, shapes_of(head.config.weights()).values()))) == (taps, size)
    with pytest.raises(ValueError, match=r"neither model\.safetensors nor pytorch_model\.bin"):
        load_weights(head, jnp.float32)


@pytest.mark.slow
def test_a_config_alone_drafts_with_random_weights(tiny_model, tmp_path):
    config = json.loads((tiny_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"draft_vocab_size": 100, TAPS: [0, 1]}))
    speculative = {"model": tmp_path, "num_speculative_tokens": 2}
    with LLM(tiny_model, speculative_config=speculative, load_format="dummy", max_model_len=32, max_num_seqs=1) as llm:
        (output,) = llm.generate("a", SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 8
    assert output.metrics.speculative_decoding.num_draft_tokens > 0


def export(folder, config, weights):
    weights = with_borrowed(*jax.device_put((weights, random_tensors(shapes_of(TARGET.weights())))))
    export_speculators(folder, config, weights, target_name="owner/target", target_architecture="LlamaForCausalLM")


@pytest.mark.parametrize(
    "name", sorted(path.name for kind in ("eagle3*", "dflash*") for path in SPECULATORS.glob(kind))
)
def test_an_export_holds_what_the_speculators_package_wrote(tmp_path, name):
    """tests/drafters/record_heads.py checks that the package reads these exports, and gives the same logits."""

    def contents(folder):
        return {t.name: (t.dtype, t.shape, t.read().tobytes()) for t in list_tensors(folder / "model.safetensors")}

    head = open_head(SPECULATORS / name)
    export(tmp_path, head.config, load_weights(head, jnp.float32))
    assert open_head(tmp_path).config == head.config
    assert contents(tmp_path) == contents(SPECULATORS / name)


def test_an_export_brings_the_lm_head_that_eagle3_borrowed(tmp_path):
    config = replace(open_head(SPECULATORS / "eagle3-fc-norm").config, has_lm_head=False, has_embedding=False)
    export(tmp_path, config, random_tensors(shapes_of(config.weights())))
    assert open_head(tmp_path).config == replace(config, has_lm_head=True)


def exported_config(folder, name, **changes):
    head = open_head(SPECULATORS / name)
    export(folder, config := replace(head.config, **changes), load_weights(head, jnp.float32))
    assert open_head(folder).config == config
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("name", "changes", "non_causal", "warns"),
    [
        ("dflash", {}, True, False),
        ("dflash-sliding", {"sliding_non_causal": True}, True, False),
        ("dflash-sliding", {"sliding_layers": (0, 1)}, False, False),
        ("dflash-sliding", {}, False, True),
    ],
)
def test_an_export_is_causal_for_vllm_only_if_it_was_trained_so(tmp_path, caplog, name, changes, non_causal, warns):
    assert exported_config(tmp_path, name, **changes)["sliding_window_non_causal"] is non_causal
    assert ("vLLM makes its other layers causal" in caplog.text) == warns


def test_an_export_tells_vllm_its_number_of_taps_and_its_yarn_gain(tmp_path):
    config = exported_config(tmp_path, "eagle3-fc-norm", rope_scaling=YarnScaling(4.0, 1024, 1.0))
    assert config["transformer_layer_config"]["num_aux_hidden_states"] == 2
    assert config["transformer_layer_config"]["rope_parameters"]["attn_factor"] == pytest.approx(0.878249)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "dspark"}, "'dspark'"),
        ({"qk_norm": False}, "query and key norms"),
        ({"qkv_bias": True}, "biases"),
    ],
)
def test_an_export_that_would_be_misread_is_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        export(tmp_path, replace(open_head(SPECULATORS / "dflash").config, **change), {})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("taps", "warns"), [((1, 4), False), ((4, 1), True), ((1, 1), True)])
def test_exporting_taps_that_vllm_would_reorder_warns(caplog, taps, warns):
    check_exportable(replace(open_head(SPECULATORS / "dflash").config, taps=taps), TARGET)
    assert ("distinct, ascending taps" in caplog.text) == warns
