"""Decides whether the next step prefills, decodes or does both.

Each step reads all the weights, however few tokens it has. A *mixed* step lets the decoding rows use a prefill's read.
"""

from collections.abc import Callable
from typing import Literal

from jaxspec.engine.scheduling.batches import MAX_PADDING_SEGMENTS, Chunk, Lease
from jaxspec.engine.scheduling.limits import Limits

Turn = Literal["prefill", "decode", "mixed"]

# A pass that is not full is *held* for more prompts, until one slot in this many is idle.
SLOTS_PER_HELD_PROMPT = 16
# It is also sent once this many steps have admitted nothing. Answers of equal length free no slot until they all end.
MAX_HELD_STEPS = 16


def next_turn(
    chunks: list[Chunk],
    ready: list[Lease],
    limits: Limits,
    *,
    num_waiting: int,
    num_free_slots: int,
    steps_since_admission: int,
    follows_prefill: bool,
    may_mix: Callable[[], bool],
) -> Turn:
    """`chunks` are what is left of the admitted prompts, and `ready` are the rows that could decode."""
    if not chunks or not ready:
        return "prefill" if chunks else "decode"
    has_streams = any(lease.request.streams for lease in ready)
    # If all waiting requests have a slot, the last of them decides when the batch ends. Full prefills reach it soonest.
    frees_slots_sooner = num_waiting > num_free_slots and 2 * len(ready) >= limits.num_slots
    scores_prompts = any(chunk.lease.request.lacks_prompt_logprobs for chunk in chunks)
    mixes = limits.mixed_segments > 0 and (has_streams or frees_slots_sooner) and not scores_prompts and may_mix()

    room = limits.prompt_segments_beside(len(ready)) if mixes else limits.segment_buckets[-1]
    padding = room - sum(limits.segments_for(chunk.end - chunk.start) for chunk in chunks)
    may_hold = len(chunks) < limits.num_slots // SLOTS_PER_HELD_PROMPT and steps_since_admission < MAX_HELD_STEPS
    if padding > 0 and num_waiting and not num_free_slots and may_hold:
        return "decode"  # The next free slots will fill the pass.
    if mixes and padding <= MAX_PADDING_SEGMENTS:
        return "mixed"
    return "decode" if has_streams and follows_prefill else "prefill"
