"""Reads a file of prompts as a batch job does, for a command that needs all of them to be valid."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from jaxspec.batch.formats import Format, detect_format
from jaxspec.batch.request import Defaults
from jaxspec.batch.source import open_source
from jaxspec.batch.tasks import Shard, Tasks
from jaxspec.protocol.request import Request
from jaxspec.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class PromptsFile:
    path: Path
    file_format: Format | None
    column: str | None
    encoding: str | None

    def read(self, defaults: Defaults, tokenizer: Tokenizer, limit: int | None) -> dict[str, Request]:
        """Returns the first `limit` requests by their places in the file. Raises ValueError at the first bad row."""
        with open_source(self.path, self.encoding) as source:
            file_format = self.file_format or detect_format(source, self.column)
            unit = "row" if file_format in (Format.JSON, Format.PARQUET) else "line"
            requests = {}
            for row, request in islice(Tasks(source, file_format, self.column, defaults, "", Shard()), limit):
                place = f"{unit} {row.line} of {source.name}"
                try:
                    requests[place] = _checked(request, tokenizer)
                except ValueError as error:
                    raise ValueError(f"{place}: {error}") from None
            return requests


def _checked(request: Request | str, tokenizer: Tokenizer) -> Request:
    if isinstance(request, str):
        raise ValueError(request)
    if request.messages is not None:  # The engine would do this too, but only after its weights have loaded.
        tokenizer.render_chat(request.messages, request.template_options)
    return request
