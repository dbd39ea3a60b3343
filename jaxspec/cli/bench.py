"""The `jaxspec bench` commands."""

import enum
import itertools
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from jaxspec.config import MAX_DEPTH

app = typer.Typer(help="Measure speed, with random weights and synthetic acceptance.", no_args_is_help=True)

SHAPE_HELP = "llama-3.1-8b, llama-3.2-1b, qwen3-8b, smollm2-135m, or a model's hub id or folder"
DEFAULT_SWEEP = ["none"], [3], [1], [1024]  # The defaults of --drafter, --depth, --batch and --context.
JsonFile = Annotated[Path | None, Option("--json", help="Also write the rows to this file.")]
Dtype = Annotated[str, Option(help="auto, float32 or bfloat16.")]
Kernels = Annotated[str, Option(help="auto, pallas or xla.")]


class Workload(enum.StrEnum):
    DECODE = "decode"
    MIXED = "mixed"
    LATENCY = "latency"
    DEPTH = "depth"
    WARMUP = "warmup"
    STARTUP = "startup"


class Suite(enum.StrEnum):
    HEADLINE = "headline"


@app.command()
def step(
    shape: Annotated[list[str] | None, Option(help=f"{SHAPE_HELP}. The default suits the device.")] = None,
    drafter: Annotated[list[str], Option(help="none, ngram or a shape.")] = ["none"],  # noqa: B006
    depth: Annotated[list[int], Option(min=0)] = [3],  # noqa: B006
    batch: Annotated[list[int], Option(min=1)] = [1],  # noqa: B006
    context: Annotated[list[int], Option(min=2)] = [1024],  # noqa: B006
    acceptance_length: Annotated[
        float, Option(min=1, max=33, help="Synthetic tokens per step, if the depth allows.")
    ] = 2.6,
    max_model_len: Annotated[int | None, Option(help="Default: what the steps need.")] = None,
    num_gpu_blocks_override: Annotated[int | None, Option(help="Default: what the steps need.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Steps in each timed run: 100, or 20 on a CPU.")] = None,
    dtype: Dtype = "auto",
    kernels: Kernels = "auto",
    json_file: JsonFile = None,
    quantization: Annotated[str | None, Option(help="fp8.")] = None,
    batch_invariant: Annotated[bool, Option("--batch-invariant")] = False,
    packs_accepted_tokens: Annotated[bool, Option("--disable-padded-drafter-batch")] = False,
    suite: Annotated[Suite | None, Option(help="A fixed list of cases for an 80 GB GPU, instead of a sweep.")] = None,
    plot_file: Annotated[Path | None, Option("--plot", help="Draw the rows to this .png or .svg file.")] = None,
    profile: Annotated[Path | None, Option(help="Write a trace of a few steps of each case to this folder.")] = None,
) -> None:
    """Time one decoding step, and compare it with the hardware's lower bound. Repeat an option to sweep it."""
    from jaxspec.bench import plot
    from jaxspec.bench.headline import headline
    from jaxspec.bench.models import default_shape
    from jaxspec.bench.report import report
    from jaxspec.bench.step import StepCase, default_steps, measure_step

    if suite and (
        shape
        or quantization
        or batch_invariant
        or packs_accepted_tokens
        or (drafter, depth, batch, context) != DEFAULT_SWEEP
    ):
        raise ValueError("--suite chooses the shapes, drafters, depths, batches, contexts and modes itself")
    if plot_file is not None:
        plot.check(plot_file)
    if profile is not None:
        profile.mkdir(parents=True, exist_ok=True)  # A bad path then fails before the benchmark runs.
    steps = steps or default_steps()
    options = {
        "dtype": dtype,
        "kernels": kernels,
        "max_model_len": max_model_len,
        "num_gpu_blocks_override": num_gpu_blocks_override,
    }
    drafting = [(name, k) for name in drafter for k in ([0] if name == "none" else depth)]
    sweep = itertools.product(shape or [default_shape()], drafting, batch, context)
    cases = [
        StepCase(name, *pair, rows, length, quantization, batch_invariant, packs_accepted_tokens)
        for name, pair, rows, length in sweep
    ]
    for case in [] if suite else cases:
        case.check(steps)
    rows = (measure_step(case, acceptance_length, steps, options, profile) for case in cases)
    saved = report(headline(acceptance_length, steps, options, profile) if suite else rows, json_file)
    if plot_file is not None:
        plot.plot(saved, plot_file)


@app.command()
def throughput(
    workload: Annotated[list[Workload], Option(help="See docs/benchmarks.md.")] = [Workload.DECODE],  # noqa: B006
    shape: Annotated[str | None, Option(help=f"{SHAPE_HELP}. The default suits the device.")] = None,
    drafter: Annotated[str, Option(help="none, ngram or a shape.")] = "none",
    depth: Annotated[int, Option(min=0)] = 3,
    batch: Annotated[list[int], Option(min=1, help="Batch size; 'mixed' uses the largest.")] = [1],  # noqa: B006
    prompt_len: Annotated[int, Option(min=2, help="Tokens in a prompt; the mean, for mixed.")] = 128,
    output_len: Annotated[int, Option(min=32, help="Tokens in an output; the mean, for mixed.")] = 128,
    requests: Annotated[int, Option(min=1, help="The number of requests, for mixed.")] = 1000,
    max_model_len: Annotated[int | None, Option(help="Default: what the requests need.")] = None,
    acceptance_rate: Annotated[float, Option(min=0, max=1, help="The synthetic chance that a draft passes.")] = 0.8,
    dtype: Dtype = "auto",
    kernels: Kernels = "auto",
    json_file: JsonFile = None,
) -> None:
    """Time `LLM.generate`, including the host's work."""
    from jaxspec.bench.models import EngineSetup, default_shape
    from jaxspec.bench.report import report
    from jaxspec.bench.throughput import RequestSizes, measure

    rates = tuple(acceptance_rate ** (i + 1) for i in range(MAX_DEPTH))
    setup = EngineSetup(shape or default_shape(), drafter, depth, rates, {"dtype": dtype, "kernels": kernels})
    report(measure(setup, workload, RequestSizes(batch, prompt_len, output_len, requests, max_model_len)), json_file)
