"""An error in a recurrent state never goes away, so these outputs are long."""

import itertools
import random

import pytest

from jaxspec.loading.checkpoint import load_weights, open_folder
from jaxspec.loading.native.checkpoint import save_native
from tests.engine.harness import generate, metrics_of, script_depths, text
from tests.hybrid.harness import Job, acceptance_histogram, assert_same, make_llm, plain_decoder, with_pages
from tests.tiny import HEADS, write_unsure_hybrid

pytestmark = pytest.mark.slow

PAGE, MAX_LEN, DEPTHS = 16, 2240, [0, 1, 3, 7]
SIZES = {
    "max_model_len": MAX_LEN,
    "block_size": PAGE,
    "max_num_seqs": 2,
    "num_gpu_blocks_override": 2 * MAX_LEN // PAGE,
}
JOBS = [Job(text(70) + text(9, seed), length, seed) for seed, length in enumerate([2050, 2100, 60, 300], start=1)]
ATOL = 2e-4  # The model's logits are small, and so are the errors that a wrong state would cause.


@pytest.fixture(scope="module")
def tiny_hybrid(tmp_path_factory):
    return write_unsure_hybrid(tmp_path_factory.mktemp("unsure"))


@pytest.fixture(scope="module")
def tiny_heads(tmp_path_factory):
    """They were trained for another model. With small logits they follow the noise, and have long runs accepted."""
    folder = tmp_path_factory.mktemp("unsure-heads")
    for name in ("eagle3", "dflash"):
        head = open_folder(str(HEADS / name), HEADS / name)
        weights = load_weights(head, "float32")
        save_native(folder / name, head.config, weights | {"norm.weight": weights["norm.weight"] / 8})
    return {path.name: path for path in folder.iterdir()}


@pytest.fixture(scope="module")
def expected(tiny_hybrid):
    return plain_decoder(tiny_hybrid, **SIZES)(JOBS)


def test_with_a_new_depth_at_each_step_and_everything_else_at_once(tiny_hybrid, expected, drafter):
    llm = with_pages(make_llm(tiny_hybrid, drafter, max(DEPTHS), max_num_batched_tokens=8, **SIZES), 170)
    rng = random.Random(0)
    script_depths(llm, [DEPTHS[turn % 4] for turn in itertools.accumulate(rng.choices([1, 2, 3], k=997))])
    outputs = generate(llm, JOBS)
    assert_same(outputs, expected, ATOL)
    assert acceptance_histogram(outputs)[:5].all()
    assert metrics_of(llm)["num_preemptions"] > 0
    assert outputs[-1].num_cached_tokens == 64


@pytest.mark.parametrize("depth", [1, 2, 6, None])
def test_at_a_fixed_or_adaptive_depth(tiny_hybrid, expected, drafter, depth):
    assert_same(generate(make_llm(tiny_hybrid, drafter, depth, **SIZES), JOBS), expected, ATOL)
