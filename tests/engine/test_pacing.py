"""The turns that streams take. The clock is an argument, so nothing here is timed."""

import numpy as np
import pytest

from jaxspec import SamplingParams
from jaxspec.engine.pacing import UPDATES_PER_SECOND, Pacer
from jaxspec.engine.request import Request

STEPS_PER_SECOND = 100


def streams(count, takes_turns=True):
    return [Request([1], SamplingParams(), 2, streams=True, takes_turns=takes_turns) for _ in range(count)]


def turns_in_ten_seconds(requests):
    """Has a row for each step and a column for each request."""
    pacer, times = Pacer(), np.arange(10 * STEPS_PER_SECOND) / STEPS_PER_SECOND
    return np.array([[pacer.take_turn(request, now) for request in requests] for now in times])


@pytest.mark.parametrize("requests", [streams(16), streams(256, takes_turns=False)], ids=["few", "not on a loop"])
def test_a_stream_gets_every_step(requests):
    assert turns_in_ten_seconds(requests).all()


def test_many_streams_share_the_limit_and_none_waits_for_more_than_one_round_of_turns():
    turns = turns_in_ten_seconds(streams(256))
    assert turns.sum() == pytest.approx(10 * UPDATES_PER_SECOND, abs=256)
    longest_wait = max(np.diff(np.flatnonzero([*column, True])).max() for column in turns.T)
    assert longest_wait <= 256 / UPDATES_PER_SECOND * STEPS_PER_SECOND + 2


def test_the_first_and_the_last_update_never_wait():
    pacer, requests = Pacer(), streams(256)
    assert all(pacer.take_turn(request, 1.0) for request in requests)
    assert not pacer.take_turn(requests[-1], 1.01)
    requests[-1].finish("length")
    assert pacer.take_turn(requests[-1], 1.01)
