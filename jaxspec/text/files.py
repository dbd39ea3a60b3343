"""Reads the tokenizer's files, in the layouts of old and new versions of transformers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import tokenizers

from jaxspec import checks

T = TypeVar("T")

_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def read_backend(folder: Path) -> Any:
    if not (folder / "tokenizer.json").exists():
        raise ValueError(f"{folder} has no tokenizer.json; pass as `tokenizer` a model or folder that has one")
    return _read(folder / "tokenizer.json", _parse_backend)


def _parse_backend(text: str) -> Any:
    """An object that encodes and decodes, without the truncation and padding that the file may ask for."""
    backend: Any = tokenizers.Tokenizer.from_str(json.dumps(json.loads(text) | {"truncation": None, "padding": None}))
    return backend.compile() if hasattr(backend, "compile") else backend  # a step of its own since tokenizers 1.0


def read_named_tokens(folder: Path) -> dict[str, str]:
    """The special tokens by role, such as `eos_token`."""
    config = _read_object(folder / "tokenizer_config.json")
    older = _read_object(folder / "special_tokens_map.json")
    # As in transformers, the older file wins unless the config is recent enough to list the added tokens.
    settings = older | config if "added_tokens_decoder" in config else config | older
    return {
        role: checks.text(f"{role} in {folder}", token.get("content") if isinstance(token, dict) else token)
        for role in _TOKEN_ROLES
        if (token := settings.get(role))
    }


def read_chat_templates(folder: Path) -> dict[str, str]:
    """The templates by name; a lone one is called "default"."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: _read(path, str) for name, path in paths.items()}

    settings = _read_object(folder / "chat_template.json") | _read_object(folder / "tokenizer_config.json")
    match stored := settings.get("chat_template") or []:
        case str():
            return {"default": stored}
        case list() if all(map(_is_named_template, stored)):
            return {entry["name"]: entry["template"] for entry in stored}
    checks.refuse(f"chat_template in {folder}", "a template or a list of named templates", stored)


def _is_named_template(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "template"))


def _read_object(path: Path) -> dict[str, Any]:
    content = _read(path, json.loads) if path.exists() else {}
    if not isinstance(content, dict):
        checks.refuse(str(path), "a JSON object", content)
    return content


def _read(path: Path, parse: Callable[[str], T]) -> T:
    try:
        return parse(path.read_text(encoding="utf-8"))
    except Exception as error:  # tokenizers raises the base class
        raise ValueError(f"cannot read {path} ({' '.join(str(error).split())[:300]}); download it again") from error
