"""`jaxspec bench`."""

import enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

app = typer.Typer(help="Measure speed, with random weights and synthetic acceptance.", no_args_is_help=True)

SHAPES = "llama-3.1-8b, llama-3.2-1b, qwen3-8b, smollm2-135m, or a model's hub id or folder"
JsonFile = Annotated[Path | None, Option("--json", help="Also write the rows to this file.")]
Dtype = Annotated[str, Option(help="auto, float32 or bfloat16.")]
Kernels = Annotated[str, Option(help="auto, pallas or xla.")]
Acceptance = Annotated[float, Option(help="The synthetic tokens per step, as far as the depth allows.")]


class Workload(enum.StrEnum):
    DECODE = "decode"
    MIXED = "mixed"
    LATENCY = "latency"
    DEPTH = "depth"


@app.command()
def step(
    shape: Annotated[list[str] | None, Option(help=f"{SHAPES}. The default suits the device.")] = None,
    drafter: Annotated[list[str], Option(help="none, ngram or a shape.")] = ["none"],  # noqa: B006
    depth: Annotated[list[int], Option(min=0)] = [3],  # noqa: B006
    batch: Annotated[list[int], Option(min=1)] = [1],  # noqa: B006
    context: Annotated[list[int], Option(min=2)] = [1024],  # noqa: B006
    acceptance_length: Acceptance = 2.6,
    steps: Annotated[int, Option(min=1, help="Steps in each timed run.")] = 20,
    dtype: Dtype = "auto",
    kernels: Kernels = "auto",
    json_file: JsonFile = None,
) -> None:
    """Time the bare decoding step against the memory floor. Repeat an option to sweep it."""
    from jaxspec.bench.report import report
    from jaxspec.bench.step import sweep_steps

    options = {"dtype": dtype, "kernels": kernels}
    report(sweep_steps(shape, drafter, depth, batch, context, acceptance_length, steps, options), json_file)


@app.command()
def throughput(
    workload: Annotated[list[Workload], Option(help="See docs/benchmarks.md.")] = [Workload.DECODE],  # noqa: B006
    shape: Annotated[str | None, Option(help=f"{SHAPES}. The default suits the device.")] = None,
    drafter: Annotated[str, Option(help="none, ngram or a shape.")] = "none",
    depth: Annotated[int, Option(min=0)] = 3,
    batch: Annotated[list[int], Option(min=1, help="Requests at once; mixed runs on the greatest.")] = [1],  # noqa: B006
    prompt_len: Annotated[int, Option(min=2, help="Tokens in a prompt; the mean, for mixed.")] = 256,
    output_len: Annotated[int, Option(min=2, help="Tokens in an output; the mean, for mixed.")] = 128,
    requests: Annotated[int, Option(min=1, help="The number of requests, for mixed.")] = 1000,
    acceptance_length: Acceptance = 2.6,
    dtype: Dtype = "auto",
    kernels: Kernels = "auto",
    json_file: JsonFile = None,
) -> None:
    """Time `LLM.generate`, host and all."""
    from jaxspec.bench.models import Subject, default_shape
    from jaxspec.bench.report import report
    from jaxspec.bench.throughput import Load, measure

    subject = Subject(shape or default_shape(), drafter, depth, acceptance_length, {"dtype": dtype, "kernels": kernels})
    report(measure(subject, workload, Load(batch, prompt_len, output_len, requests)), json_file)
