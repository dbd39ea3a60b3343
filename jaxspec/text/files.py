"""Reads a tokenizer's files, in the layouts of old and new versions of transformers."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import tokenizers

from jaxspec import checks

logger = logging.getLogger("jaxspec")

T = TypeVar("T")
JsonObject = dict[str, Any]

_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("special", "normalized", "single_word", "lstrip", "rstrip")
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_SENTENCEPIECE_NORMALIZER = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ],
}


def read_settings(folder: Path) -> JsonObject:
    """Returns tokenizer_config.json, merged with the special_tokens_map.json of older versions of transformers."""
    config = _read_object(folder / "tokenizer_config.json")
    older = _read_object(folder / "special_tokens_map.json")
    # As in transformers, the older file takes priority unless the config is recent enough to list the added tokens.
    return older | config if "added_tokens_decoder" in config else config | older


def read_backend(folder: Path, settings: JsonObject) -> Any:
    """Builds the tokenizer of the `tokenizers` library from tokenizer.json and the settings that amend it."""
    if not (folder / "tokenizer.json").exists():
        raise ValueError(f"{folder} has no tokenizer.json; pass as `tokenizer` a model or folder that has one")
    listed, special = _listed_tokens(folder, settings), _special_tokens(folder, settings)

    def build(text: str) -> Any:
        spec = json.loads(text) | {"truncation": None, "padding": None}  # A prompt must never be cut or padded.
        spec["added_tokens"] = _merge_added_tokens(spec.get("added_tokens", []), listed, special, settings)
        _apply_prefix_space_settings(spec, settings)
        backend: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
        return backend.compile() if hasattr(backend, "compile") else backend  # tokenizers 1.0 added this step.

    backend = _read(folder / "tokenizer.json", build)
    if moved := [token for token in listed if backend.token_to_id(token["content"]) not in (token["id"], None)]:
        content = moved[0]["content"]
        message = "the tokenizer's files in %s disagree: %r is listed with id %d, but tokenizer.json gives it id %d"
        logger.warning(message, folder, content, moved[0]["id"], backend.token_to_id(content))
    return backend


def named_tokens(folder: Path, settings: JsonObject) -> dict[str, str]:
    """Returns the text of the special tokens by role, such as `eos_token`."""
    return {role: token["content"] for role, token in _tokens_by_role(folder, settings).items()}


def read_chat_templates(folder: Path) -> dict[str, str]:
    """Returns the templates by name. A template without a name is called "default"."""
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


def _tokens_by_role(folder: Path, settings: JsonObject) -> dict[str, JsonObject]:
    """A model may define roles of its own, such as `image_token`."""
    tokens = {role: settings.get(role) for role in _TOKEN_ROLES}
    tokens |= {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        tokens |= extra
    return {role: _token_entry(f"{role} in {folder}", token, special=True) for role, token in tokens.items() if token}


def _special_tokens(folder: Path, settings: JsonObject) -> list[JsonObject]:
    """Returns the special tokens that the settings declare without an id."""
    tokens = list(_tokens_by_role(folder, settings).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), list):
            tokens += [_token_entry(f"each of {key} in {folder}", token, special=True) for token in settings[key]]
    return tokens


def _listed_tokens(folder: Path, settings: JsonObject) -> list[JsonObject]:
    """Returns the added tokens that files other than tokenizer.json list with an id, in the order of their ids."""
    if "added_tokens_decoder" in settings:
        field, by_id = f"added_tokens_decoder in {folder}", settings["added_tokens_decoder"] or {}
        if not isinstance(by_id, dict) or not all(map(str.isdecimal, by_id)):
            checks.refuse(field, "an object that maps ids to tokens", by_id)
        tokens = [_token_entry(f"each token of {field}", token) | {"id": int(key)} for key, token in by_id.items()]
    else:
        path = folder / "added_tokens.json"
        special = {token["content"] for token in _special_tokens(folder, settings)}
        tokens = [
            _token_entry(f"each token in {path}", content, special=content in special)
            | {"id": checks.integer(f"each id in {path}", token, 0)}
            for content, token in _read_object(path).items()
        ]
    return sorted(tokens, key=lambda token: token["id"])


def _token_entry(field: str, token: Any, *, special: bool = False) -> JsonObject:
    """Converts a token, given as text or as an object with flags, to an entry of `added_tokens` in tokenizer.json."""
    given = token if isinstance(token, dict) else {"content": token}
    special = special or bool(given.get("special"))
    given = {"normalized": not special} | given | {"special": special}
    flags = {flag: bool(given.get(flag)) for flag in _TOKEN_FLAGS}
    return {"id": 0, "content": checks.text(field, given.get("content")), **flags}


def _merge_added_tokens(
    stored: list[JsonObject], listed: list[JsonObject], special: list[JsonObject], settings: JsonObject
) -> list[JsonObject]:
    """The library ignores the entries' ids, and numbers new tokens in this order. It is the order of transformers."""
    tokens = {token["content"]: token for token in stored}
    if "added_tokens_decoder" in settings:  # Its flags replace those in tokenizer.json.
        tokens |= {token["content"]: token for token in listed}
    taken_ids = {token["id"] for token in stored}
    for token in (*(token for token in listed if token["id"] not in taken_ids), *special):
        tokens.setdefault(token["content"], token)
    return list(tokens.values())


def _apply_prefix_space_settings(spec: JsonObject, settings: JsonObject) -> None:
    """Applies `legacy: false` and `add_prefix_space: false` to a SentencePiece tokenizer, as transformers does.

    An older tokenizer.json adds a space at the start of the text and after each special token, whatever these say.
    """
    adds_space = settings.get("add_prefix_space") is not False
    if settings.get("tokenizer_class") in _GENERIC_CLASSES or (adds_space and settings.get("legacy") is not False):
        return
    if spec.get("normalizer") == _SENTENCEPIECE_NORMALIZER and spec.get("pre_tokenizer") is None:
        scheme = "first" if adds_space else "never"
        spec["normalizer"] = None
        spec["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        if not adds_space and (steps := (spec.get("decoder") or {}).get("decoders")):
            spec["decoder"]["decoders"] = [step for step in steps if step["type"] != "Strip"]


def _read_object(path: Path) -> JsonObject:
    content = _read(path, json.loads) if path.exists() else {}
    if not isinstance(content, dict):
        checks.refuse(str(path), "a JSON object", content)
    return content


def _read(path: Path, parse: Callable[[str], T]) -> T:
    try:
        return parse(path.read_text(encoding="utf-8"))
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        raise ValueError(f"cannot read {path} ({' '.join(str(error).split())[:300]}); download it again") from error
