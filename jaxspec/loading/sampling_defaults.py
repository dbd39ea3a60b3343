"""Reads the sampling options that a model's publisher recommends."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxspec import checks
from jaxspec.loading.files.readers import read_json
from jaxspec.sampling_params import SamplingParams

# The keys of generation_config.json that vLLM reads, with their names in `SamplingParams`.
_NAMES = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_NAMES["max_new_tokens"] = "max_tokens"


def read_sampling_defaults(folder: Path | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Without a folder, only the overrides count."""
    checks.known_names("override_generation_config", overrides, _NAMES)
    path = folder and folder / "generation_config.json"
    given = {**(read_json(path) if path and path.exists() else {}), **overrides}
    defaults = {name: given[key] for key, name in _NAMES.items() if given.get(key) is not None}
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ValueError(f"in the generation config, {error}; see override_generation_config") from None
    return defaults
