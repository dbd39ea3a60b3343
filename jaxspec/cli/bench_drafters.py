"""The flags of `jaxspec bench drafters`."""

import functools
import inspect
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from jaxspec.batch.formats import Format
from jaxspec.cli.batch import SAMPLING, SOME_ROWS_FAILED
from jaxspec.cli.options import JsonSchemaFile, json_object, read_schema_file, with_engine_options
from jaxspec.config import MAX_DEPTH, EngineConfig
from jaxspec.sampling_params import SamplingParams

CANDIDATES = "Candidates, besides no drafter, ngram, mtp and auto"
_ONE_DRAFTER_FLAGS = ("drafter", "num_speculative_tokens", "speculative_config")


def _without_one_drafter_flags(command: Callable) -> Callable:
    """Removes the engine's flags that choose one drafter, so that the command can use their names for many."""

    @functools.wraps(command)
    def without_flags(**arguments: Any) -> Any:
        return command(**arguments, **dict.fromkeys(_ONE_DRAFTER_FLAGS))

    kept = [each for each in inspect.signature(command).parameters.values() if each.name not in _ONE_DRAFTER_FLAGS]
    without_flags.__signature__ = inspect.Signature(kept)  # type: ignore[attr-defined]
    return without_flags


@_without_one_drafter_flags
@with_engine_options(default_model=None, default_drafter="none")
def drafters(
    *,
    prompts_path: Annotated[Path, Option("--prompts", help="Any input of `jaxspec batch`; - is standard input.")],
    file_format: Annotated[
        Format | None, Option("--format", help="The file's format, if not the one detected.")
    ] = None,
    column: Annotated[str | None, Option(help="The column or field that holds the prompts.")] = None,
    encoding: Annotated[str | None, Option(help="The file's encoding, if not UTF-8, UTF-16 or UTF-32.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue plain prompts, without the chat template.")] = False,
    limit: Annotated[int | None, Option(min=1, help="Use only this many rows, from the first.")] = None,
    passes: Annotated[int, Option(min=1, help="Timed passes over the prompts, for each candidate.")] = 3,
    show: Annotated[int, Option(min=1, help="The prompt whose answer is shown, counted from 1.")] = 1,
    json_file: Annotated[Path | None, Option("--json", help="Also write the results to this file.")] = None,
    plot_file: Annotated[Path | None, Option("--plot", help="Draw the results to this .png or .svg file.")] = None,
    models: Annotated[
        list[str] | None,
        Option(
            "--drafter", help="A head or draft model, to try alone and in auto; repeatable.", rich_help_panel=CANDIDATES
        ),
    ] = None,
    configs: Annotated[
        list[str] | None,
        Option("--speculative-config", help="One more setting, as JSON; repeatable.", rich_help_panel=CANDIDATES),
    ] = None,
    depth: Annotated[
        int | None,
        Option(
            "--num-speculative-tokens", min=1, max=MAX_DEPTH, help="A fixed depth for all.", rich_help_panel=CANDIDATES
        ),
    ] = None,
    max_tokens: Annotated[int | None, Option(help="By default as in a batch job.", rich_help_panel=SAMPLING)] = None,
    temperature: Annotated[float, Option(help="0 is greedy.", rich_help_panel=SAMPLING)] = 1.0,
    top_p: Annotated[float, Option(help="Keep this much of the probability.", rich_help_panel=SAMPLING)] = 1.0,
    top_k: Annotated[int, Option(help="Keep this many tokens; 0 keeps all.", rich_help_panel=SAMPLING)] = 0,
    json_schema: JsonSchemaFile = None,
    engine: EngineConfig,
) -> None:
    """Compare the drafters on your own prompts, with real weights, and say which to use.

    Exit status: 0 if every candidate ran, 1 if some were left out, 2 if nothing could be measured.
    """
    from jaxspec.batch.request import Defaults
    from jaxspec.bench import plot
    from jaxspec.bench.drafters.candidates import list_candidates
    from jaxspec.bench.drafters.compare import measure_all, print_results, rows_of
    from jaxspec.bench.drafters.plot import plot_drafters
    from jaxspec.bench.report import check_writable
    from jaxspec.cli.prompts_file import PromptsFile
    from jaxspec.loading.checkpoint import open_checkpoint
    from jaxspec.loading.files.hub import fetch_tokenizer_folder
    from jaxspec.text.tokenizer import Tokenizer

    _refuse_unusable(engine, prompts_path, json_file)
    if plot_file is not None:
        plot.check(plot_file)
    settings = [json_object("speculative_config", text) for text in configs or ()]
    sampling: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    sampling |= {"structured_outputs": read_schema_file(json_schema)}
    sampling |= {} if max_tokens is None else {"max_tokens": max_tokens}
    SamplingParams(**sampling)  # A bad flag would otherwise be reported as a fault of the first row.

    target = open_checkpoint(engine.model, engine.revision, text_only=not engine.max_images)
    folder = fetch_tokenizer_folder(engine.tokenizer, engine.revision) if engine.tokenizer else target.folder
    tokenizer = Tokenizer.from_folder(folder)
    # Every row gets a seed, so that all candidates and passes write the same text.
    defaults = Defaults(sampling, seed=engine.seed or 0, chat=not raw and tokenizer.has_chat_template)
    prompts = PromptsFile(prompts_path, file_format, column or None, encoding).read(defaults, tokenizer, limit)
    if show > len(prompts):
        raise ValueError(f"--show is {show}, but the last prompt is number {len(prompts)}")
    candidates = list_candidates(target, models or [], settings, depth)
    check_writable(json_file)

    measured = measure_all(engine, candidates, prompts, passes, json_file)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A character that the output cannot encode must not lose the results.
        sys.stdout.reconfigure(errors="backslashreplace")
    print_results(measured, tokenizer, show)
    if plot_file is not None:
        plot_drafters(rows_of(measured), plot_file)
    if len(measured) < len(candidates):
        raise typer.Exit(SOME_ROWS_FAILED)


def _refuse_unusable(engine: EngineConfig, prompts_path: Path, json_file: Path | None) -> None:
    if engine.load_format == "dummy":
        raise ValueError("--load-format dummy does not apply here: acceptance needs real weights; see `bench step`")
    if engine.skip_tokenizer_init:
        raise ValueError("--skip-tokenizer-init does not apply here: showing an answer needs the tokenizer")
    if json_file is not None and json_file.exists() and prompts_path.exists() and json_file.samefile(prompts_path):
        raise ValueError("--json names the file of --prompts, and would destroy it; choose another")
