"""Every verified position is processed as a sort-based statement in NumPy says, counting the drafts before it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from jaxspec import SamplingParams
from jaxspec.sampling import filters
from jaxspec.sampling.sampler import process
from jaxspec.sampling.verifiers import Drafts, RejectionVerifier, Verifier
from tests.sampling.slots import all_rows, make_request, make_slots

VOCAB, DEPTH, ROWS = 50, 3, 16
STOP_IDS = [0, 3, VOCAB - 1]
PENALTIES = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.5}
OPTIONS = [
    {},
    *({"temperature": value} for value in (0, 1e-5, 0.3, 2)),
    *({"top_k": value} for value in (-1, 1, 2, 7, VOCAB - 1, VOCAB, 2**70)),
    *({"top_p": value} for value in (1e-300, 1e-40, 1e-9, 0.31, 0.93)),
    *({"min_p": value} for value in (1e-300, 0.05, 0.6, 1)),
    *({name: value} for name in ("presence_penalty", "frequency_penalty") for value in (-2, 0.5)),
    *({"repetition_penalty": value} for value in (1e-20, 0.5, 1.3, 1e20)),
    *({"min_tokens": value} for value in (1, 5, 7)),
    {"logit_bias": {0: 3.5, 2: -math.inf, 4: -100, VOCAB - 1: 100}},
    {"allowed_token_ids": [0, 4, 4, VOCAB - 1]},
    {"allowed_token_ids": [1, 2], "top_k": 5, "top_p": 0.99},
    {"temperature": 0, "top_k": 1, "top_p": 0.1, "min_p": 0.9},
    {"temperature": 0.6, "min_p": 0.02, "top_k": 9, "top_p": 0.83},
    PENALTIES | {"logit_bias": {1: 4, 2: -4}, "min_tokens": 6, "allowed_token_ids": range(30), "top_p": 0.77},
]
RANDOM = np.random.default_rng(0)
NOISE = RANDOM.standard_normal((ROWS, DEPTH + 1, VOCAB)).astype(np.float32)
LOGITS = {"smooth": 2 * NOISE, "tied": NOISE.round(), "flat": 0 * NOISE, "negative": NOISE - 40, "steep": 1e4 * NOISE}
PROMPTS = [RANDOM.integers(12, size=1 + row % 5).tolist() for row in range(ROWS)]
OUTPUTS = [RANDOM.integers(6, size=row % 8).tolist() for row in range(ROWS)]
DRAFTS = RANDOM.integers(6, size=(ROWS, DEPTH), dtype=np.int32)


def stated(logits, params, prompt, output):
    x = logits.astype(np.float64)
    if params.allowed_token_ids:
        x[np.setdiff1d(range(VOCAB), params.allowed_token_ids)] = -np.inf
    for token, bias in (params.logit_bias or {}).items():
        x[token] += bias
    if len(output) < params.min_tokens:
        x[STOP_IDS] = -np.inf
    for token in {*prompt, *output}:
        x[token] *= 1 / params.repetition_penalty if x[token] > 0 else params.repetition_penalty
        x[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty * (token in output)
    if params.temperature == 0:
        return x
    x /= params.temperature
    x[softmax(x) < np.float32(params.min_p) * softmax(x).max()] = -np.inf
    if 0 < params.top_k < VOCAB:
        x[x < np.sort(x)[-params.top_k]] = -np.inf
    if params.top_p < 1:
        descending = np.sort(x)[::-1]
        x[x < descending[np.searchsorted(softmax(descending).cumsum(), params.top_p)]] = -np.inf
    return x


def slots_for(params):
    rows = zip(PROMPTS, OUTPUTS, params, strict=True)
    requests = [make_request(*row, early_banned_ids=frozenset(STOP_IDS), noise_key=key) for key, row in enumerate(rows)]
    slots = jax.device_get(make_slots(requests, VOCAB, length=16))
    # Rejected drafts and earlier owners leave tokens past a row's end.
    return slots._replace(tokens=np.where(np.arange(16) < slots.lengths[:, None], slots.tokens, 20))


@jax.jit
def processed(logits, slots):
    return process(logits, jax.numpy.asarray(DRAFTS), all_rows(slots))


@jax.jit(static_argnums=0)
def verified(verifier, logits, slots):
    return verifier.verify(logits, Drafts(jax.numpy.asarray(DRAFTS)), all_rows(slots))


def expected(logits, params):
    def at(row, i):
        return stated(logits[row, i], params[row], PROMPTS[row], OUTPUTS[row] + DRAFTS[row, :i].tolist())

    return np.array([[at(row, i) for i in range(DEPTH + 1)] for row in range(ROWS)])


def check(params):
    slots = slots_for(params)
    for kind, logits in LOGITS.items():
        np.testing.assert_allclose(processed(logits, slots), expected(logits, params), 1e-5, 1e-5, err_msg=kind)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_an_option_matches_its_statement(options):
    check([SamplingParams(**options)] * ROWS)


@pytest.mark.parametrize("first", range(3))
def test_options_mix_in_one_batch(first):
    check([SamplingParams(**options) for options in (OPTIONS * 2)[first::3][:ROWS]])


def emitted(verdict):
    """The row, position and id of each token that a verdict lets through."""
    rows, positions = np.nonzero(np.arange(DEPTH + 1) <= np.asarray(verdict.accepted)[:, None])
    return rows, positions, np.asarray(verdict.tokens)[rows, positions]


each_verifier = pytest.mark.parametrize("verifier", [Verifier(), RejectionVerifier()], ids=["coupled", "standard"])


@each_verifier
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}], ids=str)
def test_a_verifier_chooses_from_the_processed_logits(verifier, options):
    logits = LOGITS["smooth"] + 9 * np.eye(VOCAB, dtype=np.float32)[np.pad(DRAFTS, [(0, 0), (0, 1)])]
    params = [SamplingParams(**PENALTIES, **options, min_tokens=4)] * ROWS
    rows, positions, tokens = emitted(verified(verifier, logits, slots_for(params)))
    assert set(positions) == set(range(DEPTH + 1))
    np.testing.assert_array_equal(tokens, expected(logits, params).argmax(axis=-1)[rows, positions])


@each_verifier
@pytest.mark.parametrize(("bias", "penalty"), [(-1e30, 1e20), (1e30, 1e-20)])
@pytest.mark.parametrize("temperature", [0, 1e-5, 1])
def test_extreme_options_together_still_choose_an_allowed_token(verifier, bias, penalty, temperature):
    options = {"allowed_token_ids": [2, 5], "logit_bias": {2: -math.inf, 5: bias}, "repetition_penalty": penalty}
    slots = slots_for([SamplingParams(**options, temperature=temperature, top_p=0.5)] * ROWS)
    assert set(emitted(verified(verifier, LOGITS["smooth"], slots))[2]) == {5}


@pytest.mark.parametrize("bits", [1, 4])
def test_the_search_finds_the_kth_logit_whatever_its_stride(bits):
    """A CPU runs only the first stride, and a GPU only the second."""
    rng = np.random.default_rng(0)
    logits = (rng.standard_normal((64, 1, 50)) * 10.0 ** rng.integers(-20, 30, (64, 1, 1))).astype(np.float32)
    logits[::2, :, ::3], logits[1::4] = -np.inf, -np.abs(logits[1::4])
    k = rng.integers(1, 30, (64, 1, 1))
    want = np.take_along_axis(-np.sort(-logits), k - 1, axis=-1)
    np.testing.assert_array_equal(filters._search(jnp.asarray(logits), 1, jnp.asarray(k), bits), want)
