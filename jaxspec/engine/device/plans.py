"""Turns the scheduler's batches into the padded arrays that the programs take.

Every array is newly allocated, because on a CPU the device may use the same memory and read it later.
"""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxspec.config import MAX_DEPTH
from jaxspec.engine.scheduling.batches import Chunk, Lease, PageEntry, SnapshotEntry
from jaxspec.engine.scheduling.limits import Limits, fit
from jaxspec.images.placed import PlacedImage, rope_shifts, shift_after
from jaxspec.sampling.rows import NO_TOKEN, Settings, Slots
from jaxspec.sampling_params import MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS, MAX_LISTED_TOKENS, MAX_STOP_TOKEN_IDS
from jaxspec.specs.draft_sources import DraftSource
from jaxspec.step.admit import Admission, Block, NewPages
from jaxspec.step.images import ImagePlan
from jaxspec.step.prefill import PrefillPlan
from jaxspec.step.snapshots import SnapshotCopy
from jaxspec.step.state import Plan

ADMISSION_TOKENS = 16384  # an admission's pieces hold this many together, so one with fewer has longer ones
PAGE_ENTRIES = 512  # the number of entries in one update of the page table
STORE_BLOCK = 256  # the number of tokens in one update of the store of outputs
MAX_STOP_IDS = MAX_STOP_TOKEN_IDS + 32  # room for the model's end tokens as well as the user's


def decode_plan(leases: list[Lease], limits: Limits, rows: int, table_width: int) -> Plan:
    slots = np.full(rows, limits.num_slots, np.int32)
    slots[: len(leases)] = [lease.slot for lease in leases]
    return Plan(slots, table_width)


def new_pages(entries: Sequence[PageEntry], limits: Limits) -> NewPages:
    padded: Any = np.full((PAGE_ENTRIES, 3), limits.num_slots, np.int32)
    padded[: len(entries)] = np.fromiter(itertools.chain.from_iterable(entries), np.int32).reshape(-1, 3)
    return NewPages(*padded.T.copy())


def snapshot_copy(entry: SnapshotEntry) -> SnapshotCopy:
    indices: list[Any] = [np.array(index, np.int32) for index in entry]
    return SnapshotCopy(*indices)


def store_block(start: int, tokens: list[int]) -> Block:
    """Its padding erases the oldest stored tokens a little early."""
    words: Any = np.full(STORE_BLOCK, NO_TOKEN, np.int32)
    _fill(words, tokens)
    first: Any = np.array(start, np.int32)
    return Block(first, words)


def prefill_shape(chunks: list[Chunk], limits: Limits) -> tuple[int, int]:
    """The number of segments and the width of the page table, both rounded up to a bucket."""
    segments = sum(limits.segments_for(chunk.end - chunk.start) for chunk in chunks)
    return fit(limits.segment_buckets, segments), limits.table_width(max(chunk.end for chunk in chunks))


def prefill_plan(
    chunks: list[Chunk], limits: Limits, segments: int, table_width: int, decoding: Sequence[Lease] | None = None
) -> PrefillPlan:
    """With `decoding`, even if it is empty, the plan is a mixed step's."""
    is_mixed, decoding = decoding is not None, decoding or ()
    rows = limits.num_slots if is_mixed else min(segments, limits.num_slots)
    plan = decode_plan([*decoding, *(chunk.lease for chunk in chunks)], limits, rows, table_width)
    layout: Any = np.zeros((3, segments), np.int32)
    layout[0] = limits.num_slots
    final_tokens: Any = np.full(rows, -1, np.int32)
    final_tokens[: len(decoding)] = np.arange(len(decoding))
    is_decoding: Any = np.arange(rows) < len(decoding) if is_mixed else None
    size, used = limits.segment_width, limits.segments_for(len(decoding))
    for row, chunk in enumerate(chunks, len(decoding)):
        if chunk.ends_prompt:
            final_tokens[row] = used * size + chunk.end - chunk.start - 1
        starts = np.arange(chunk.start, chunk.end, size)
        own = layout[:, used : used + len(starts)]
        own[0], own[1], own[2] = chunk.lease.slot, starts, np.minimum(size, chunk.end - starts)
        used += len(starts)
    images = _image_plan(chunks, limits, segments) if limits.max_image_tokens else None
    scores_prompts: Any = np.array(any(chunk.lease.request.lacks_prompt_logprobs for chunk in chunks))
    return PrefillPlan(plan, layout[0], layout[1], layout[2], final_tokens, scores_prompts, images, is_decoding)


def image_spans(chunks: list[Chunk], limits: Limits) -> Iterator[tuple[PlacedImage, tuple[int, int, int]]]:
    """Each image that a prefill touches, with its span as `stage_image` takes it."""
    for first, (lease, start, end) in _with_first_tokens(chunks, limits):
        for image in lease.request.images:
            low, high = max(start, image.start), min(end, image.end)
            if low < high:
                yield image, (first + low - start, low - image.start, high - low)


def admissions(leases: list[Lease], limits: Limits, vocab_size: int) -> Iterator[Admission]:
    for size in limits.piece_buckets:
        width = _piece_width(limits, size)
        pieces = [
            (lease, offset)
            for lease in leases
            for offset in range(0, max(lease.prefill_end, len(lease.request.prediction)), width)
        ]
        if len(pieces) <= size:
            break
    for first in range(0, len(pieces), size):
        new: Any = blank_admission(limits, size)
        for row, (lease, offset) in enumerate(pieces[first : first + size]):
            request = lease.request
            new.slots[row], new.offsets[row], new.lengths[row] = lease.slot, offset, lease.prefill_end
            _fill(new.tokens[row], array("I", request.tokens[offset : offset + width]))  # NumPy reads a list slowly.
            _fill(new.predictions[row], request.prediction[offset : offset + width])
            _write_settings(new.settings, row, lease, vocab_size)
        yield new


def blank_admission(limits: Limits, pieces: int) -> Admission:
    blank = blank_slots(pieces, _piece_width(limits, pieces))
    slots: Any = np.full(pieces, limits.num_slots, np.int32)
    offsets: Any = np.zeros(pieces, np.int32)
    return Admission(slots, offsets, blank.tokens, blank.predictions, blank.lengths, blank.settings)


def blank_slots(rows: int, length: int) -> Slots:
    def zeros(dtype: type, *shape: int) -> Any:
        return np.zeros((rows, *shape), dtype)

    def no_tokens(*shape: int) -> Any:
        return np.full((rows, *shape), NO_TOKEN, np.int32)

    floats = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
    lengths = ("prompt_length", "min_length", "max_length", "prediction_length")
    integers = (*lengths, "top_k", "rope_shift", "sample_group")
    settings = Settings(
        key=zeros(np.uint32, 2),
        bias_ids=no_tokens(MAX_LISTED_TOKENS),
        biases=zeros(np.float32, MAX_LISTED_TOKENS),
        allowed_ids=no_tokens(MAX_LISTED_TOKENS),
        bad_words=no_tokens(2 * MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS),  # each with and without a space before it
        stop_ids=no_tokens(MAX_STOP_IDS),
        early_banned_ids=no_tokens(MAX_STOP_IDS),
        num_logprobs=zeros(np.int32) - 1,
        synthetic_rates=zeros(np.float32, MAX_DEPTH),
        **{name: zeros(np.float32) for name in floats},
        **{name: zeros(np.int32) for name in integers},
    )
    trust = zeros(np.float32, len(DraftSource))
    return Slots(zeros(np.int32, length), zeros(np.int32), zeros(bool), settings, zeros(np.int32, length), trust)


def _piece_width(limits: Limits, pieces: int) -> int:
    """Each piece repeats its request's settings, so a long prompt is cheaper to send in a few long pieces."""
    return min(ADMISSION_TOKENS // pieces, limits.max_model_len)


def _image_plan(chunks: list[Chunk], limits: Limits, segments: int) -> ImagePlan:
    tokens = segments * limits.segment_width
    is_image: Any = np.zeros(tokens, bool)
    shifts: Any = np.zeros((tokens, 3), np.int32)
    for first, (lease, start, end) in _with_first_tokens(chunks, limits):
        shifts[first : first + end - start] = rope_shifts(lease.request.images, start, end)
    for _, (first, _, count) in image_spans(chunks, limits):
        is_image[first : first + count] = True
    return ImagePlan(is_image.reshape(segments, -1), shifts.reshape(segments, -1, 3))


def _with_first_tokens(chunks: list[Chunk], limits: Limits) -> Iterator[tuple[int, Chunk]]:
    """Each chunk, after the index of its first token among all tokens of the pass."""
    first = 0
    for chunk in chunks:
        yield first, chunk
        first += limits.segments_for(chunk.end - chunk.start) * limits.segment_width


def _write_settings(settings: Any, row: int, lease: Lease, vocab_size: int) -> None:
    request, params = lease.request, lease.request.params
    samples = not params.is_greedy
    values = {
        "key": divmod(request.noise_key, 2**32),
        "temperature": params.temperature if samples else 0,
        "top_k": params.top_k if samples and 0 < params.top_k < vocab_size else 0,
        "top_p": params.top_p if samples else 1,
        "min_p": params.min_p if samples else 0,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "repetition_penalty": params.repetition_penalty,
        "prompt_length": request.prompt_length,
        "min_length": min(request.prompt_length + params.min_tokens, request.max_length),
        "max_length": request.max_length,
        "prediction_length": len(request.prediction),
        "rope_shift": shift_after(request.images),
        "sample_group": request.sample_group,
        "num_logprobs": -1 if params.logprobs is None else params.logprobs,
    }
    for name, value in values.items():
        getattr(settings, name)[row] = value
    _fill(settings.stop_ids[row], list(request.stop_ids))
    _fill(settings.early_banned_ids[row], list(request.early_banned_ids))
    _fill(settings.synthetic_rates[row], list(request.synthetic_rates[:MAX_DEPTH]))
    for index, word in enumerate(request.bad_words):
        _fill(settings.bad_words[row, index], word[::-1])
    if params.allowed_token_ids:
        _fill(settings.allowed_ids[row], list(params.allowed_token_ids))
    if params.logit_bias:
        _fill(settings.bias_ids[row], list(params.logit_bias))
        _fill(settings.biases[row], list(params.logit_bias.values()))


def _fill(row: np.ndarray, values: Sequence[float]) -> None:
    row[: len(values)] = values
