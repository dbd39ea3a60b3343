"""Engines with equal sizes share their compiled programs, so these tests keep to one set of sizes."""

import functools

import pytest

from jaxspec import LLM
from tests.engine.harness import SIZES


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


SINGLE = ["ngram", "draft_model", "eagle3", *slow("dflash", "eagle", "dspark")]


@pytest.fixture(scope="session")
def configs(tiny_draft, tiny_heads):
    configs = {name: {"model": folder} for name, folder in (tiny_heads | {"draft_model": tiny_draft}).items()}
    auto = {f"auto+{name}": config | {"method": "auto", "num_learned_tokens": 2} for name, config in configs.items()}
    auto["auto"] = {"method": "auto"}
    return configs | auto | {"ngram": {"method": "ngram", "prompt_lookup_min": 1}}


@pytest.fixture(params=[*SINGLE, "auto+draft_model", *slow("auto", "auto+eagle3")])
def drafter(request, configs):
    """The `speculative_config` of each drafter that the engine must be right for. Add new kinds here."""
    return configs[request.param]


@pytest.fixture(params=SINGLE)
def single_drafter(request, configs):
    """Those whose drafts depend only on the request's text, and not on its record or on other requests."""
    return configs[request.param]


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
