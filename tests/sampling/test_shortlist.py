"""The sampler's short cuts give the very tokens that the long way gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import SamplingParams
from jaxspec.engine.device.launching import OVERLAPPED
from jaxspec.sampling import sampler
from jaxspec.sampling.chunks import CHUNK
from jaxspec.sampling.shortlist import HIGHEST, best_in_nucleus, best_in_top_k
from tests.sampling.slots import all_rows, make_request, make_slots

ROWS, WIDTH, VOCAB = 32, 4, 1500
NOISE = np.random.default_rng(0).standard_normal((ROWS, WIDTH, VOCAB), np.float32)
LOGITS = {
    "smooth": 2 * NOISE,
    "tied": NOISE.round(),
    "one chunk": NOISE + 12 * (np.arange(VOCAB) // CHUNK == 5),
    "flat": 0 * NOISE,
    "in bf16": np.float32((2 * NOISE).astype(jnp.bfloat16)),
    "three tokens": np.where(np.isin(np.arange(VOCAB), (0, 700, VOCAB - 1)), NOISE, -np.inf),
}
USUAL = [{"top_p": 0.9}, {"top_p": 0.8, "temperature": 0.6}, {"top_p": 0.9, "temperature": 0}, {}, {"min_p": 1e-3}]
CHAT = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}
SMALL_TOP_K = [CHAT, {"top_k": 64}, {"top_k": 1}, {"top_k": 9, "min_p": 0.3, "top_p": 0.9}, {"temperature": 0}]
SCORED = {"logprobs": 2}
MIXES = {
    "usual": USUAL,
    "a narrow nucleus": [*USUAL, {"top_p": 0.01}, {"min_p": 0.9, "top_p": 0.5}],
    "top-k": [*USUAL, {"top_k": 2}],
    "small top-k": SMALL_TOP_K,
    "a large top-k": [*SMALL_TOP_K, {"top_k": 65}],
    "penalties": [CHAT, {"top_p": 0.9, "repetition_penalty": 1.3}, {"frequency_penalty": -2, "temperature": 0}],
    "a bias": [*USUAL, {"logit_bias": {7: 100}}],
}


@pytest.fixture(autouse=True)
def shortlists_for_a_small_vocabulary(monkeypatch):
    monkeypatch.setattr(sampler, "LARGE_VOCABULARY", 0)


def slots_for(mix):
    params = [SamplingParams(**mix[row % len(mix)]) for row in range(ROWS)]
    return make_slots(
        [make_request([1], [0, 700, 700], each, noise_key=key) for key, each in enumerate(params)], VOCAB, 16
    )


def top_k_alone(logits, slots):
    return best_in_top_k(logits, all_rows(slots))


def both_ways(logits, slots):
    rows, drafts = all_rows(slots), jnp.zeros((ROWS, WIDTH - 1), jnp.int32)
    return sampler.sample(logits, drafts, rows), sampler.draw(sampler.process(logits, drafts, rows), rows)


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_tokens_are_those_of_the_search(device, mix, monkeypatch):
    monkeypatch.setattr(sampler, "LARGE_BATCH_LOGITS", 0)
    slots = jax.device_put(slots_for(MIXES[mix]), jax.devices(device)[0])
    for logits in LOGITS.values():
        np.testing.assert_array_equal(*jax.jit(both_ways, compiler_options=OVERLAPPED)(logits, slots))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_top_k_needs_no_search_at_a_real_size(device):
    logits = 3 * np.random.default_rng(1).standard_normal((ROWS, WIDTH, 32_003), np.float32)
    slots = jax.device_put(slots_for([*SMALL_TOP_K[1:], CHAT | {"presence_penalty": 0}]), jax.devices(device)[0])
    tokens, found = jax.jit(top_k_alone)(logits, slots)
    assert found.all()
    np.testing.assert_array_equal(tokens, jax.jit(both_ways)(logits, slots)[1])


@pytest.mark.parametrize(("ties", "is_found"), [(HIGHEST - 1, True), (HIGHEST + 1, False)])
def test_top_k_says_when_more_tokens_tie_than_it_holds(ties, is_found):
    logits = jnp.broadcast_to(jnp.float32(np.arange(VOCAB) < ties), NOISE.shape)
    assert (jax.jit(top_k_alone)(logits, slots_for([{"top_k": 2}]))[1] == is_found).all()


def test_the_single_branch_of_a_gpu_gives_what_two_give(monkeypatch):
    drafts = jnp.zeros((ROWS, WIDTH - 1), jnp.int32)

    def on(platform):
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda **ways: ways[platform]())
        program = jax.jit(lambda logits, slots: sampler.sample_and_score(logits, drafts, all_rows(slots)))
        mixes = [[{"temperature": 0}], [{"temperature": 0}, {}], USUAL]
        return [program(LOGITS["smooth"], slots_for(mix + more)) for mix in mixes for more in ([], [mix[0] | SCORED])]

    jax.tree.map(np.testing.assert_array_equal, on("default"), results := on("cpu"))
    assert [bool(logprobs.top.any()) for _, logprobs in results] == [False, True] * 3


def test_in_64_bit_mode_too(monkeypatch):
    monkeypatch.setattr(sampler, "LARGE_BATCH_LOGITS", 0)
    with jax.enable_x64():
        np.testing.assert_array_equal(*jax.jit(both_ways)(LOGITS["smooth"], slots_for(USUAL)))


def test_it_says_whether_one_of_the_eight_best_is_inside():
    logits, scores = LOGITS["smooth"], np.roll(NOISE, 1, axis=0) + NOISE
    rows = all_rows(slots_for([{"top_p": 0.2}]))
    inside = np.isfinite(sampler.process(jnp.asarray(logits), jnp.zeros((ROWS, WIDTH - 1), jnp.int32), rows))
    tokens, found = jax.jit(lambda *both: best_in_nucleus(*both, rows))(logits, scores)
    want = np.take_along_axis(inside, np.argsort(-scores)[..., :8], axis=-1).any(axis=-1)
    assert 0.1 < want.mean() < 0.9
    np.testing.assert_array_equal(found, want)
    np.testing.assert_array_equal(tokens[want], np.where(inside, scores, -np.inf).argmax(axis=-1)[want])
