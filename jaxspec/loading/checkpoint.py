"""Opens a Hugging Face checkpoint, and loads its weights."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxspec import checks
from jaxspec.loading.config import parse_config
from jaxspec.loading.files import StoredTensor, list_tensors, read_json
from jaxspec.loading.hub import fetch_files, fetch_folder
from jaxspec.loading.layout import match_tensors
from jaxspec.models.config import ModelConfig

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: ModelConfig
    end_token_ids: frozenset[int]


def open_checkpoint(model: str | os.PathLike, revision: str | None = None) -> Checkpoint:
    """Fetches only the small files, so that an unsupported model is refused before its weights are downloaded."""
    folder = fetch_folder(model, revision)
    name = os.fspath(model)
    if not (folder / "config.json").exists():
        raise ValueError(f"{name!r} has no config.json; use a model in Hugging Face's safetensors format (not GGUF)")
    raw = read_json(folder / "config.json")
    generation = read_json(path) if (path := folder / "generation_config.json").exists() else {}
    try:
        return Checkpoint(name, folder, parse_config(raw), _end_token_ids(raw) | _end_token_ids(generation))
    except ValueError as error:
        raise ValueError(f"cannot run {name!r}: {error}") from None


def load_weights(checkpoint: Checkpoint, dtype: DTypeLike) -> dict[str, jax.Array]:
    """The weights that `checkpoint.config.weight_shapes()` names, on the default device."""
    stored = _stored_tensors(checkpoint)
    try:
        parts = match_tensors(checkpoint.config, stored)
    except ValueError as error:
        raise ValueError(f"cannot run {checkpoint.name!r}: {error}") from None
    # The embedding and the head go first, so that their temporary copies are gone before memory fills up.
    order = sorted(parts, key=lambda name: name.startswith("layers."))
    return {name: _load_joined(parts[name], dtype) for name in order}


def _load_joined(parts: list[StoredTensor], dtype: DTypeLike) -> jax.Array:
    # NumPy joins and casts, since XLA would compile for each shape. Nobody else holds `joined`, so JAX may alias it.
    joined = np.concatenate([part.read() for part in parts], dtype=dtype, casting="unsafe")
    return jax.device_put(joined).block_until_ready()  # or host copies would queue up behind the transfers


def _end_token_ids(raw: dict) -> frozenset[int]:
    ids = raw.get("eos_token_id")
    return frozenset(() if ids is None else checks.token_ids("eos_token_id", ids if isinstance(ids, list) else [ids]))


def _stored_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    filenames = _weight_files(checkpoint.folder)
    fetch_files(checkpoint.name, checkpoint.folder, filenames)
    tensors: dict[str, StoredTensor] = {}
    for filename in filenames:
        if not (checkpoint.folder / filename).is_file():
            advice = "convert pickle (.bin) or GGUF weights first" if filename == _SINGLE_FILE else "download it again"
            raise ValueError(f"{checkpoint.name!r} has no {filename}; {advice}")
        for tensor in list_tensors(checkpoint.folder / filename):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ValueError(f"{checkpoint.name!r} holds tensor {tensor.name!r} in two shards; download it again")
    return tensors


def _weight_files(folder: Path) -> list[str]:
    if (folder / _SINGLE_FILE).exists() or not (folder / _INDEX).exists():
        return [_SINGLE_FILE]
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        checks.refuse(f"weight_map in {folder / _INDEX}", "an object", weight_map)
    for filename in weight_map.values():
        if not isinstance(filename, str) or not re.fullmatch(r"[\w .+-]{1,200}\.safetensors", filename, re.ASCII):
            checks.refuse(f"each shard in {folder / _INDEX}", "a .safetensors file in the same folder", filename)
    return sorted(set(weight_map.values()))
