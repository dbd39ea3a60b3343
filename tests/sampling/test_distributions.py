"""Both verifiers emit the target's distribution. Target and drafter are Markov chains over three tokens."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

from jaxspec import SamplingParams
from jaxspec.sampling.noise import Stream
from jaxspec.sampling.verifiers import Drafts, RejectionVerifier, Verifier
from tests.sampling.slots import all_rows, make_request, make_slots

# Row i is the distribution after token i. Every text starts from token 0.
TARGET = np.array([[0.1, 0.5, 0.4], [0.6, 0.1, 0.3], [0.3, 0.3, 0.4]])
DRAFT = np.array([[0.6, 0.35, 0.05], [0.2, 0.3, 0.5], [0.1, 0.7, 0.2]])
REDUCED = (2, 0)
TEXTS, DEPTH, ROUNDS, TEMPERATURE = 20_000, 2, 4, 0.7
FITS, MISFITS = 1e-4, 1e-12  # p-values


class SharedNoise(RejectionVerifier):
    draft_stream = Stream.TOKEN


class ArgmaxScoredAsSampled(RejectionVerifier):
    def draft_distribution(self, drafts, rows, vocab):
        return RejectionVerifier(samples_drafts=True).draft_distribution(drafts, rows, vocab)


class ResamplesFromTarget(RejectionVerifier):
    def residual(self, p, q):
        return p


CORRECT = {
    f"{name}-{drafts}": (kind(samples_drafts=drafts != "argmax"), REDUCED if drafts == "reduced" else None)
    for name, kind in {"coupled": Verifier, "standard": RejectionVerifier}.items()
    for drafts in ("sampled", "argmax", "reduced")
}
each_verifier = pytest.mark.parametrize("name", CORRECT)


def one_round(verifier, ids, slot, keys, lengths, last):
    slots = slot._replace(lengths=lengths, settings=slot.settings._replace(key=keys))
    rows = all_rows(jax.tree.map(lambda x: jnp.broadcast_to(x, (TEXTS, *x.shape[1:])), slots))
    ids = None if ids is None else jnp.array(ids)
    tokens, draft_logits = [last], []
    for offset in range(DEPTH):
        logits = TEMPERATURE * jnp.log(DRAFT)[tokens[-1]]
        draft_logits.append(logits if ids is None else logits[:, ids])
        tokens.append(verifier.choose_draft(rows, draft_logits[-1], offset, ids))
    fed = jnp.stack(tokens, axis=1)
    return verifier.verify(
        TEMPERATURE * jnp.log(TARGET)[fed], Drafts(fed[:, 1:], jnp.stack(draft_logits, 1), ids), rows
    )


@functools.cache
def simulate(verifier, ids=None):
    """Each text's first tokens, over several rounds so that noise used twice would show, and its first round's luck."""
    slot = make_slots([make_request([0], [], SamplingParams(temperature=TEMPERATURE))], vocab=3, length=1)
    slot = narrowed(slot)
    keys = np.random.default_rng(0).integers(2**32, size=(TEXTS, 2), dtype=np.uint32)
    step = jax.jit(functools.partial(one_round, verifier, ids, slot, keys))
    texts, lengths = np.zeros((TEXTS, 1 + ROUNDS * (DEPTH + 1)), np.int32), np.ones(TEXTS, np.int32)
    each, accepted = np.arange(TEXTS), []
    for _ in range(ROUNDS):
        verdict = jax.device_get(step(lengths, texts[each, lengths - 1]))
        texts[each[:, None], lengths[:, None] + np.arange(DEPTH + 1)] = verdict.tokens
        lengths = lengths + verdict.accepted + 1
        accepted.append(verdict.accepted)
    return texts[:, 1 : 1 + ROUNDS], accepted[0]


def narrowed(slot):
    """The lists of ids are empty, and at their full width would fill the memory."""
    return jax.tree.map(lambda x: x[:, :2] if x.ndim == 2 else x, slot)


def fit(outcomes, probabilities):
    return chisquare(np.bincount(outcomes, minlength=probabilities.size), len(outcomes) * probabilities.ravel()).pvalue


def marginal(position):
    return np.linalg.matrix_power(TARGET, position + 1)[0]


def position_fits(texts):
    return [fit(texts[:, i], marginal(i)) for i in range(ROUNDS)]


def pair_fits(texts):
    return [fit(3 * texts[:, i] + texts[:, i + 1], marginal(i)[:, None] * TARGET) for i in range(ROUNDS - 1)]


@each_verifier
def test_each_position_follows_the_target(name):
    assert min(position_fits(simulate(*CORRECT[name])[0])) > FITS


@each_verifier
def test_successive_tokens_follow_the_target(name):
    assert min(pair_fits(simulate(*CORRECT[name])[0])) > FITS


@each_verifier
def test_the_bonus_token_follows_the_target(name):
    texts, accepted = simulate(*CORRECT[name])
    last_draft, bonus = texts[accepted == DEPTH, DEPTH - 1 : DEPTH + 1].T
    assert len(bonus) > 100
    assert min(fit(bonus[last_draft == token], TARGET[token]) for token in set(last_draft)) > FITS


@each_verifier
def test_drafts_are_accepted_as_often_as_theory_says(name):
    verifier, ids = CORRECT[name]
    p, q = TARGET[0], DRAFT[0] * np.isin(range(3), ids or range(3))
    q = q / q.sum() if verifier.samples_drafts else np.eye(3)[q.argmax()]
    if isinstance(verifier, RejectionVerifier):
        rate = np.minimum(p, q).sum()
    else:  # the chance that two Gumbel-max draws with the same noise agree
        rate = sum(1 / np.maximum(p / p[i], q / q[i]).sum() for i in np.flatnonzero(q))
    assert fit(simulate(verifier, ids)[1] > 0, np.array([1 - rate, rate])) > FITS


@pytest.mark.parametrize(
    "verifier",
    [SharedNoise(), ArgmaxScoredAsSampled(samples_drafts=False), ResamplesFromTarget()],
    ids=lambda verifier: type(verifier).__name__,
)
def test_the_usual_mistakes_are_caught(verifier):
    texts, _ = simulate(verifier)
    assert min(position_fits(texts)) < MISFITS
    assert min(pair_fits(texts)) < MISFITS
