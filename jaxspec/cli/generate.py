"""The `jaxspec generate` command."""

import dataclasses
import sys
import time
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from jaxspec.cli.options import JsonSchemaFile, read_schema_file, with_engine_options
from jaxspec.config import EngineConfig
from jaxspec.sampling_params import SamplingParams
from jaxspec.text.terminal import printable


@with_engine_options(default_model="HuggingFaceTB/SmolLM2-135M-Instruct", default_drafter="auto")
def generate(
    prompt: Annotated[str, Argument(help="What to ask; - reads standard input.")],
    *,
    max_tokens: Annotated[int, Option(help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="Keep this much of the probability.")] = 1.0,
    top_k: Annotated[int, Option(help="Keep this many tokens; 0 keeps all.")] = 0,
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    json_schema: JsonSchemaFile = None,
    engine: EngineConfig,
) -> None:
    """Stream the answer to one prompt, with the 'auto' drafter unless another is named."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k)
    params.structured_outputs = read_schema_file(json_schema)
    prompt = sys.stdin.read() if prompt == "-" else prompt
    if not prompt:
        raise ValueError("the prompt is empty")

    with Console(stderr=True).status("Loading and compiling"):
        from jaxspec.frontend import Frontend

        frontend = Frontend(dataclasses.replace(engine, max_num_seqs=engine.max_num_seqs or 1))
        if raw or not frontend.tokenizer.has_chat_template:
            generation = frontend.prepare(prompt, params, streams=True)
        else:
            generation = frontend.prepare_chat([{"role": "user", "content": prompt}], params, streams=True)
        stream = frontend.stream(generation)
        output, programs = next(stream), frontend.engine.loop.runner.programs
        # Compile time is subtracted from both readings of the clock, so that the speed leaves it out.
        start = time.perf_counter() - programs.compile_seconds

    escape = printable if sys.stdout.isatty() else str
    print(escape(output.outputs[0].text), end="", flush=True)
    for output in stream:
        print(escape(output.outputs[0].text), end="", flush=True)
    seconds = time.perf_counter() - programs.compile_seconds - start
    print(flush=True)

    if output.outputs[0].finish_reason == "error":
        raise ValueError(output.outputs[0].stop_reason)
    tokens, per_step = frontend.counters.generated_tokens, output.metrics.speculative_decoding.mean_acceptance_length
    print(
        f"{tokens} tokens, {(tokens - 1) / seconds:.1f} tokens per second, {per_step:.2f} tokens per step",
        file=sys.stderr,
    )
