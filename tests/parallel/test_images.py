"""Every device runs the whole vision tower, and its share of the language model."""

import pytest

from tests.engine.harness import generate
from tests.hybrid.harness import MTP, assert_same, make_llm
from tests.hybrid.test_images import JOBS


@pytest.mark.slow
def test_two_devices_give_what_one_does(tiny_vision_hybrid):
    whole, split = (make_llm(tiny_vision_hybrid, MTP, tensor_parallel_size=shards) for shards in (1, 2))
    for _ in range(2):
        assert_same(outputs := generate(split, JOBS), generate(whole, JOBS))
    assert any(output.num_cached_tokens for output in outputs)
