"""The training phases. Each reads its inputs from the output folder and saves its result, so it can be redone alone."""

import math
import shutil
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from tokenizers import Tokenizer

from jaxspec.loading.native.checkpoint import load_native_weights, save_native
from jaxspec.models.draft_nets import with_borrowed
from jaxspec.specs.weights import Weights
from jaxspec.training import draft_net
from jaxspec.training.examples import Answer, Examples, pack, random_anchors
from jaxspec.training.optimizer import TrainState, initial_weights, learning_rate
from jaxspec.training.run_folder import write_held_out
from jaxspec.training.trainer import replay_rounds
from tiny import corpus, hybrid
from tiny.clock import Clock
from tiny.programs import compile_ahead, num_anchors
from tiny.recipe import (
    ANSWER_TOKENS,
    DRAFT_NETS,
    PEAK_RATES,
    PROMPT_TOKENS,
    SEGMENT_TOKENS,
    TIME_SHARES,
    VOCAB_SIZE,
    Recipe,
)

MAX_REPEATED_SHARE = 0.2
NUM_REPORTS = 5


class FamilyTrainer:
    def __init__(self, out: Path, recipe: Recipe, clock: Clock, phases: list[str]) -> None:
        self.out, self.recipe, self.clock, self.phases = out, recipe, clock, phases
        self.programs, self.rng = compile_ahead(recipe, phases), np.random.default_rng(0)
        timed = [*phases, "texts"] if DRAFT_NETS.keys() & phases else phases
        self.shares = {name: share for name, share in TIME_SHARES.items() if name in timed}

        training, held_out = corpus.read_sources()
        training = training[:: recipe.file_stride]
        if "target" in phases:
            self.tokenizer = corpus.train_tokenizer(training, VOCAB_SIZE)
        else:
            self.tokenizer = Tokenizer.from_file(str(out / "target" / "tokenizer.json"))
        self.tokens, self.held_out = corpus.encode(self.tokenizer, training), corpus.encode(self.tokenizer, held_out)
        clock.log(
            f"{len(training)} files with {len(self.tokens):,} tokens, and {len(held_out)} held out "
            f"with {len(self.held_out):,}; on {jax.devices()[0].device_kind}"
        )

    def run(self) -> None:
        for phase in self.phases:
            if phase == "held_out":
                self.predict_held_out()
            elif phase == "hybrid":
                self.train_hybrid()
            elif phase in DRAFT_NETS:
                self.train_draft_net(phase)
            else:
                self.train_model(phase)
        size = sum(path.stat().st_size for path in self.out.rglob("*") if path.is_file())
        self.clock.log(f"done: {size / 1e6:.1f} MB")

    def train_model(self, name: str) -> None:
        weights = self._train_on_source(name, initial_weights(self.recipe.config(name), 0), *self.recipe.model_batch)
        self._save(name, {key: weight.astype(jnp.bfloat16) for key, weight in weights.items()})

    def train_hybrid(self) -> None:
        config = self.recipe.hybrid
        joint = self._train_on_source("hybrid", hybrid.joint_initial_weights(config), *self.recipe.hybrid_batch)
        target, head = hybrid.split_weights(config, joint)
        self._save("hybrid", target, mtp_head=(hybrid.head_of(config), head))

    def train_draft_net(self, name: str) -> None:
        config, target, texts = self.recipe.draft_net(name), self._load("target", jnp.bfloat16), self.texts
        program, run_target = self.programs[name].result(), self.programs["states"].result()
        rows, width = self.recipe.net_batch
        positions = np.tile(np.arange(width, dtype=np.int32), (rows, 1))
        # EAGLE-3 receives each previous token, so it can learn from any text. A block drafter must predict several of
        # the target's tokens at once, so it learns only from the parts that the target generated.
        has_loss = ~_is_source(width) if config.drafts_blocks else positions > 0
        remaining = np.where(has_loss, SEGMENT_TOKENS - 1 - positions % SEGMENT_TOKENS, 0)
        frozen = draft_net.frozen_weights(config, target, texts.ravel())

        def step(state: TrainState, rate: np.float32) -> tuple[TrainState, Any]:
            examples = Examples(
                texts[self.rng.integers(len(texts), size=rows)], positions, remaining, width - positions
            )
            anchors = random_anchors(examples, num_anchors(config, width), self.rng)
            return program(state, frozen, examples, run_target(target, examples.tokens), anchors, rate)

        state = self._train(name, draft_net.initial_state(config, frozen, seed=0), step)
        self._save(name, draft_net.finished_weights(state, frozen))

    @cached_property
    def texts(self) -> np.ndarray:
        """The drafters' training texts. Source code is mixed in, because the target's output soon repeats."""
        program, target = self.programs["texts"].result(), self._load("target", jnp.bfloat16)
        rows, width = self.recipe.text_rows, self.recipe.net_batch[1]
        batches = [
            np.asarray(program(target, corpus.random_windows(self.tokens, rows, width, self.rng), _is_source(width)))
            for _ in self.clock.progress(self.recipe.steps["texts"], self._time_share("texts"))
        ]
        self.clock.log(f"texts: {len(batches) * rows * width:,} tokens")
        return np.concatenate(batches)

    def predict_held_out(self) -> None:
        """Writes held_out.json. Its answers are short and not repetitive, since repetition inflates acceptance."""
        target, width = self._load("target", jnp.float32), PROMPT_TOKENS + ANSWER_TOKENS
        windows = corpus.random_windows(self.held_out, self.recipe.candidates, width, np.random.default_rng(0))
        texts = np.asarray(self.programs["held_out texts"].result()(target, windows, np.arange(width) < PROMPT_TOKENS))
        answers = [Answer(text[:PROMPT_TOKENS], text[PROMPT_TOKENS:], ANSWER_TOKENS) for text in texts.tolist()]
        repeats = np.array([corpus.repeated_share(answer.prompt_token_ids, answer.token_ids) for answer in answers])
        penalty = np.maximum(repeats, MAX_REPEATED_SHARE) + (texts == corpus.END_ID).any(axis=1)
        kept = np.argsort(penalty, kind="stable")[: self.recipe.held_out]
        self.clock.log(
            f"held out: repeated 4-grams are {repeats.mean():.0%} of all {len(answers)} answers, and "
            f"{repeats[kept].mean():.0%} of the {len(kept)} kept; {np.sum(penalty == MAX_REPEATED_SHARE)} qualified"
        )

        examples, predictions = pack(answers, width), {}  # Row i holds answer i.
        states = self.programs["held_out states"].result()(target, examples.tokens)
        anchors = np.tile(np.arange(PROMPT_TOKENS, width, dtype=np.int32), (len(answers), 1))
        for name, settings in DRAFT_NETS.items():
            net_weights = self._load(name, jnp.float32)
            borrowed = ("embed.weight", "head.weight", "token_ids")
            frozen = {key: weight for key, weight in with_borrowed(net_weights, target).items() if key in borrowed}
            net_weights.pop("token_ids", None)
            count_matching_drafts = self.programs[f"held_out {name}"].result()
            matching_drafts = np.asarray(count_matching_drafts(net_weights, frozen, examples, states, anchors))
            remaining = examples.remaining[:, PROMPT_TOKENS:]
            predictions[name] = replay_rounds(matching_drafts[kept], remaining[kept], settings.num_drafts)
            on_all = replay_rounds(matching_drafts, remaining, settings.num_drafts)
            self.clock.log(
                f"{name}, depth {settings.num_drafts}: {predictions[name].mean_acceptance_length:.3f} tokens/step on "
                f"those kept, {on_all.mean_acceptance_length:.3f} on all"
            )
        write_held_out(self.out / "held_out.json", [answers[index] for index in kept], predictions)

    def _train_on_source(self, name: str, weights: dict[str, np.ndarray], rows: int, width: int) -> dict[str, Any]:
        program = self.programs[name].result()

        def step(state: TrainState, rate: np.float32, tokens: np.ndarray = self.tokens) -> tuple[TrainState, Any]:
            return program(state, corpus.random_windows(tokens, rows, width + 1, self.rng), rate)

        state = self._train(name, TrainState.start(weights), step)
        loss = np.mean([float(step(state, np.float32(0), self.held_out)[1]) for _ in range(16)])
        self.clock.log(f"{name}: held-out loss {loss:.3f}")
        return jax.device_get(state.weights)

    def _train(self, name: str, state: TrainState, step: Callable[..., tuple[TrainState, Any]]) -> TrainState:
        losses: list[Any] = []
        reports = 0
        for progress in self.clock.progress(self.recipe.steps[name], self._time_share(name)):
            state, loss = step(state, learning_rate(PEAK_RATES[name], progress))
            losses.append(loss)
            # Reading the previous step's loss keeps the host at most one step ahead. The device stays busy, and the
            # elapsed time matches the work done.
            if not math.isfinite(losses[-2:][0]):
                raise FloatingPointError(f"{name} diverged at step {len(losses)}")
            if progress >= reports / NUM_REPORTS:
                self.clock.log(f"{name}: step {len(losses)}, loss {np.mean(jax.device_get(losses[-20:])):.3f}")
                reports += 1
        self.clock.log(f"{name}: ended at step {len(losses)}, loss {np.mean(jax.device_get(losses[-20:])):.3f}")
        return state

    def _time_share(self, name: str) -> float:
        """Returns a phase's share of the remaining time, so that a delay shortens all later phases proportionally."""
        total = sum(self.shares.values())
        return self.shares.pop(name) / total

    def _load(self, name: str, dtype: DTypeLike) -> Weights:
        return load_native_weights(self.out / name, self.recipe.config(name), dtype)

    def _save(self, name: str, weights: dict[str, Any], **options: Any) -> None:
        shutil.rmtree(self.out / name, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            if name not in DRAFT_NETS:
                corpus.write_tokenizer(Path(scratch), self.tokenizer)
            config, ends = self.recipe.config(name), frozenset({corpus.END_ID})
            save_native(self.out / name, config, weights, end_token_ids=ends, tokenizer_folder=Path(scratch), **options)


def _is_source(width: int) -> np.ndarray:
    return np.arange(width) // SEGMENT_TOKENS % 2 == 0
