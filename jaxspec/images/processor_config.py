"""Reads how a model wants its images prepared, from the files of transformers' image processor."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxspec import checks
from jaxspec.loading.files.readers import read_json

DEFAULT_MIN_PIXELS, DEFAULT_MAX_PIXELS = 256**2, 4096**2
# The only values that `ImageReader` and the tower compute. Resampling 3 is bicubic.
_FIXED = {
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
    **dict.fromkeys(("image_mean", "image_std"), [0.5] * 3),
    "rescale_factor": 1 / 255,
    "resample": 3,
}


def read_pixel_bounds(folder: Path, overrides: Mapping[str, int]) -> tuple[int, int]:
    """The least and the greatest area of a resized image. `overrides` may hold `min_pixels` and `max_pixels`."""
    raw = _read_settings(folder)
    for key, value in _FIXED.items():
        if raw.get(key) not in (None, value):
            checks.refuse(f"the image processor's {key}", f"{value!r}, unless language_model_only is set", raw[key])
    size = _as_object("the image processor's size", raw.get("size") or {})  # Despite their names, these are areas.
    least = raw.get("min_pixels") or size.get("shortest_edge", DEFAULT_MIN_PIXELS)
    most = raw.get("max_pixels") or size.get("longest_edge", DEFAULT_MAX_PIXELS)
    most = checks.integer("the image processor's max_pixels", overrides.get("max_pixels", most), 1)
    least = min(checks.integer("the image processor's min_pixels", least, 1), most)
    return checks.integer("min_pixels", overrides.get("min_pixels", least), 1, most), most


def _read_settings(folder: Path) -> dict[str, Any]:
    """Published models have the second file. transformers 5 saves the first, and prefers it."""
    paths = folder / "processor_config.json", folder / "preprocessor_config.json"
    nested, flat = (read_json(path) if path.exists() else {} for path in paths)
    return _as_object("image_processor in processor_config.json", nested.get("image_processor", flat))


def _as_object(field: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        checks.refuse(field, "an object", value)
    return value
