"""The `jaxspec train-drafter` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from jaxspec.cli.batch import INTERRUPTED
from jaxspec.cli.options import with_engine_options
from jaxspec.config import EngineConfig
from jaxspec.training.settings import Settings


@with_engine_options(default_model=None)
def train_drafter(
    *,
    prompts: Annotated[Path, Option(help="Prompts or conversations, in any format that `batch` reads.")],
    output: Annotated[Path, Option("--output", "-o", help="A new folder for the head.")],
    method: Annotated[str, Option(help="eagle3 or dflash.")] = Settings.method,
    chat: Annotated[bool, Option("--chat", help="Send each plain prompt through the chat template.")] = False,
    column: Annotated[str | None, Option(help="The column or field that holds the prompts.")] = None,
    max_tokens: Annotated[int, Option(help="The most tokens of each answer.")] = 256,
    depth: Annotated[int | None, Option(help="Drafts per round to train for: 3 for eagle3, 7 for dflash.")] = None,
    layers: Annotated[int | None, Option(help="The head's layers: 1 for eagle3, 3 for dflash.")] = None,
    tap: Annotated[list[int] | None, Option(help="A target layer whose input the head reads; repeatable.")] = None,
    draft_vocab_size: Annotated[int, Option(help="The size of the head's vocabulary.")] = Settings.draft_vocab_size,
    epochs: Annotated[int, Option(help="Passes over the answers.")] = Settings.epochs,
    batch_tokens: Annotated[int, Option(help="Tokens in a step of training.")] = Settings.batch_tokens,
    learning_rate: Annotated[float | None, Option(help="The peak rate; 1 / max(256, hidden size).")] = None,
    held_out: Annotated[int, Option(help="Prompts kept for measuring; at most a fifth.")] = Settings.held_out,
    export_speculators: Annotated[Path | None, Option(help="Also write the head here, for vLLM.")] = None,
    engine: EngineConfig,
) -> None:
    """Train a drafter's head on the target's own answers. Run the same command again to resume."""
    settings = Settings(
        method=method,
        depth=depth,
        layers=layers,
        taps=tuple(tap) if tap else None,
        draft_vocab_size=draft_vocab_size,
        epochs=epochs,
        batch_tokens=batch_tokens,
        learning_rate=learning_rate,
        held_out=held_out,
        seed=engine.seed or 0,
    )
    from jaxspec.training import job

    inputs = job.Job(
        engine=engine,
        prompts=prompts,
        output=output,
        settings=settings,
        max_tokens=max_tokens,
        chat=chat,
        column=column or None,
        export=export_speculators,
    )
    try:
        job.train_drafter(inputs)
    except KeyboardInterrupt:
        typer.echo("Interrupted. Run the same command again to resume.", err=True)
        raise typer.Exit(INTERRUPTED) from None
