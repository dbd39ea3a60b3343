"""A request's tokens and pages reach the device whole, however they are cut into launches."""

import jax
import numpy as np
import pytest

from jaxspec import SamplingParams
from jaxspec.bench.models import loop_of
from jaxspec.engine.device import plans
from jaxspec.engine.device.programs import ASSIGN_PAGES
from jaxspec.engine.scheduling.batches import Lease
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.step.admit import admit
from tests.engine.harness import Job, generate, text, tokens_of
from tests.sampling.slots import make_request

GPU_LIMITS = Limits(20_000, 4, 2048, 64, 4096, padding_is_cheap=True)


@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [([1], [2]), ([9000], [2]), ([5000, 3], [2]), ([9000, 3], [32]), ([3, 4, 5], [32]), ([17_000], [32, 32])],
)
def test_prompts_are_sent_in_the_smallest_admission_that_holds_them(lengths, sizes):
    requests = [make_request(text(length, length), [], SamplingParams()) for length in lengths]
    leases = [Lease(request, slot, len(request.tokens), 0, False) for slot, request in enumerate(requests)]
    admissions = list(plans.admissions(leases, GPU_LIMITS, vocab_size=250))
    assert [len(admission.slots) for admission in admissions] == sizes
    slots = plans.blank_slots(GPU_LIMITS.num_slots, GPU_LIMITS.max_model_len)
    for admission in admissions:
        slots = jax.jit(admit)(slots, admission)
    for slot, request in enumerate(requests):
        assert np.asarray(slots.tokens)[slot, : int(slots.lengths[slot])].tolist() == request.tokens


def test_a_prompts_pages_need_no_launch_of_their_own(make_llm, alone):
    jobs, llm = [Job(text(30), 1)], make_llm()
    loop_of(llm).runner.programs.compiled[ASSIGN_PAGES] = None  # A launch of it would raise.
    assert tokens_of(generate(llm, jobs)) == alone(jobs)


def test_pages_that_do_not_fit_in_the_admission_follow_it(make_llm, alone, monkeypatch):
    jobs = [Job(text(30), 8), Job(text(9, seed=1), 8)]
    expected = alone(jobs)
    monkeypatch.setattr(plans, "PAGE_ENTRIES", 3)
    assert tokens_of(generate(make_llm(), jobs)) == expected
