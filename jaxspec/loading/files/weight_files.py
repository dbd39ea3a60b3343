"""Finds the files that hold a checkpoint's weights, downloads them, and lists their tensors."""

import re
from pathlib import Path

from jaxspec import checks
from jaxspec.loading.files.hub import fetch_files
from jaxspec.loading.files.pickled import list_pickled_tensors
from jaxspec.loading.files.readers import StoredTensor, list_tensors, read_json

SINGLE_FILE, _INDEX, _PICKLE = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"


def model_tensors(name: str, folder: Path) -> dict[str, StoredTensor]:
    filenames = _safetensors_files(folder)
    fetch_files(name, folder, filenames)
    tensors: dict[str, StoredTensor] = {}
    for filename in filenames:
        if not (folder / filename).is_file():
            advice = "convert pickle (.bin) or GGUF weights first" if filename == SINGLE_FILE else "download it again"
            raise ValueError(f"{name!r} has no {filename}; {advice}")
        for tensor in list_tensors(folder / filename):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ValueError(f"{name!r} holds tensor {tensor.name!r} in two shards; download it again")
    return tensors


def draft_net_tensors(name: str, folder: Path) -> dict[str, StoredTensor]:
    """Some draft networks are published only as a pickle. The result is empty if there are no weights at all."""
    if not (folder / _INDEX).exists() and not (folder / _PICKLE).exists():
        fetch_files(name, folder, [SINGLE_FILE])
    if (folder / _INDEX).exists() or (folder / SINGLE_FILE).exists():
        return model_tensors(name, folder)
    fetch_files(name, folder, [_PICKLE])
    tensors = list_pickled_tensors(folder / _PICKLE) if (folder / _PICKLE).exists() else []
    return {tensor.name: tensor for tensor in tensors}


def listed_tensor_names(folder: Path) -> list[str] | None:
    """The names of a model's tensors, or None if only a download could tell them."""
    if (folder / SINGLE_FILE).exists():
        return [tensor.name for tensor in list_tensors(folder / SINGLE_FILE)]
    return list(_weight_map(folder)) if (folder / _INDEX).exists() else None


def _safetensors_files(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists() or not (folder / _INDEX).exists():
        return [SINGLE_FILE]
    return sorted(set(_weight_map(folder).values()))


def _weight_map(folder: Path) -> dict[str, str]:
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        checks.refuse(f"weight_map in {folder / _INDEX}", "an object", weight_map)
    for filename in weight_map.values():
        if not isinstance(filename, str) or not re.fullmatch(r"[\w .+-]{1,200}\.safetensors", filename, re.ASCII):
            checks.refuse(f"each shard in {folder / _INDEX}", "a .safetensors file in the same folder", filename)
    return weight_map
