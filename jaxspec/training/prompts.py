"""Reads the prompts to train on, from any file that `jaxspec batch` reads."""

import json
from pathlib import Path

from jaxspec.batch.formats import detect_format
from jaxspec.batch.request import Defaults, Request
from jaxspec.batch.source import open_source
from jaxspec.batch.tasks import Shard, Tasks


def read_prompts(path: Path, column: str | None, chat: bool, model: str) -> dict[str, Request]:
    """By content, so that a repeated prompt cannot be both trained on and held out."""
    prompts = {}
    with open_source(path) as source:
        tasks = Tasks(source, detect_format(source, column), column, Defaults({}, chat=chat), model, Shard())
        for row, request in tasks:
            if isinstance(request, str):
                raise ValueError(f"line {row.line} of {source.name}: {request}")
            prompts[json.dumps([request.prompt, request.messages, request.template_options], default=str)] = request
        if len(prompts) < 2:
            raise ValueError(f"{source.name} needs at least two different prompts, since some are held out")
    return prompts
