"""Runs a head's real prefill and proposal over pages, on features that the test supplies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.config import SpeculativeConfig
from jaxspec.drafters.block import BlockDrafter
from jaxspec.drafters.eagle import Eagle
from jaxspec.engine.device.plans import blank_slots
from jaxspec.loading.checkpoint import load_weights
from jaxspec.loading.drafter import open_drafter
from jaxspec.models.draft_nets import with_borrowed
from jaxspec.sampling.rows import Rows
from jaxspec.specs.caches import CacheSizes
from tests.drafters.layouts import TARGET

# These programs run a few times on tiny arrays, so compiling is all that they cost.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def open_head(folder, target=TARGET, **options):
    return open_drafter(SpeculativeConfig(model=str(folder), **options), target)


def drafter_for(config, packs=False):
    return (BlockDrafter if config.drafts_blocks else Eagle)(config, "xla", packs)


def shuffled_pages(rows, per_row):
    return np.random.default_rng(0).permutation(rows * per_row).reshape(rows, per_row).astype(np.int32)


def poisoned(state):
    """So that reading what was never written shows."""
    return jax.tree.map(lambda array: jnp.full_like(array, jnp.nan), state)


def forced_logits(drafter, weights, state, rows, usable, drafts):
    """The drafter's logits at each depth, when it is made to choose `drafts`."""

    def choose(logits, offset, ids=None):
        return drafts if logits.ndim == 3 else drafts[:, offset]

    return drafter.propose(weights, state, rows, usable, drafts.shape[1], choose)[0].logits


def fresh_logits(drafter, weights, slots, features, usable, drafts, page_size):
    """After one prefill, into an empty cache, of all but each slot's last token."""
    count, length = slots.tokens.shape
    table = shuffled_pages(count, length // page_size)
    rows = Rows(slots, jnp.arange(count), jnp.asarray(table), length)
    state = poisoned(CacheSizes(count, table.size, page_size, jnp.float32).zeros(drafter.state_arrays(page_size)))
    state = drafter.prefill(weights, state, rows, rows.segments(0 * rows.lengths, rows.lengths - 1), features)
    return forced_logits(drafter, weights, state, rows, usable, drafts)


def published_logits(folder, borrowed, tokens, features, anchors, depth, page_size=4):
    """Loads a head, and drafts the true tokens that follow each anchor."""
    head, count = open_head(folder), len(anchors)
    weights = with_borrowed(load_weights(head, jnp.float32), jax.device_put(borrowed))
    slots = blank_slots(count, len(tokens))
    slots.tokens[:], slots.lengths[:], slots.running[:] = tokens, np.add(anchors, 1), True
    features = np.tile(features[:, : len(head.config.taps) * TARGET.hidden_size], (count, 1, 1))
    drafts = np.array([tokens[anchor + 1 :][:depth] for anchor in anchors])
    run = jit(functools.partial(fresh_logits, drafter_for(head.config), page_size=page_size))
    return np.asarray(run(weights, slots, features, np.full(count, depth), drafts))
