"""Whatever the rounds before it accepted, a head drafts as it would after one fresh prefill."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.engine.device.plans import blank_slots
from jaxspec.models.draft_config import DraftNetConfig
from jaxspec.models.draft_nets import with_borrowed
from jaxspec.models.llama import Llama
from jaxspec.sampling.rows import NO_TOKEN
from jaxspec.sampling.verifiers import Verifier, count_leading, keep_drafts
from jaxspec.specs.caches import CacheSizes, arrays_of
from jaxspec.specs.token_batch import TokenBatch
from jaxspec.specs.weights import shapes_of
from jaxspec.step.decode import decode
from jaxspec.step.prefill import PrefillPlan, prefill, prefill_drafter
from jaxspec.step.state import EngineWeights, Plan, State, StepConfig
from tests.drafters.harness import drafter_for, forced_logits, fresh_logits, jit, poisoned, shuffled_pages
from tests.drafters.layouts import KEPT_IDS, random_tensors

TARGET = Llama(48, 16, 24, num_layers=1, num_heads=2, num_kv_heads=1, head_dim=8, max_positions=96)
REDUCED = {"draft_vocab_size": len(KEPT_IDS), "has_lm_head": True}
HEADS = {
    "eagle": {"taps": (1,)},
    "eagle3": REDUCED | {"num_layers": 2, "norm_output": True, "rope_theta": 100.0},
    "dflash": {"block_size": 4, "sliding_layers": (0,), "sliding_window": 10},
    "dspark": REDUCED | {"block_size": 3, "sample_from_anchor": True, "markov_rank": 4},
}
ROUNDS, DEPTH, PAGE, CHUNK = 20, 3, 4, 5
PROMPT_LENGTHS = np.array([1, 11, 14, 70])  # the second one's last chunk is a single token
MAX_LENGTHS = np.array([96, 96, 36, 96])  # the last two reach theirs
SIZES = CacheSizes(4, 4 * 96 // PAGE, PAGE, jnp.float32)
FORCED = np.arange(4 * DEPTH, dtype=np.int32).reshape(4, DEPTH)


class UnevenVerifier(Verifier):
    """A random head guesses nothing right, so this accepts a number of drafts that varies by row and round."""

    def verify(self, logits, drafts, rows):
        allowed = (rows.lengths * rows.lengths // 13 + rows.slots) % (DEPTH + 1)
        accepted = jnp.minimum(allowed, count_leading(drafts.tokens != NO_TOKEN))
        return keep_drafts(drafts, accepted, logits.argmax(axis=-1), logits, rows)


def page_table():
    table = shuffled_pages(4, 96 // PAGE)
    table[2, 36 // PAGE :] = table[0, 0]  # a write past its limit would land on another request
    return table


def admitted_slots():
    slots = blank_slots(4, 96)
    slots.tokens[:] = np.random.default_rng(0).integers(48, size=(4, 96))
    slots.lengths[:], slots.running[:], slots.settings.max_length[:] = PROMPT_LENGTHS, True, MAX_LENGTHS
    return slots


def make_weights(head):
    target, own = random_tensors(shapes_of(TARGET.weights())), random_tensors(shapes_of(head.weights()), seed=1)
    ids = {"token_ids": KEPT_IDS.astype(np.int32)} if head.draft_vocab_size else {}
    target, own = jax.device_put((target, own | ids))
    return EngineWeights(target, with_borrowed(own, target))


@functools.partial(jit, static_argnums=0)
def prefill_chunk(config, weights, state, chunks):
    """A prompt's first token is the one that lies after it in its slot, which spares compiling the sampler."""
    prefilled, _, _, features = prefill(config, CHUNK, weights, state, chunks)
    state = prefilled._replace(slots=state.slots._replace(lengths=state.slots.lengths + (chunks.final_tokens >= 0)))
    return prefill_drafter(config, weights, state, chunks, features)


def prefilled_state(config, weights, plan):
    caches = SIZES.zeros((arrays_of(TARGET.caches(), PAGE), config.drafter.state_arrays(PAGE)))
    state = State(*jax.device_put((admitted_slots(), page_table())), *poisoned(caches))
    for start in range(0, PROMPT_LENGTHS.max(), CHUNK):
        counts = np.clip(PROMPT_LENGTHS - start, 0, CHUNK)
        finals = np.where((counts > 0) & (start + counts == PROMPT_LENGTHS), plan.slots * CHUNK + counts - 1, -1)
        chunks = PrefillPlan(plan, plan.slots, np.full(4, start), counts, finals, np.array(False))
        state = prefill_chunk(config, weights, state, chunks)
    return state


@functools.partial(jit, static_argnums=0)
def kept_and_fresh_logits(config, weights, state, plan, usable):
    rows = plan.rows(config, state)
    whole = TokenBatch(state.slots.tokens, rows.segments(0 * rows.lengths, rows.lengths - 1))
    caches = SIZES.zeros(arrays_of(TARGET.caches(), PAGE))
    features = TARGET.forward(weights.target, caches, whole, "xla", config.needs.taps).features
    return (
        forced_logits(config.drafter, weights.drafter, state.drafter, rows, usable, jnp.asarray(FORCED)),
        fresh_logits(config.drafter, weights.drafter, state.slots, features, usable, jnp.asarray(FORCED), PAGE),
    )


@pytest.mark.parametrize(
    ("method", "packs"),
    [
        *((method, False) for method in HEADS),
        ("eagle", True),
        ("dspark", True),
        pytest.param("eagle3", True, marks=pytest.mark.slow),
        pytest.param("dflash", True, marks=pytest.mark.slow),
    ],
)
def test_every_round_drafts_as_a_fresh_prefill_would(method, packs):
    head = DraftNetConfig(**vars(TARGET) | {"method": method, "taps": (0, 1), "target_hidden_size": 16} | HEADS[method])
    weights, plan = make_weights(head), Plan(np.arange(4, dtype=np.int32), 96 // PAGE)
    config, stepping = (
        StepConfig(TARGET, drafter_for(head, p), UnevenVerifier(samples_drafts=False), "xla", PAGE)
        for p in (False, packs)
    )
    step = jit(functools.partial(decode, stepping, DEPTH))
    state, kept_counts, usable_counts = prefilled_state(config, weights, plan), set(), set()
    for _ in range(ROUNDS + 1):
        running, lengths = np.asarray(state.slots.running), np.asarray(state.slots.lengths)
        usable = np.clip(MAX_LENGTHS - lengths - 1, 0, DEPTH) * running
        kept, fresh = np.array(kept_and_fresh_logits(config, weights, state, plan, usable))
        counted = np.arange(DEPTH) < usable[:, None]
        np.testing.assert_allclose(kept[counted], fresh[counted], atol=2e-5, equal_nan=False)
        state, emitted = step(weights, state, plan)
        kept_counts.update((np.asarray(emitted.tokens) != NO_TOKEN).sum(axis=1)[running])
        usable_counts.update(usable[running])
    assert kept_counts == {1, 2, 3, 4}
    assert usable_counts == {0, 1, 2, 3}
    assert state.slots.running.tolist() == [True, True, False, False]
