"""The `jaxspec convert` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def convert(
    model: Annotated[str, Argument(help="A hub id or a folder.")],
    output: Annotated[Path, Argument(help="A new or empty folder.")],
    target: Annotated[str | None, Option(help="For a head: the model that it drafts for.")] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    dtype: Annotated[str, Option(help="auto, float32 or bfloat16. auto loses no precision.")] = "auto",
    layout: Annotated[str, Option(help="native, or speculators (heads only), for vLLM.")] = "native",
    text_only: Annotated[bool, Option("--language-model-only", help="Leave the vision tower out.")] = False,
) -> None:
    """Rewrite a model or a drafter's head in the native format, which is Orbax."""
    from jaxspec.loading import convert

    convert.convert(model, output, target=target, revision=revision, dtype=dtype, layout=layout, text_only=text_only)
