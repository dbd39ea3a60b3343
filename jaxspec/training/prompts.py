"""Reads the prompts to train on, from any file that `jaxspec batch` reads.

A training folder stores the hash of its prompts, and numbers its answers by their order. So a file must always give
the same prompts as it did in the release that wrote the folder.
"""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxspec.batch.fields import PROMPT_OPTIONS
from jaxspec.batch.formats import detect_format, read_rows
from jaxspec.batch.openai_dialect import ROW_FIELDS
from jaxspec.batch.request import Defaults, Dialect
from jaxspec.batch.source import Row, open_source
from jaxspec.batch.tasks import detect_dialect
from jaxspec.protocol.fields import PROMPT_FIELDS
from jaxspec.protocol.request import Request
from jaxspec.text.messages import images_in, read_messages


def read_prompts(path: Path, column: str | None, chat: bool, folder_version: int) -> list[Request]:
    """Returns each different prompt once, so that none is both trained on and held out."""
    prompts = {}
    with open_source(path) as source:
        file_format = detect_format(source, column, refuse_titled_array=folder_version > 1)
        dialect = detect_dialect(source, file_format, column, Defaults({}, chat=chat), model="")
        for row in read_rows(source, file_format, column):
            try:
                request = _read_prompt(dialect, row, [column] if column else PROMPT_FIELDS, folder_version)
                if request.messages is not None and images_in(read_messages(request.messages)):
                    raise ValueError("it has an image, and a head is trained on text only")
            except ValueError as error:
                raise ValueError(f"line {row.line} of {source.name}: {error}") from None
            prompts[_prompt_key(request)] = request
        source.check_unchanged()
        if len(prompts) < 2:
            raise ValueError(f"{source.name} needs at least two different prompts, since some are held out")
    return list(prompts.values())


def prompts_hash(prompts: Sequence[Request]) -> str:
    return hashlib.sha256("".join(map(_prompt_key, prompts)).encode()).hexdigest()[:16]


def _prompt_key(request: Request) -> str:
    return json.dumps([request.prompt, request.messages, request.template_options], default=str)


def _read_prompt(dialect: Dialect, row: Row, prompt_fields: Collection[str], folder_version: int) -> Request:
    """Reads only the fields that affect the prompt. Sampling options do not matter, since every answer is greedy."""
    if row.error:
        raise ValueError(row.error)

    def request_with(*options: str) -> Request:
        fields = _null_except(row.fields, {*prompt_fields, *options, *ROW_FIELDS})
        if "body" not in prompt_fields and isinstance(fields.get("body"), dict):
            fields["body"] = _null_except(fields["body"], {*prompt_fields, *options})
        return dialect.request(dataclasses.replace(row, fields=fields))

    if folder_version > 1:
        return request_with(*PROMPT_OPTIONS)
    # Version 1 read a single option, and ignored it for a prompt that did not go through the chat template.
    request = request_with()
    return request if request.messages is None else request_with("chat_template_kwargs")


def _null_except(fields: Mapping[str, Any], kept: Collection[str]) -> dict[str, Any]:
    """A null counts as a missing field. The names stay, because the error for a row without a prompt lists them."""
    return {name: value if name in kept else None for name, value in fields.items()}
