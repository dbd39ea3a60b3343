"""Gives each row its own depth: a step's tokens go to the drafts that are most likely to be accepted."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.sampling.rows import NO_TOKEN, Rows, Slots
from jaxspec.sampling.verifiers import Drafts
from jaxspec.specs.token_batch import prefix_sums

LEARNING_RATE = 0.3
MAX_TRUST = 4.0  # so that a few steps can undo a long run of hits or misses


def share_budget(rows: Rows, drafts: Drafts, budget: int) -> Int[Array, "rows"]:
    """How many drafts of each row fit in `budget` tokens, of which every live row needs one for its last token."""
    assert drafts.log_odds is not None
    # A draft counts only if those before it are accepted too.
    log_chances = prefix_sums(jnp.where(drafts.tokens == NO_TOKEN, -jnp.inf, jax.nn.log_sigmoid(drafts.log_odds)))
    by_position = log_chances.T.reshape(-1)  # of equal chances, the stable sort then puts the earlier draft first
    order = jnp.argsort(-by_position, stable=True)
    fits = (jnp.arange(len(order)) < budget - rows.live.sum()) & (by_position[order] > -jnp.inf)
    return jnp.zeros(len(rows.slots), jnp.int32).at[order % len(rows.slots)].add(fits.astype(jnp.int32))


def update_trust(table: Slots, rows: Rows, drafts: Drafts, emitted: Int[Array, "rows width"]) -> Slots:
    """One step of logistic regression for each row and source.

    A draft that the budget left out is still compared with the target's own token, so a row can win its depth back.
    """
    assert drafts.log_odds is not None and drafts.sources is not None
    truth = emitted[:, :-1]
    errors = (drafts.tokens == truth) - jax.nn.sigmoid(drafts.log_odds)
    errors = jnp.where((drafts.tokens != NO_TOKEN) & (truth != NO_TOKEN), errors, 0)
    by_source = (errors[..., None] * jax.nn.one_hot(drafts.sources, table.trust.shape[1])).sum(axis=1)
    trust = jnp.clip(rows.gather(table.trust) + LEARNING_RATE * by_source, -MAX_TRUST, MAX_TRUST)
    return table._replace(trust=table.trust.at[rows.slots].set(trust.astype(table.trust.dtype), mode="drop"))
