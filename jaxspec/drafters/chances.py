"""The log odds that a draft is accepted, given that those before it are. A row's own record corrects them as it runs.

The lines are logistic fits for SmolLM2-360M with SmolLM2-135M as its drafter, on the rows of `benchmarks/prompts` that
are not held out. The numbers for predictions and hints are guesses.
"""

import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.specs.draft_sources import DraftSource

HINT_LOG_ODDS = 1.5
# A lookup must be this much likelier to replace a learned draft, since the learned drafts after it are lost too.
REPLACEMENT_MARGIN = 1.0

# The intercept, and the slope against the logarithm of the match's length.
_LOOKUP_LINES = {
    DraftSource.HISTORY: (-1.1, 1.5),
    DraftSource.PREDICTION: (-0.5, 1.5),
    DraftSource.SIBLING: (-1.1, 1.1),
    DraftSource.STORE: (-1.8, 1.8),
}


def lookup_log_odds(source: Array | DraftSource, matched: Array) -> Array:
    intercepts, slopes = jnp.array([_LOOKUP_LINES.get(each, (0, 0)) for each in DraftSource]).T
    return intercepts[source] + slopes[source] * jnp.log(jnp.maximum(matched, 1))


def learned_log_odds(confidence: Array) -> Array:
    """`confidence` is the probability of the drafter's likeliest token."""
    return -2.8 + 6.9 * confidence
