"""One round of speculative decoding. At depth 0 it is plain decoding."""

import functools

import jax
import jax.numpy as jnp

from jaxspec.models.transformer import Transformer
from jaxspec.sampling.rows import NO_TOKEN
from jaxspec.sampling.verifiers import Drafts
from jaxspec.step.advance import advance
from jaxspec.step.state import Emitted, Models, Plan, Setup, State


def decode(setup: Setup, depth: int, models: Models, state: State, plan: Plan) -> tuple[State, Emitted]:
    target = Transformer(setup.target, models.target, setup.kernels)
    rows = plan.rows(setup, state.slots)
    # The target adds a token of its own, so a row near its limit has room for fewer drafts.
    usable = jnp.where(rows.live, jnp.clip(rows.settings.max_length - rows.lengths - 1, 0, depth), 0)

    with jax.named_scope("propose"):
        drafts, drafter_state = Drafts(jnp.zeros((len(plan.slots), 0), jnp.int32)), state.drafter
        if setup.drafter is not None and depth > 0:
            choose = functools.partial(setup.verifier.choose_draft, rows)
            drafts, drafter_state = setup.drafter.propose(models.drafter, state.drafter, rows, usable, depth, choose)
            drafts = drafts._replace(tokens=jnp.where(jnp.arange(depth) < usable[:, None], drafts.tokens, NO_TOKEN))

    with jax.named_scope("target"):
        tokens = jnp.concatenate([rows.last_tokens[:, None], drafts.tokens], axis=1)
        segments = rows.segments(rows.lengths - 1, 1 + usable)
        hidden, features, cache = target.with_features(tokens, state.cache, segments, setup.taps)
        logits = target.logits(hidden)

    with jax.named_scope("verify"):
        verdict = setup.verifier.verify(logits, drafts, rows)
        # Rolling back is only a length: the rejected positions of both caches are overwritten later.
        slots, emitted = advance(rows, logits, drafts, verdict)

    with jax.named_scope("observe"):
        if setup.drafter is not None:
            kept = segments._replace(counts=(emitted.tokens != NO_TOKEN).sum(axis=1))
            drafter_state = setup.drafter.observe(
                models.drafter, drafter_state, plan.rows(setup, slots), kept, features
            )

    return State(slots, cache, drafter_state), emitted
