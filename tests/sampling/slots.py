"""Device state for tests that call the sampler or a drafter without an engine."""

import jax
import jax.numpy as jnp

from jaxspec.engine.device import plans
from jaxspec.engine.request import Request
from jaxspec.engine.scheduling.batches import Lease
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.sampling.rows import Rows
from jaxspec.step.admit import admit


def make_request(prompt, output, params, **fields):
    request = Request(list(prompt), params, max_length=10_000, **fields)
    request.tokens += output
    return request


def make_slots(requests, vocab, length):
    """One slot for each request, filled as the engine would fill it."""
    limits = Limits(length, len(requests), max_prefill_tokens=16, page_size=length, num_pages=len(requests))
    leases = [Lease(request, slot, len(request.tokens), 0, False) for slot, request in enumerate(requests)]
    slots = plans.blank_slots(len(requests), length)
    for admission in plans.admissions(leases, limits, vocab):
        slots = jax.jit(admit)(slots, admission)
    return slots


def all_rows(slots):
    count, length = slots.tokens.shape
    return Rows(slots, jnp.arange(count), jnp.zeros((count, 1), jnp.int32), context=length)
