"""A prompt with two images against transformers, on the checkpoint that tests/models/record_images.py makes."""

import json
import math

import numpy as np
import pytest
from PIL import Image
from scipy.special import log_softmax

from jaxspec import LLM, SamplingParams
from jaxspec.config import EngineConfig
from jaxspec.images.placed import PlacedImage, rope_shifts
from jaxspec.images.reader import ImageReader
from jaxspec.loading.checkpoint import open_checkpoint
from jaxspec.loading.convert import convert
from jaxspec.models.families import parse_config
from tests.models.test_hybrid import OPTIONS, recorded
from tests.models.test_logits import FIXTURES

FOLDER = FIXTURES / "qwen3_5-images"
EXPECTED = recorded(FOLDER.name)
IMAGES = [Image.fromarray(EXPECTED[name]) for name in ("first_image", "second_image")]
PROMPT = {"prompt_token_ids": EXPECTED["prompt"], "multi_modal_data": {"image": IMAGES}}
GREEDY = {"temperature": 0, "max_tokens": 24, "detokenize": False}
SIZES = OPTIONS | {"max_model_len": 160, "max_num_batched_tokens": 32}  # so the first image spans three passes


def whole_text(output):
    return output.prompt_token_ids + list(output.outputs[0].token_ids)


@pytest.mark.parametrize("speculative", [None, {"method": "mtp", "num_speculative_tokens": 3}], ids=["plain", "mtp"])
def test_logprobs_and_greedy_text_match_transformers(speculative):
    with LLM(FOLDER, speculative_config=speculative, **SIZES) as llm:
        (output,) = llm.generate(PROMPT, SamplingParams(logprobs=20, prompt_logprobs=20, **GREEDY))
    assert whole_text(output) == EXPECTED["tokens"].tolist()
    ours = output.prompt_logprobs[1:] + output.outputs[0].logprobs
    for scores, expected in zip(ours, log_softmax(EXPECTED["logits"], axis=1), strict=True):
        np.testing.assert_allclose([score.logprob for score in scores.values()], expected[list(scores)], atol=1e-4)


def test_a_converted_checkpoint_keeps_its_tower_and_its_pixel_bounds(tmp_path):
    convert(str(FOLDER), tmp_path / "native", target=None, revision=None, dtype="auto", layout="native")
    with LLM(tmp_path / "native", **SIZES) as llm:
        assert whole_text(llm.generate(PROMPT, SamplingParams(**GREEDY))[0]) == EXPECTED["tokens"].tolist()
    with LLM(tmp_path / "native", language_model_only=True, **SIZES) as llm, pytest.raises(ValueError, match="only"):
        llm.generate(PROMPT)


def test_images_are_resized_as_in_transformers():
    reader = ImageReader(EngineConfig(model=str(FOLDER)), open_checkpoint(FOLDER).config.vision, FOLDER)
    grids = [reader.grid(Image.new("1", (width, height))) for height, width in EXPECTED["sizes"]]
    assert (np.array(grids) * 6).tolist() == EXPECTED["resized"].tolist()


def test_rope_s_positions_for_an_image_of_two_rows_and_three_columns():
    images = [PlacedImage(3, 2, 3, np.empty(0), b"")]
    assert (np.arange(11)[:, None] + rope_shifts(images, 0, 11)).T.tolist() == [
        [0, 1, 2, 3, 3, 3, 3, 3, 3, 6, 7],
        [0, 1, 2, 3, 3, 3, 4, 4, 4, 6, 7],
        [0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7],
    ]


def config_with(vision=None, rope=None):
    raw = json.loads((FOLDER / "config.json").read_text())
    raw["vision_config"] |= vision or {}
    raw["text_config"]["rope_parameters"] |= rope or {}
    return raw


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("vision", "deepstack_visual_indexes", [1]),
        ("vision", "hidden_act", "silu"),
        ("vision", "out_hidden_size", 29),
        ("vision", "num_heads", 6),
        ("vision", "num_position_embeddings", 24),
        ("vision", "patch_size", math.inf),
        ("rope", "mrope_interleaved", False),
        ("rope", "mrope_section", [3, 3]),
    ],
)
def test_a_tower_that_would_compute_something_else_is_refused(part, key, value):
    with pytest.raises(ValueError, match=key):
        parse_config(config_with(**{part: {key: value}}))
