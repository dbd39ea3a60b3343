"""The `jaxspec` command. Nothing here imports JAX until a command runs, so `--help` is quick."""

import logging
import sys
import traceback

import typer

from jaxspec.cli import bench
from jaxspec.cli.batch import batch
from jaxspec.cli.convert import convert
from jaxspec.cli.generate import generate
from jaxspec.cli.serve import serve
from jaxspec.cli.train import train_drafter
from jaxspec.text.terminal import printable

COULD_NOT_RUN = 2  # The exit status 1 means that some rows of a batch job failed.

app = typer.Typer(
    help="Speculative decoding for LLMs in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate)
app.command()(serve)
app.command()(batch)
app.add_typer(bench.app, name="bench")
app.command()(convert)
app.command()(train_drafter)


def main(argv: list[str] | None = None) -> None:
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs a traceback for errors that it also raises.
    try:
        app(args=argv, prog_name="jaxspec")
    except Exception as error:
        message = " ".join(str(error).splitlines())
        # TensorStore also reports a full disk as RESOURCE_EXHAUSTED, but it adds an `os_error_code`.
        if isinstance(error, MemoryError) or ("RESOURCE_EXHAUSTED" in message and "os_error_code" not in message):
            message = f"out of memory; lower --gpu-memory-utilization, --max-num-seqs or --max-model-len ({message})"
        elif not isinstance(error, ValueError | OSError):
            traceback.print_exc()  # Any other exception is a bug in jaxspec.
        print(f"jaxspec: {printable(message)}", file=sys.stderr)
        sys.exit(COULD_NOT_RUN)
