"""A step's work follows the lengths of its requests, and not `max_model_len`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import SamplingParams
from jaxspec.drafters.ngram import NgramLookup
from jaxspec.engine.device import plans
from jaxspec.engine.device.transfer import PackedArrays
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.sampling.adjust import adjust
from jaxspec.sampling.rows import NARROWEST_SCAN, scan_widths
from tests.engine.harness import PAGE, Job, Recorder, generate, text
from tests.sampling.slots import all_rows, make_request, make_slots

LONGEST = 5 * NARROWEST_SCAN
# Each fills a scan width exactly, or needs the next one.
LENGTHS = [NARROWEST_SCAN, NARROWEST_SCAN + 1, 4 * NARROWEST_SCAN, 4 * NARROWEST_SCAN + 1, LONGEST]


def test_a_plan_holds_one_word_for_each_row():
    limits = Limits(131072, 256, 2048, 64, 4096, has_context_buckets=False)
    assert PackedArrays.pack(plans.decode_plan([], limits, 256, limits.table_width(1))).words.size == 256


def test_each_page_is_sent_to_the_device_once(make_llm):
    recorder = Recorder(llm := make_llm())
    generate(llm, [Job(text(9), 20)])
    columns = [entry.column for batch, _ in recorder.steps for entry in batch.new_pages]
    assert columns == list(range((9 + 20 - 1) // PAGE))


def test_the_scan_is_the_narrowest_that_holds_the_live_rows():
    widths = scan_widths(LONGEST)
    slots = make_slots([make_request([1] * length, [], SamplingParams()) for length in LENGTHS], 8, LONGEST)
    for last, width in enumerate([NARROWEST_SCAN, 4 * NARROWEST_SCAN, 4 * NARROWEST_SCAN, LONGEST, LONGEST]):
        rows = all_rows(slots._replace(running=jnp.arange(len(LENGTHS)) <= last))
        assert widths[rows.smallest_width_index(widths, rows.lengths)] == width


@jax.jit
def drafts_of(slots):
    return NgramLookup(2, 2).propose(
        {}, jnp.zeros(1, jnp.int32), all_rows(slots), jnp.ones(1, int), 1, lambda *_: None
    )[0]


@jax.jit
def penalized_zeros(slots):
    return adjust(jnp.zeros((1, 1, 8)), jnp.zeros((1, 0), jnp.int32), all_rows(slots))[0, 0]


@pytest.mark.parametrize("length", LENGTHS)
def test_lookup_and_penalties_reach_the_last_token_at_every_width(length):
    output = [*[1] * (length - 6), 2, 3, 4, 2, 3]
    slots = make_slots([make_request([0], output, SamplingParams(frequency_penalty=1))], 8, LONGEST)
    assert drafts_of(slots).tokens.tolist() == [[4]]
    np.testing.assert_array_equal(-penalized_zeros(slots), np.bincount(output, minlength=8))


@pytest.mark.parametrize("length", LENGTHS)
def test_a_prediction_is_searched_to_its_end_from_a_short_text(length):
    prediction = [*[1] * (length - 3), 2, 3, 4]
    slots = make_slots([make_request([0], [5, 2, 3], SamplingParams(), prediction=prediction)], 8, LONGEST)
    assert drafts_of(slots).tokens.tolist() == [[4]]
