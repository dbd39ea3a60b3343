"""Qwen3.5's files, with their MTP heads: in FP8, converted, and at the published size."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import folder_of
from jaxspec.cli import main
from jaxspec.loading.checkpoint import load_weights, open_checkpoint, stored_scales
from jaxspec.loading.drafter import open_mtp_head
from jaxspec.loading.placement import Placement
from tests.engine.harness import Recorder
from tests.loading.conftest import FIXTURES
from tests.loading.fp8_checkpoints import SCHEMES, by_blocks, write_twins
from tests.loading.test_published_fp8 import SIZES, assert_same_values, fp8_names
from tests.tiny import write_hybrid, write_hybrid_without_its_tower

MULTIMODAL = FIXTURES / "qwen3_5-multimodal"
HEAD_LAYER = {f"layers.0.{name}.weight" for name in ("attention.qkv", "attention.out", "mlp.gate_up", "mlp.down")}
TOWER_27B = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 5120}
MULTIMODAL_27B = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "text_config": json.loads(Path(folder_of("qwen3.5-27b"), "config.json").read_text()),
    "vision_config": TOWER_27B,
}


def as_released(name):
    """The tensors that are FP8 in Qwen's own releases."""
    return ".layers." in name and "proj" in name and not name.endswith(("in_proj_a.weight", "in_proj_b.weight"))


def load_both(folder, dtype=jnp.float32):
    model = open_checkpoint(folder)
    return load_weights(model, dtype), load_weights(open_mtp_head(model), dtype)


def convert(source, output, *flags):
    with pytest.raises(SystemExit) as ended:
        main(["convert", str(source), str(output), *flags])
    assert ended.value.code == 0
    return output


@pytest.mark.parametrize("scheme", ["fp8 blocks", "compressed channel"])
@pytest.mark.parametrize("source", [FIXTURES / "qwen3_5-text", MULTIMODAL], ids=["text", "multimodal"])
def test_a_release_in_fp8_loads_exactly(source, scheme, tmp_path):
    fp8, twin = write_twins(source, tmp_path, SCHEMES[scheme], as_released)
    target, head = load_both(fp8)
    for narrow, wide in zip((target, head), load_both(twin), strict=True):
        assert_same_values(narrow, wide)
    assert {name.split(".", 2)[2] for name in fp8_names(target)} == {
        f"{name}.weight"
        for name in ("delta.in", "delta.out", "attention.qkv", "attention.out", "mlp.gate_up", "mlp.down")
    }
    assert fp8_names(head) == HEAD_LAYER


@pytest.mark.parametrize("head_is_fp8", [False, True])
def test_the_head_loads_as_it_is_stored_whatever_the_config_lists(head_is_fp8, tmp_path):
    """Some quantizers also round the recurrence's gates, which are widened again."""
    scheme = SCHEMES["compressed channel"]
    scheme = scheme._replace(config=scheme.config | {"ignore": ["re:mtp.*"] if head_is_fp8 else []})

    def is_fp8(name):
        return head_is_fp8 if name.startswith("mtp.") else ".layers." in name

    fp8, twin = write_twins(MULTIMODAL, tmp_path, scheme, is_fp8)
    target, head = load_both(fp8)
    for narrow, wide in zip((target, head), load_both(twin), strict=True):
        assert_same_values(narrow, wide)
    assert fp8_names(head) == (HEAD_LAYER | {"fc.weight"} if head_is_fp8 else set())


@pytest.mark.slow
def test_an_unquantized_head_drafts_for_an_fp8_target_as_for_its_twin(tiny_hybrid, tmp_path):
    """A head that was skipped or misread would still give the right text, so the drafts are compared."""
    folders = write_twins(tiny_hybrid, tmp_path, SCHEMES["fp8 blocks"], lambda n: as_released(n) and "mtp" not in n)
    drafts = []
    for folder in folders:
        with LLM(folder, speculative_config={"method": "mtp", "num_speculative_tokens": 2}, **SIZES) as llm:
            recorder = Recorder(llm)
            llm.generate({"prompt_token_ids": [5, 9, 2]}, SamplingParams(seed=0, max_tokens=16, ignore_eos=True))
            drafts.append([drafted for _, _, drafted in recorder.rounds()])
    np.testing.assert_equal(*drafts)
    assert len({token for drafted in drafts[0] for token in drafted}) > 8


def test_convert_keeps_the_head_and_its_fp8_values(tmp_path):
    fp8, _ = write_twins(MULTIMODAL, tmp_path, SCHEMES["fp8 blocks"], as_released)
    native = convert(fp8, tmp_path / "native")
    for folder in native, convert(native, tmp_path / "again"):
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), load_both(folder), load_both(fp8))
        assert open_checkpoint(folder).config == open_checkpoint(fp8).config
        assert open_mtp_head(open_checkpoint(folder)).config == open_checkpoint(fp8).config.mtp_head()


def test_convert_reads_the_dtype_of_the_text_config(tmp_path):
    source = write_hybrid(tmp_path / "source")
    text = json.loads((source / "config.json").read_text()) | {"dtype": "bfloat16"}
    (source / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    (target, _), (expected, _) = load_both(convert(source, tmp_path / "native")), load_both(source, jnp.bfloat16)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b.astype(jnp.float32)), target, expected)


def test_a_converted_model_without_a_head_says_so(tmp_path):
    native = convert(write_hybrid(tmp_path / "source", has_head=False), tmp_path / "native")
    with pytest.raises(ValueError, match="needs an MTP head, and this checkpoint has none"):
        LLM(native, speculative_config={"method": "mtp"})


def test_a_checkpoint_whose_tower_was_removed_says_how_to_load_it_and_converts(tmp_path):
    source = write_hybrid_without_its_tower(tmp_path / "source")
    with pytest.raises(ValueError, match=r"lack 'model\.visual.*set language_model_only"):
        LLM(source, **SIZES)
    native = convert(source, tmp_path / "native", "--language-model-only")
    jax.tree.map(np.testing.assert_array_equal, load_both(native), load_both(write_hybrid(tmp_path / "text")))


@pytest.mark.parametrize(
    ("quantization", "target_gb", "head_gb"), [(None, 54.7, 0.85), (by_blocks((128, 128)).config, 30.4, 0.48)]
)
def test_random_weights_at_the_27b_shape_have_the_published_size(quantization, target_gb, head_gb, tmp_path):
    """In the FP8 release the tower, the gates, the embedding, the LM head and the MTP head's `fc` stay in bf16."""
    (tmp_path / "config.json").write_text(json.dumps(MULTIMODAL_27B | {"quantization_config": quantization}))
    model = open_checkpoint(tmp_path)
    for checkpoint, gigabytes in (model, target_gb), (open_mtp_head(model), head_gb):
        scales, specs = stored_scales(checkpoint, random=True), checkpoint.config.weights()
        assert Placement(stored_scales=scales).size(specs, "bfloat16") / 1e9 == pytest.approx(gigabytes, rel=0.01)
        grids = {tuple(np.divide(spec.shape, scales[spec.name])) for spec in specs if spec.name in scales}
        assert grids == ({(128, 128)} if quantization else set())
