"""Warnings about uses of an engine that are valid but probably not what the user meant. Each is logged once."""

from jaxspec.engine.results import Counters
from jaxspec.sampling_params import SamplingParams
from jaxspec.warn_once import new_warn_once

MANY_PROMPTS = 8
# A drafter that fits its target has its first draft accepted in a third of the rounds or more. One that does not fit
# still guesses a few frequent tokens.
MIN_ROUNDS = 200
LOW_ACCEPTANCE = 0.05


class UsageWarnings:
    def __init__(self, trained_drafter: str | None) -> None:
        """`trained_drafter` is the drafter's name if it has trained weights and its drafts are really verified."""
        self._trained_drafter = trained_drafter
        self._warn_once = new_warn_once()
        self._seed: int | None = None
        self._prompts_with_seed: set[int] = set()  # The hashes of the latest prompts, which all used `_seed`.

    def check_seed(self, tokens: list[int], params: SamplingParams) -> None:
        if params.seed is None or params.is_greedy:
            return
        if params.seed != self._seed:
            self._seed, self._prompts_with_seed = params.seed, set()
        if len(self._prompts_with_seed) < MANY_PROMPTS:
            self._prompts_with_seed.add(hash(tuple(tokens)))
        if len(self._prompts_with_seed) >= MANY_PROMPTS:
            self._warn_once(
                "many different prompts are sampled with one seed. They get the same noise at the same positions, so "
                "their answers are correlated. Give each prompt its own seed, or set only the engine's: LLM(seed=...) "
                "or --seed"
            )

    def check_acceptance(self, counters: Counters) -> None:
        rounds = counters.rounds_with_drafts
        if self._trained_drafter and rounds >= MIN_ROUNDS and counters.rounds_with_accepted < LOW_ACCEPTANCE * rounds:
            self._warn_once(
                f"the target accepts almost no drafts from {self._trained_drafter!r}, so the drafter only slows it "
                "down. The drafter was probably trained for another model, such as another fine-tune of this one. If "
                "it is a head for this very model, check its rope_theta and eagle_aux_hidden_state_layer_ids, which "
                "speculative_config can override"
            )

    def warn_of_unused_prediction(self) -> None:
        self._warn_once("a prediction speeds up only the 'auto' and 'ngram' drafters; it has no effect here")
