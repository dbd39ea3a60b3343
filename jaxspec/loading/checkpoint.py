"""Opens a checkpoint, Hugging Face's or our own, and loads its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from jaxspec import checks
from jaxspec.loading.config import Json, parse_config
from jaxspec.loading.files import StoredTensor, read_json
from jaxspec.loading.head_kind import detect_method, may_be_head, method_in_config
from jaxspec.loading.head_layout import match_head_tensors, with_standard_names
from jaxspec.loading.hub import fetch_folder, fetch_subfolder
from jaxspec.loading.layout import match_tensors
from jaxspec.loading.native import WEIGHTS, is_native, load_native_weights, read_native
from jaxspec.loading.placement import AS_STORED, Placement
from jaxspec.loading.weight_files import head_tensors, model_tensors
from jaxspec.models.config import ModelConfig
from jaxspec.models.head_config import HeadConfig
from jaxspec.models.layers import Weights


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
    if _is_head(name, folder):
        raise ValueError(f"{name!r} is a drafter's head, which cannot run alone; pass it as speculative_config's model")
    return open_model(name, folder)


def open_model(name: str, folder: Path) -> Checkpoint:
    if is_native(folder):
        config, end_ids = read_native(folder)
    else:
        raw = read_config(name, folder)
        generation = read_json(path) if (path := folder / "generation_config.json").exists() else {}
        with refusing(name):
            config, end_ids = parse_config(raw), _end_token_ids(raw) | _end_token_ids(generation)
    # The model cannot generate an id outside its vocabulary, so dropping such an id changes no text.
    return Checkpoint(name, folder, config, frozenset(token for token in end_ids if token < config.vocab_size))


def load_weights(checkpoint: Checkpoint, dtype: DTypeLike, placement: Placement = AS_STORED) -> Weights:
    """The weights that `checkpoint.config.weight_shapes()` names, where `placement` puts them."""
    name, folder, config = checkpoint.name, checkpoint.folder, checkpoint.config
    if is_native(folder):
        fetch_subfolder(name, folder, WEIGHTS)
        return load_native_weights(folder, config, dtype, placement)
    stored = head_tensors(name, folder) if isinstance(config, HeadConfig) else model_tensors(name, folder)
    with refusing(name):
        if not isinstance(config, HeadConfig):
            parts = match_tensors(config, stored)
        elif stored:
            parts = match_head_tensors(config, with_standard_names(stored))
        else:
            raise ValueError("it has neither model.safetensors nor pytorch_model.bin")
    # The embedding and the head go first, so that their temporary copies are gone before memory fills up.
    weights: Weights = {}
    for weight in sorted(parts, key=lambda weight: weight.startswith("layers.")):
        weights |= placement.place(config, weight, _joined(parts[weight], np.int32 if weight == "token_ids" else dtype))
    return weights


def read_config(name: str, folder: Path) -> Json:
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise ValueError(f"{name!r} is an adapter (such as LoRA), not a model; merge it into its base model first")
        raise ValueError(f"{name!r} has no config.json; use a model in Hugging Face's safetensors format (not GGUF)")
    return read_json(folder / "config.json")


@contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot run {name!r}: {error}") from None


def _is_head(name: str, folder: Path) -> bool:
    if is_native(folder):
        return isinstance(read_native(folder)[0], HeadConfig)
    raw = read_config(name, folder)
    if method_in_config(raw) is not None:
        return True
    return may_be_head(raw) and detect_method(raw, with_standard_names(head_tensors(name, folder))) is not None


def _joined(parts: list[StoredTensor], dtype: DTypeLike) -> np.ndarray:
    # NumPy joins and casts, since XLA would compile for each shape. Nobody else holds the result, so JAX may alias it.
    return np.concatenate([part.read() for part in parts], dtype=dtype, casting="unsafe")


def _end_token_ids(raw: Json) -> frozenset[int]:
    ids = raw.get("eos_token_id")
    return frozenset(() if ids is None else checks.token_ids("eos_token_id", ids if isinstance(ids, list) else [ids]))
