"""Folders of named arrays in Orbax, with a versioned manifest. Checkpoints and training states are both stored so."""

import json
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxspec import checks
from jaxspec.loading.files import one_line, read_json


def check_vacant(folder: Path) -> None:
    if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise ValueError(f"{folder} already exists; remove it, or name another folder")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, which takes the name only once it is complete."""
    check_vacant(folder)
    folder = folder.resolve()
    staging = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    staging.mkdir(parents=True)
    try:
        yield staging
        staging.rename(folder)  # fails, and replaces nothing, if the name has been taken since
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_manifest(path: Path, version: int, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps({"format_version": version, **content}, indent=2) + "\n")


def read_manifest(path: Path, newest_version: int) -> dict[str, Any]:
    content = read_json(path)
    version = checks.integer(f"format_version in {path}", content.get("format_version"), 1)
    if version > newest_version:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {newest_version}; upgrade jaxspec"
        )
    return content


def write_arrays(folder: Path, arrays: Mapping[str, Any]) -> None:
    import orbax.checkpoint as ocp

    # As NumPy arrays, so that no device is recorded.
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve(), jax.device_get(dict(arrays)))
    if (marker := folder / "commit_success.txt").exists():
        marker.write_text("complete\n")  # Orbax puts the absolute path there, and never reads it


def read_arrays(folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Exactly the arrays that `shapes` names. Their sizes are checked before any is read."""
    import orbax.checkpoint as ocp

    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            stored = checkpointer.metadata(folder.resolve()).item_metadata.tree
            for name in sorted(stored.keys() | shapes.keys()):
                found = tuple(stored[name].shape) if name in stored else None
                if found != shapes.get(name):
                    raise ValueError(f"the shape of {name!r} is {found}, and should be {shapes.get(name)}")
            as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in shapes}
            return checkpointer.restore(folder.resolve(), restore_args=as_numpy)
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, the base class among them
        raise ValueError(f"{folder} is damaged or incomplete ({one_line(error)})") from error
