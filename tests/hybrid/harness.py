"""Runs the tiny hybrid model, and compares an engine's outputs with those of plain decoding."""

from typing import NamedTuple

import numpy as np

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import loop_of
from jaxspec.engine.scheduling.pages import PagePool
from tests.engine import harness

SIZES = harness.SIZES | {"max_model_len": 128, "num_gpu_blocks_override": 160}
MTP = {"method": "mtp"}
DEPTH = 3


class Job(NamedTuple):
    """It samples hotly, so that even a random drafter is sometimes accepted, since it shares the noise.

    With an odd seed it uses only three tokens. Lookup then finds matches, but the other drafters rarely do. Neither
    kind of text says much about the model's state, which is why `assert_same` compares the logprobs too.
    """

    tokens: tuple[int, ...]
    max_tokens: int = 24
    seed: int = 0
    stop_ids: tuple[int, ...] = ()
    images: tuple[bytes, ...] = ()

    @property
    def prompt(self):
        return {"prompt_token_ids": list(self.tokens), "multi_modal_data": {"image": self.images}}

    @property
    def params(self):
        sampling = {"temperature": 2, "seed": self.seed, "ignore_eos": True, "logprobs": 0}
        sampling |= {"allowed_token_ids": [10, 11, 12]} if self.seed % 2 else {}
        return SamplingParams(max_tokens=self.max_tokens, stop_token_ids=self.stop_ids, **sampling)


def make_llm(model, drafter=None, depth=DEPTH, **options):
    return LLM(model, speculative_config=drafter and drafter | {"num_speculative_tokens": depth}, **SIZES | options)


def plain_decoder(model, **options):
    """Returns a function that runs each job alone and once, with no drafter, prefix cache or run-ahead."""
    llm, outputs = make_llm(model, enable_prefix_caching=False, async_scheduling=False, **options), {}

    def run(jobs):
        outputs.update({job: harness.generate(llm, [job])[0] for job in jobs if job not in outputs})
        return [outputs[job] for job in jobs]

    return run


def logprobs_of(sample):
    return [scores[token].logprob for token, scores in zip(sample.token_ids, sample.logprobs, strict=True)]


def assert_same(outputs, expected, atol=1e-3):
    for ours, theirs in zip(outputs, expected, strict=True):
        for sample, plain in zip(ours.outputs, theirs.outputs, strict=True):
            assert sample.token_ids == plain.token_ids
            np.testing.assert_allclose(logprobs_of(sample), logprobs_of(plain), atol=atol)


def with_pages(llm, count):
    """Shrinks the scheduler's pool, which forces preemptions and needs no new programs."""
    loop_of(llm).scheduler.pool = PagePool(count)
    return llm


def acceptance_histogram(outputs):
    return np.sum([x for output in outputs if (x := output.metrics.speculative_decoding.acceptance_histogram)], axis=0)


def drafts_by_length(llm, job):
    """Runs one job, and returns its output and the drafts that were made at each length."""
    recorder = harness.Recorder(llm)
    (output,) = harness.generate(llm, [job])
    return output, {length: drafts for _, length, drafts in recorder.rounds()}
