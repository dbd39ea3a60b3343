"""Runs a training job: answers the prompts, trains a draft network, predicts its acceptance and saves it."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import Progress

from jaxspec import checks
from jaxspec.batch.progress import print_status
from jaxspec.batch.resume import MODEL_FILES, OTHER_MODEL_FILES, model_fingerprint
from jaxspec.config import EngineConfig
from jaxspec.engine.device.startup import default_dtype, start_jax
from jaxspec.loading.checkpoint import Checkpoint, load_weights, open_checkpoint
from jaxspec.loading.convert import check_exportable, save_speculators
from jaxspec.loading.native.checkpoint import save_native
from jaxspec.loading.native.store import check_vacant
from jaxspec.outputs import SpeculativeMetrics
from jaxspec.training.answers import collect_answers
from jaxspec.training.draft_net import finished_weights, net_config
from jaxspec.training.examples import Answer
from jaxspec.training.optimizer import TrainState
from jaxspec.training.prompts import prompts_hash, read_prompts
from jaxspec.training.run_folder import RunFolder, write_held_out
from jaxspec.training.settings import Settings
from jaxspec.training.trainer import Trainer

NUM_REPORTS = 8
SAVE_INTERVAL_SECONDS = 120
MAX_HELD_OUT_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class Job:
    engine: EngineConfig
    prompts: Path
    output: Path
    settings: Settings
    max_tokens: int = 256
    chat: bool = False
    column: str | None = None
    export: Path | None = None


def train_drafter(job: Job) -> SpeculativeMetrics:
    """Returns the acceptance that the engine should measure on the held-out prompts."""
    target = _checked_target(job)
    output = job.output.resolve()
    run = RunFolder(output.with_name(f"{output.name}.training"), job.settings)
    prompts = read_prompts(job.prompts, job.column, job.chat, run.answers_version())
    answer_settings = {
        "model": model_fingerprint(job.engine.model) or f"{target.name}@{target.folder.name}",
        "other_model_files": model_fingerprint(job.engine.model, OTHER_MODEL_FILES),
        "tokenizer_files": model_fingerprint(job.engine.tokenizer, MODEL_FILES + OTHER_MODEL_FILES),
        "prompts": prompts_hash(prompts),
        "max_tokens": job.max_tokens,
    } | {name: getattr(job.engine, name) for name in ("tokenizer", "dtype", "max_model_len", "quantization")}

    with run.opened(answer_settings):
        answers = collect_answers(run.answers, replace(job.engine, language_model_only=True), prompts, job.max_tokens)
        training, held_out = _split_held_out(answers, job.settings)
        dtype = default_dtype(job.engine, start_jax(job.engine.gpu_memory_utilization))
        trainer = Trainer(target.config, load_weights(target, dtype), job.settings, training, held_out)
        size = f"{len(training):,} answers with {sum(len(answer.token_ids) for answer in training):,} tokens"
        print_status(f"Training on {size}; {len(held_out):,} more are held out.")
        state = _train(trainer, run)

        prediction, weights = trainer.predict(state), finished_weights(state, trainer.frozen)
        write_held_out(run.path / "held_out.json", held_out, {output.name: prediction})
        save_native(job.output, trainer.config, weights)
        if job.export is not None:
            save_speculators(job.export, trainer.config, weights, target)
    print_status(f"Wrote {job.output}: {_describe(prediction)}. {run.path} is needed only to train again.")
    return prediction


def _checked_target(job: Job) -> Checkpoint:
    """Opens the target, and refuses at once any option that would otherwise fail only after training."""
    checks.integer("--max-tokens", job.max_tokens, 2, 2**28)
    if job.engine.load_format == "dummy":
        raise ValueError("a head cannot be trained for random weights; leave --load-format out")
    check_vacant(job.output)
    target = open_checkpoint(job.engine.model, job.engine.revision, text_only=True)
    config = net_config(target.config, job.settings)
    if job.export is not None:
        if job.export.resolve() == job.output.resolve():
            raise ValueError("--export-speculators needs a folder other than --output")
        check_vacant(job.export)
        check_exportable(config, target.config)
    return target


def _split_held_out(answers: list[Answer], settings: Settings) -> tuple[list[Answer], list[Answer]]:
    if len(answers) < 2:
        raise ValueError("fewer than two prompts got an answer of more than one token; does the model need --chat?")
    shuffled = [answers[index] for index in np.random.default_rng(settings.seed).permutation(len(answers))]
    count = max(1, min(settings.held_out, int(MAX_HELD_OUT_SHARE * len(answers))))
    return shuffled[count:], shuffled[:count]


def _train(trainer: Trainer, run: RunFolder) -> TrainState:
    state, total = run.load_state(trainer.initial_state()), trainer.num_steps
    if first := int(state.step):
        print_status(f"Resuming after step {first:,}.")
    console, losses, next_save = Console(stderr=True), [], time.monotonic() + SAVE_INTERVAL_SECONDS
    try:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            for step in bar.track(range(first + 1, total + 1), total, completed=first, description="Training"):
                state, loss = trainer.step(state)
                losses.append(loss)
                if step * NUM_REPORTS % total < NUM_REPORTS:
                    acceptance = _describe(trainer.predict(state))
                    print_status(f"Step {step:,} of {total:,}: loss {np.mean(losses):.3f}, {acceptance}")
                    losses.clear()
                if (now := time.monotonic()) >= next_save:
                    run.save_state(state)
                    # A large network is slow to save, so saving is limited to about a twentieth of the time.
                    next_save = now + max(SAVE_INTERVAL_SECONDS, 20 * (time.monotonic() - now))
    except KeyboardInterrupt:
        run.save_state(state)
        raise
    run.save_state(state)
    return state


def _describe(prediction: SpeculativeMetrics) -> str:
    depth = len(prediction.acceptance_histogram) - 1
    return f"{prediction.mean_acceptance_length:.2f} held-out tokens/step at depth {depth}"
