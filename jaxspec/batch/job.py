"""Runs a batch job: checks the input and output, loads the model, answers the missing rows and sorts the results."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxspec import checks
from jaxspec.batch.answering import answer_tasks
from jaxspec.batch.formats import Format, detect_format
from jaxspec.batch.journal import Journal, sorting_path
from jaxspec.batch.progress import Counts, Speed, print_status, print_status_on_terminal, progress_bar
from jaxspec.batch.request import DEFAULT_MAX_TOKENS, Defaults, Record
from jaxspec.batch.resume import MODEL_FILES, OTHER_MODEL_FILES, lock_resume_file, model_fingerprint, resume_path
from jaxspec.batch.source import Source, open_source, quoted
from jaxspec.batch.tasks import Shard, Tasks
from jaxspec.config import EngineConfig
from jaxspec.protocol.fields import SAMPLING_FIELDS
from jaxspec.protocol.request import Request
from jaxspec.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxspec.frontend import Frontend

# An output with one of these suffixes would be opened by programs that cannot read JSON Lines.
_OTHER_FORMAT_SUFFIXES = {
    *(".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet", ".pq", ".arrow", ".feather", ".avro", ".orc"),
    *(".db", ".sqlite", ".pkl", ".pickle", ".xml", ".html", ".yaml", ".yml"),
    *(".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".tar"),
}


@dataclass(frozen=True, kw_only=True)
class Job:
    input: Path
    output: Path
    engine: EngineConfig
    sampling: dict[str, Any]  # Fields of `SamplingParams`, for rows that do not set them.
    chat: bool = False
    file_format: Format | None = None
    column: str | None = None
    encoding: str | None = None
    shard: Shard = dataclasses.field(default_factory=Shard)
    overwrite: bool = False
    ray: bool = False
    ray_workers: int | None = None


def load_frontend(config: EngineConfig) -> AbstractContextManager["Frontend"]:
    # Importing JAX is slow, so it is left until the job is known to be able to start.
    from jaxspec.frontend import Frontend

    return Frontend(config)


def run_job(job: Job) -> int:
    """Returns how many rows failed. Raises ValueError or OSError if the job cannot start or go on."""
    _check_ray(job)
    output = _checked_output(job)
    _check_output_suffix(job, output)
    defaults = Defaults(job.sampling, job.engine.seed, job.chat)
    with open_source(job.input, job.encoding) as source:
        is_new_job = not resume_path(output).exists()  # A job of format version 1 may have read such an array as text.
        file_format = job.file_format or detect_format(source, job.column, refuse_titled_array=is_new_job)
        tasks = Tasks(source, file_format, job.column, defaults, str(job.engine.model), job.shard)
        with lock_resume_file(output, _settings(job, source, file_format)) as resume_file:
            journal = Journal(output, resume_file, job.overwrite)
            total, runnable, last_line = _count_rows(tasks)
            journal.load(last_line)
            notes = [f"{journal.num_rows:,} from an earlier run"] if journal.num_rows else []
            if runnable and journal.num_rows < total:
                print_status_on_terminal(
                    f"{total:,} rows, {total - runnable:,} invalid, {journal.num_rows:,} done. Loading the model."
                )
                notes.append(_generate(job, tasks, journal, total))
            else:
                with _writing_output(journal, job.output):
                    for row, problem in tasks if journal.num_rows < total else ():
                        if row.line not in journal:
                            journal.append(row.line, tasks.dialect.failure(row, str(problem)))

    counts = f"{total - journal.num_failed:,} of {total:,} rows succeeded, {journal.num_failed:,} failed"
    print_status("; ".join([f"{quoted(job.output)}: {counts}", *notes]))
    if journal.first_failure:
        print_status("First failure, on line {}: {}".format(*journal.first_failure))
    return journal.num_failed


def _generate(job: Job, tasks: Tasks, journal: Journal, total: int) -> str:
    """Runs the rows that the journal lacks, and returns the speed as text for the summary."""
    missing = ((row, request) for row, request in tasks if row.line not in journal)
    with ExitStack() as stack:
        counters: Counts
        if job.ray:
            from jaxspec.batch.cluster import start_workers  # Ray is an optional dependency.

            workers = start_workers(job.engine, tasks.dialect, missing, total - journal.num_rows, job.ray_workers)
            counters, save_all = stack.enter_context(workers)
        else:
            frontend = stack.enter_context(load_frontend(job.engine))
            counters, save_all = frontend.counters, partial(answer_tasks, frontend, tasks.dialect, missing)
        speed = Speed(counters)
        with _writing_output(journal, job.output), progress_bar(speed, journal.num_rows, total) as show_progress:

            def save(line: int, record: Record) -> None:
                journal.append(line, record)
                show_progress(journal.num_rows)

            save_all(save)
            return str(speed)


def _check_ray(job: Job) -> None:
    if job.ray_workers is not None:
        checks.integer("--ray-workers", job.ray_workers, 1)
        if not job.ray:
            raise ValueError("--ray-workers cannot be used without --ray")
    if job.ray and not all(map(find_spec, ("ray", "pandas", "pyarrow"))):
        raise ValueError("--ray needs Ray Data, which is the `ray` extra: pip install 'ray[data]'")


def _count_rows(tasks: Tasks) -> tuple[int, int, int]:
    """Returns the number of rows, the number of valid rows and the last row's line.

    It reads the whole input, so a fault near the end of the file stops the job before the model loads.
    """
    total = runnable = last_line = 0
    for row, request in tasks:
        total, runnable, last_line = total + 1, runnable + isinstance(request, Request), row.line
    return total, runnable, last_line


@contextmanager
def _writing_output(journal: Journal, output: Path) -> Iterator[None]:
    """Writes and sorts the output, and tells the user how to resume after an interruption or a write error."""
    saved = f"rows are saved in {quoted(output)}; run the command again, without --overwrite, to resume"
    try:
        with journal.writing():
            yield
        journal.finish()
    except OSError as error:
        raise OSError(f"{error.strerror or error}. {journal.num_rows:,} {saved}") from error
    except KeyboardInterrupt:
        print_status(f"Interrupted. {journal.num_rows:,} {saved}")
        raise


def _checked_output(job: Job) -> Path:
    name = quoted(job.output)
    if job.output == Path("-") or (job.output.exists() and not job.output.is_file()):
        raise ValueError(f"the output must be a regular file, which {name} is not")
    output = Path(os.path.realpath(job.output))  # Sorting must replace the file itself, not a link to it.
    if not output.parent.is_dir():
        raise ValueError(f"the folder of the output {name} does not exist")
    if not os.access(output.parent, os.W_OK) or (output.exists() and not os.access(output, os.W_OK)):
        raise ValueError(f"no permission to write {name}, or in its folder")
    input_path = Path("/dev/stdin") if job.input == Path("-") else job.input
    for path in (output, resume_path(output), sorting_path(output)):
        if path.exists() and input_path.exists() and path.samefile(input_path):
            raise ValueError(f"writing {name} would destroy the input; choose another output")
    return output


def _check_output_suffix(job: Job, output: Path) -> None:
    name, suffix = quoted(job.output), job.output.suffix.lower()
    if suffix in _OTHER_FORMAT_SUFFIXES:
        # Jobs of format version 1 could have any name, and must still resume.
        if job.overwrite or not (output.exists() and resume_path(output).exists()):
            raise ValueError(f"the output is JSON Lines, so it cannot be named {name}; use the suffix .jsonl")
    elif suffix != ".json":  # Many tools write JSON Lines under this suffix, so it is allowed.
        return
    print_status(f"Despite its name, {name} holds JSON Lines: one object on each line.")


def _settings(job: Job, source: Source, file_format: Format) -> dict[str, Any]:
    """Returns everything that can change a result. The names are stored in the resume file, so they must not change."""
    engine = job.engine.result_settings()
    drafter = (engine["speculative_config"] or {}).get("model")  # This is None unless the drafter can change results.
    sampling = dataclasses.asdict(SamplingParams(**{"max_tokens": DEFAULT_MAX_TOKENS, **job.sampling}))
    return {
        **{name: sampling[name] for name in SAMPLING_FIELDS},
        "openai_chat_max_tokens": job.sampling.get("max_tokens"),
        **engine,
        "model_files": model_fingerprint(job.engine.model),
        "other_model_files": model_fingerprint(job.engine.model, OTHER_MODEL_FILES),
        "tokenizer_files": model_fingerprint(job.engine.tokenizer, MODEL_FILES + OTHER_MODEL_FILES),
        "drafter_files": model_fingerprint(drafter, MODEL_FILES + OTHER_MODEL_FILES),
        "input_sha256": source.digest(),
        "format": Format.CSV if file_format == Format.TSV else file_format,
        "column": job.column,
        "encoding": job.encoding,
        "chat": job.chat,
        "shard": str(job.shard),
    }
