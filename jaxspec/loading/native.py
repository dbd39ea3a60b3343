"""The native checkpoint: `jaxspec.json`, the weights in Orbax, and the tokenizer's files.

The configs' field names and defaults, and the weights' names, are part of the format. A new field needs a default
that keeps the old behaviour; any other change needs a new version, and a reader for the old one.
"""

import dataclasses
import shutil
import typing
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxspec import checks
from jaxspec.loading import store
from jaxspec.loading.hub import SMALL_FILES
from jaxspec.loading.placement import AS_STORED, Placement
from jaxspec.models.config import LinearScaling, Llama3Scaling, ModelConfig, YarnScaling
from jaxspec.models.head_config import HeadConfig
from jaxspec.models.layers import Weights

FORMAT_VERSION = 2  # version 2 added the checksums of the weights' files
MANIFEST, WEIGHTS = "jaxspec.json", "weights"

_KINDS = {
    "model": ModelConfig,
    "head": HeadConfig,
    "linear": LinearScaling,
    "llama3": Llama3Scaling,
    "yarn": YarnScaling,
}
_TOKENIZER_FILES = [name for name in SMALL_FILES if "token" in name or "template" in name]
_MAY_BE_ZERO = ("block_size", "mask_token_id", "markov_rank")
_MAX_LAYERS = 1024


def is_native(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def read_native(folder: Path) -> tuple[ModelConfig | HeadConfig, frozenset[int]]:
    """The config and the end token ids, from `jaxspec.json` alone."""
    manifest = store.read_manifest(folder / MANIFEST, FORMAT_VERSION)
    try:
        config = _from_json("config", manifest.get("config"), ("model", "head"))
        _check_consistent(config)
        return config, frozenset(checks.token_ids("end_token_ids", manifest.get("end_token_ids")))
    except ValueError as error:
        raise ValueError(f"cannot use {folder / MANIFEST}: {error}") from None


def load_native_weights(
    folder: Path, config: ModelConfig, dtype: DTypeLike, placement: Placement = AS_STORED
) -> Weights:
    """The weights that `config.weight_shapes()` names, where `placement` puts them."""
    shapes = config.weight_shapes()
    arrays = store.read_arrays(folder / WEIGHTS, shapes, store.read_manifest(folder / MANIFEST, FORMAT_VERSION))
    if "token_ids" in arrays:
        checks.token_ids(f"token_ids in {folder}", arrays["token_ids"], vocab_size=config.vocab_size)
    weights: Weights = {}
    for name in shapes:  # NumPy casts, since XLA would compile for each shape
        weights |= placement.place(
            config, name, arrays.pop(name).astype(np.int32 if name == "token_ids" else dtype, copy=False)
        )
    return weights


def save_native(
    folder: Path,
    config: ModelConfig,
    weights: Weights,
    *,
    end_token_ids: frozenset[int] = frozenset(),
    tokenizer_folder: Path | None = None,
) -> None:
    """Writes all of it or nothing, to a folder that is empty or not there. What a head borrows is left out."""
    shapes = config.weight_shapes()
    for name, shape in shapes.items():
        if name not in weights or weights[name].shape != shape:
            raise ValueError(f"the config asks for a weight {name!r} of shape {shape}, and there is none")
    with store.new_folder(folder) as staging:
        checksums = store.write_arrays(staging / WEIGHTS, {name: weights[name] for name in shapes})
        manifest = {"config": _to_json(config), "end_token_ids": sorted(end_token_ids), "sha256": checksums}
        store.write_manifest(staging / MANIFEST, FORMAT_VERSION, manifest)
        if tokenizer_folder is not None:
            _copy_tokenizer(tokenizer_folder, staging)


def _to_json(config: Any) -> dict[str, Any]:
    kind = next(name for name, cls in _KINDS.items() if type(config) is cls)
    fields = vars(config).items()
    return {"kind": kind} | {name: _to_json(x) if dataclasses.is_dataclass(x) else x for name, x in fields}


def _from_json(owner: str, raw: Any, kinds: tuple[str, ...]) -> Any:
    if not isinstance(raw, dict):
        checks.refuse(owner, "an object", raw)
    cls = _KINDS[checks.choice(f"the kind of {owner}", raw.get("kind"), kinds)]
    fields = {field.name: field for field in dataclasses.fields(cls)}
    if unknown := raw.keys() - fields.keys() - {"kind"}:
        raise ValueError(f"this release does not know {min(unknown)!r} in {owner}; upgrade jaxspec")
    needed = [field for name, field in fields.items() if name in raw or field.default is dataclasses.MISSING]
    return cls(**{field.name: _checked(field, raw.get(field.name)) for field in needed})


def _checked(field: dataclasses.Field, value: Any) -> Any:
    name = field.name
    if value is None and field.default is None:
        return None
    if name == "rope_scaling":
        return _from_json(name, value, ("linear", "llama3", "yarn"))
    if field.type in (tuple[int, ...], tuple[int, ...] | None):
        return tuple(checks.integer(f"each of {name}", x, 0) for x in checks.items(name, value, "layers", _MAX_LAYERS))
    if typing.get_origin(field.type) is typing.Literal:
        return checks.choice(name, value, typing.get_args(field.type))
    if field.type is bool:
        return checks.boolean(name, value)
    if field.type is float:
        return checks.number(name, value, 0, 1e30, exclude_low=True)
    return checks.integer(name, value, int(name not in _MAY_BE_ZERO), _MAX_LAYERS if name == "num_layers" else 2**28)


def _check_consistent(config: ModelConfig) -> None:
    if config.num_heads % config.num_kv_heads:
        checks.refuse("num_heads", f"a multiple of num_kv_heads ({config.num_kv_heads})", config.num_heads)
    if config.head_dim % 2:
        checks.refuse("head_dim", "even", config.head_dim)
    checks.number("rope_theta", config.rope_theta, 1, 1e30, exclude_low=True)
    if isinstance(config, HeadConfig):
        if config.sliding_layers:
            checks.integer("sliding_window", config.sliding_window, 1)
        checks.integer("the number of taps", len(config.taps), 1)
        if config.drafts_blocks:
            checks.integer("block_size", config.block_size, 1 if config.sample_from_anchor else 2)
            checks.integer("mask_token_id", config.mask_token_id, 0, config.vocab_size - 1)


def _copy_tokenizer(source: Path, folder: Path) -> None:
    for path in (path for pattern in _TOKENIZER_FILES for path in source.glob(pattern)):
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
