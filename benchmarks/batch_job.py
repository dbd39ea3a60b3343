"""Measures the batch job: its throughput beside `LLM.generate`, and its memory and time as the input grows."""

import dataclasses
import json
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import typer

from jaxspec.batch import job
from jaxspec.cli.options import with_engine_options
from jaxspec.config import EngineConfig
from jaxspec.sampling_params import SamplingParams

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)


@app.command()
@with_engine_options(default_model=None)
def throughput(
    *, rows: int = 1000, prompt_len: int = 64, output_len: int = 64, repeats: int = 5, engine: EngineConfig
) -> None:
    """Time the batch job and `LLM.generate` alternately, on the same rows and the same engine.

    The lengths are averages. --model may also name a shape of `jaxspec bench`.
    """
    from jaxspec.bench.models import folder_of
    from jaxspec.llm import LLM

    # With a prefix cache, each run would skip the prefill that the previous run did.
    engine = dataclasses.replace(engine, model=folder_of(engine.model), enable_prefix_caching=False)
    with LLM(**dataclasses.asdict(engine)) as llm, tempfile.TemporaryDirectory() as folder:
        rng, frontend = random.Random(0), llm._frontend
        prompts: list[dict[str, Any]] = []
        options: list[dict[str, Any]] = []
        for seed in range(rows):
            ids = rng.choices(range(frontend.vocab_size), k=rng.randint(1, 2 * prompt_len - 1))
            prompts.append({"prompt_token_ids": ids})
            options.append({"seed": seed, "max_tokens": rng.randint(1, 2 * output_len - 1), "ignore_eos": True})
        batch_job = job.Job(
            input=Path(folder, "in"), output=Path(folder, "out"), engine=engine, sampling={}, overwrite=True
        )
        batch_job.input.write_text("".join(json.dumps(a | b) + "\n" for a, b in zip(prompts, options, strict=True)))
        params = [SamplingParams(**each) for each in options]

        def run_job() -> None:
            with mock.patch.object(job, "load_frontend", return_value=nullcontext(frontend)):
                if job.run_job(batch_job):
                    sys.exit("some rows failed, so the runs cannot be compared")

        runs = {"LLM.generate": lambda: llm.generate(prompts, params, use_tqdm=False), "job": run_job}
        run_job()  # This first run compiles the programs, and is not timed.
        speeds: dict[str, list[float]] = {name: [] for name in runs}
        cpu_seconds = dict.fromkeys(runs, 0.0)  # On a busy machine, CPU time varies less than elapsed time.
        for repeat in range(repeats):
            for name in sorted(runs, reverse=repeat % 2 == 1):
                tokens, start = frontend.counters.generated_tokens, time.perf_counter()
                cpu_seconds[name] -= time.process_time()
                runs[name]()
                cpu_seconds[name] += time.process_time()
                speeds[name].append((frontend.counters.generated_tokens - tokens) / (time.perf_counter() - start))

    for name, values in speeds.items():
        speed = f"{statistics.median(values):,.0f} tokens/s ({min(values):,.0f} to {max(values):,.0f})"
        print(f"{name}: {speed}, {cpu_seconds[name] / repeats:.2f} s of CPU time a run")
    ratios = [in_job / direct for in_job, direct in zip(speeds["job"], speeds["LLM.generate"], strict=True)]
    print(f"job / LLM.generate: {statistics.median(ratios):.1%} ({min(ratios):.1%} to {max(ratios):.1%})")
    print(f"load average: {os.getloadavg()[0]:.1f}")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def scale(context: typer.Context, rows: Annotated[list[int], typer.Option()] = [10_000, 100_000]) -> None:  # noqa: B006
    """Run `jaxspec batch` in a new process for each size, with any further flags, such as --model."""
    # An untimed run fills the compile cache, because compiling would raise the first run's peak memory.
    _run_command(min(rows), context.args)
    for count in rows:
        seconds, cpu_seconds, peak_bytes = _run_command(count, context.args)
        usage = f"{peak_bytes / 2**20:.0f} MiB at the peak, {seconds:.1f} s, {cpu_seconds:.1f} s of CPU time"
        print(f"{count:,} rows: {usage}; load average {os.getloadavg()[0]:.1f}", flush=True)


def _run_command(rows: int, flags: list[str]) -> tuple[float, float, int]:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "in").open("w") as file:
            for number in range(rows):
                print(json.dumps({"id": f"row-{number}", "prompt_token_ids": list(b"Row %d" % number)}), file=file)
        command = [sys.executable, "-m", "jaxspec", "batch", "-i", f"{folder}/in", "-o", f"{folder}/out"]
        start = time.perf_counter()
        process = os.posix_spawn(sys.executable, [*command, "--max-tokens", "2", "--seed", "0", *flags], os.environ)
        _, status, usage = os.wait4(process, 0)
        if status:
            sys.exit("the job failed")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes


if __name__ == "__main__":
    app()
