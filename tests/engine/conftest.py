"""Engines with equal sizes share their compiled programs, so these tests keep to one set of sizes."""

import functools

import pytest

from jaxspec import LLM
from tests.engine.harness import SIZES

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("dflash", "eagle", "dspark")]


@pytest.fixture(params=["ngram", "draft_model", "eagle3", *SLOW])
def drafter(request, tiny_draft, tiny_heads):
    """The `speculative_config` of each drafter that the engine must be right for. Add new kinds here."""
    others = {"ngram": {"method": "ngram", "prompt_lookup_min": 1}, "draft_model": {"model": tiny_draft}}
    return others.get(request.param) or {"model": tiny_heads[request.param]}


@pytest.fixture(scope="session")
def make_llm(tiny_model):
    def make(drafter=None, depth=3, model=tiny_model, **options):
        speculative = drafter and drafter | {"num_speculative_tokens": depth}
        return LLM(model, speculative_config=speculative, **SIZES | options)

    return make


@pytest.fixture(scope="session")
def alone(make_llm):
    """The tokens that each job gives when it runs alone, with no drafter, cache or run-ahead."""
    llm = make_llm(enable_prefix_caching=False, async_scheduling=False)

    @functools.cache
    def run(job):
        return llm.generate(job.prompt, job.params)[0].outputs[0].token_ids

    return lambda jobs: [run(job) for job in jobs]
