"""Tells whether a model folder still holds the same model, without reading gigabytes."""

import hashlib
from pathlib import Path

# Resumed jobs compare fingerprints across releases, so these must not change.
_MODEL_FILES = ("*.safetensors", "*config.json", "tokenizer.json", "*.jinja", "**/_CHECKPOINT_METADATA")
_SAMPLES = 256
_SAMPLE_BYTES = 4096


def model_fingerprint(model: str) -> str | None:
    """A hash of evenly spaced pieces of each file, which training changes and copying does not. None for a hub id."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        return None
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _MODEL_FILES for path in folder.glob(pattern)):
        size = path.stat().st_size
        digest.update(f"{path.name!r} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
