"""A cache that a length cannot roll back holds exactly the accepted tokens, whatever the engine does."""

import functools
import json
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.drafters.methods import DRAFTERS
from jaxspec.drafters.ngram import NgramLookup
from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.models.families import FAMILIES
from jaxspec.models.llama import Llama
from jaxspec.sampling.verifiers import Drafts
from jaxspec.specs.caches import CacheSizes, arrays_of
from jaxspec.specs.token_batch import TokenBatch
from jaxspec_kernels.attention import Segments
from tests.engine.harness import (
    MAX_LEN,
    SMALL_CHUNKS,
    Job,
    generate,
    metrics_of,
    script_depths,
    text,
    tighten,
    tokens_of,
)
from tests.models import running_sum
from tests.tiny import write_model

LOOKUP = {"method": "ngram"}
# More than there are slots, so slots are reused. The first token identifies the job, and some jobs end on a stop.
JOBS = [
    Job((number, *text(length, seed=number)), max_tokens, stop_ids=tuple(range(number % 3 * 12)))
    for number, (length, max_tokens) in enumerate(
        [(0, 30), (6, 25), (16, 1), (8, 2), (19, 27), (32, 9), (4, 28), (9, 30)]
    )
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("running-sum"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "running_sum", "architectures": None}))
    with mock.patch.dict(FAMILIES, running_sum=running_sum.FAMILY):
        yield folder


@pytest.fixture(scope="module")
def expected(model):
    """Each job's tokens, from a pass over the whole text for every token, with the sum computed in NumPy."""
    checkpoint = open_checkpoint(model)
    layers, weights = Llama(**vars(checkpoint.config)), load_weights(checkpoint, jnp.float32)
    logits_of = jax.jit(functools.partial(layers.logits, weights, kernels="xla"))

    @jax.jit
    def hidden_states(tokens):
        caches = CacheSizes(1, 1, MAX_LEN, jnp.float32).zeros(arrays_of(layers.caches(), MAX_LEN))
        zero = jnp.zeros(1, jnp.int32)
        return layers.forward(
            weights, caches, TokenBatch(tokens[None], Segments(zero[None], zero, zero, zero + MAX_LEN)), "xla"
        ).hidden[0]

    def run(job):
        tokens, output = list(job.tokens), []
        while len(output) < job.max_tokens and not set(output) & set(job.stop_ids):
            *earlier, last = np.asarray(hidden_states(np.pad(tokens, (0, MAX_LEN - len(tokens)))))[: len(tokens)]
            total = sum(running_sum.DECAY**age * state for age, state in enumerate(reversed(earlier)))
            output.append(int(logits_of(last + total / 2).argmax()))
            tokens.append(output[-1])
        return output

    return [run(job) for job in JOBS]


@dataclass(frozen=True)
class KnowsTheText(NgramLookup):
    """Drafts the true text, with a mistake at a place that varies with the length, so every accepted count occurs."""

    texts: tuple[tuple[int, ...], ...] = ()

    def propose(self, weights, state, rows, usable, depth, choose):
        truth = jnp.array(self.texts)[rows.history(1), rows.next_positions(depth)]
        return Drafts(truth ^ (jnp.arange(depth) == (rows.lengths**2 // 7 % 4)[:, None])), state


@pytest.fixture
def drafting_llm(make_llm, model, expected, monkeypatch):
    texts = tuple((*job.tokens, *output, *[0] * MAX_LEN)[:MAX_LEN] for job, output in zip(JOBS, expected, strict=True))
    monkeypatch.setitem(DRAFTERS, "ngram", lambda *_: KnowsTheText(1, 1, texts))
    return functools.partial(make_llm, LOOKUP, model=model)


def test_the_sum_matters_and_some_jobs_stop_early(alone, expected):
    assert sum(ours != plain for ours, plain in zip(expected, alone(JOBS), strict=True)) >= 6
    assert sum(1 < len(output) < job.max_tokens for job, output in zip(JOBS, expected, strict=True)) >= 2


@pytest.mark.parametrize("event", ["nothing", "small chunks", "preemption", "changing depth"])
def test_the_text_is_that_of_the_whole_sum_at_every_accepted_count(drafting_llm, expected, event):
    llm = drafting_llm(**SMALL_CHUNKS if event == "small chunks" else {})
    if event == "preemption":
        tighten(llm)
    if event == "changing depth":
        script_depths(llm, [3, 0, 3, 3, 0, 0])
    outputs = generate(llm, JOBS)
    assert tokens_of(outputs) == expected
    histograms = [output.metrics.speculative_decoding.acceptance_histogram or [0] * 4 for output in outputs]
    assert np.sum(histograms, axis=0).all()
    assert (metrics_of(llm)["num_preemptions"] > 0) == (event == "preemption")


def test_a_repeated_prompt_is_served_from_a_snapshot(drafting_llm, expected):
    llm = drafting_llm()
    generate(llm, JOBS)
    again = generate(llm, JOBS)
    assert tokens_of(again) == expected
    assert [output.num_cached_tokens for output in again] == [0, 0, 0, 0, 0, 16, 0, 0]


def test_what_needs_a_cache_that_rolls_back_is_refused(make_llm, model):
    with pytest.raises(ValueError, match="recurrent layers cannot be a draft model"):
        make_llm({"model": model})
