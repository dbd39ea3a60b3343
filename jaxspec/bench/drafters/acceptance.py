"""Counts the drafts that were made and accepted, by their position in a step and by their source."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from jaxspec.engine.request import Round
from jaxspec.specs.draft_sources import DraftSource

TARGET = "target"
ONLY_DRAFTER = "drafter"  # A single drafter does not say where its drafts came from.
SOURCES = (ONLY_DRAFTER, *(source.name.lower() for source in DraftSource))


def acceptance_columns(rounds: Sequence[Round]) -> dict[str, Any]:
    """The shares by position are of all steps, so they add up to the tokens a step less the target's own."""
    steps, deepest = max(1, len(rounds)), max((each.drafted for each in rounds), default=0)
    drafted = Counter(source for each in rounds for source in _sources(each))
    accepted = Counter(source for each in rounds for source in _sources(each)[: each.accepted])
    return {
        "steps": len(rounds) or None,
        "tokens_per_step": 1 + accepted.total() / steps,
        "drafts_per_step": drafted.total() / steps,
        "accepted_by_position": [sum(each.accepted > i for each in rounds) / steps for i in range(deepest)],
        "sources": {name: {"drafted": drafted[name], "accepted": accepted[name]} for name in SOURCES if drafted[name]},
    }


def token_origins(rounds: Sequence[Round]) -> list[str]:
    """The source of each token of an answer, or `TARGET`. The first token comes from prefill."""
    return [TARGET, *(origin for each in rounds for origin in (*_sources(each)[: each.accepted], TARGET))]


def _sources(step: Round) -> list[str]:
    if step.sources is None:
        return [ONLY_DRAFTER] * step.drafted
    return [DraftSource(source).name.lower() for source in step.sources]
