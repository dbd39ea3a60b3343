"""A large prefill skips the last MLP and the LM head for tokens that get no logits."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.loading.random import random_weights
from jaxspec.specs.caches import CacheSizes, arrays_of
from jaxspec.specs.token_batch import TokenBatch, Wanted
from jaxspec.step.prefill import MIN_SKIPPING_TOKENS
from jaxspec_kernels.attention import Segments
from tests.engine.harness import text
from tests.step.test_no_sync import CONFIG
from tests.tiny import write_model


@pytest.mark.parametrize(
    ("is_all", "taps", "finished"), [(False, (0, 1), [3, 9]), (True, (), range(16)), (False, (2,), range(16))]
)
def test_only_wanted_tokens_are_finished_unless_a_drafter_taps_the_last_state(is_all, taps, finished):
    weights = random_weights(CONFIG, jnp.float32, seed=0)
    caches = CacheSizes(1, 1, 64, jnp.float32).zeros(arrays_of(CONFIG.caches(), 64))
    tokens, segments = jnp.arange(16)[None], Segments(jnp.zeros((1, 1), int), *jnp.array([[0], [0], [16]]))
    whole, ours = (
        CONFIG.forward(weights, caches, TokenBatch(tokens, segments, wanted=wanted), "xla", taps)
        for wanted in (None, Wanted(jnp.array([9, 3]), jnp.array(is_all)))
    )
    is_finished = np.isclose(ours.hidden, whole.hidden, atol=1e-5).all(axis=-1)[0]
    assert np.flatnonzero(is_finished).tolist() == list(finished)
    np.testing.assert_allclose(ours.features, whole.features, atol=1e-5)
    np.testing.assert_allclose(ours.caches, whole.caches, atol=1e-5)


def test_logprobs_are_those_of_small_passes(tmp_path):
    write_model(tmp_path, max_positions=2048)
    options = {"dtype": "float32", "max_num_seqs": 4, "enable_prefix_caching": False}
    large, small = (LLM(tmp_path, max_num_batched_tokens=n, **options) for n in (MIN_SKIPPING_TOKENS, 256))
    prompts = [list(text(length, seed=length)) for length in (1200, 450, 360)]  # None ends in the first pass.

    def logprobs(llm, prompt_logprobs):
        params = SamplingParams(max_tokens=2, seed=0, logprobs=0, prompt_logprobs=prompt_logprobs)
        outputs = llm.generate(prompts, params)
        scores = [at for out in outputs for at in [*(out.prompt_logprobs or [])[1:], *out.outputs[0].logprobs]]
        return [(token, entry.logprob) for at in scores for token, entry in at.items()]

    for prompt_logprobs in (None, 0):
        np.testing.assert_allclose(logprobs(large, prompt_logprobs), logprobs(small, prompt_logprobs), atol=1e-3)
