"""Folders of named arrays in Orbax, with a versioned manifest. Checkpoints and training states both use them."""

import hashlib
import json
import secrets
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxspec import checks
from jaxspec.loading.files.readers import one_line, read_json

ARRAYS_READ_AT_ONCE = 16  # enough to keep several cores busy, without holding a whole model on the host


def check_vacant(folder: Path) -> None:
    if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise ValueError(f"{folder} already exists; remove it, or name another folder")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, and renames it to `folder` when the block succeeds."""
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


def write_arrays(folder: Path, arrays: Mapping[str, Any]) -> dict[str, str]:
    """Returns the SHA-256 of each file written, which the caller stores in its manifest under "sha256"."""
    import orbax.checkpoint as ocp

    # Save NumPy arrays, so that the files name no device.
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False)) as checkpointer:
        checkpointer.save(folder.resolve(), jax.device_get(dict(arrays)))
    if (marker := folder / "commit_success.txt").exists():
        marker.write_text("complete\n")  # Orbax puts the absolute path there, and never reads it
    return _file_checksums(folder)


def read_arrays(
    folder: Path, shapes: Mapping[str, tuple[int, ...]], manifest: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    return dict(zip(shapes, stream_arrays(folder, shapes, manifest), strict=True))


def stream_arrays(
    folder: Path, shapes: Mapping[str, tuple[int, ...]], manifest: Mapping[str, Any]
) -> Iterator[np.ndarray]:
    """Exactly the arrays that `shapes` names, in its order. The checksums and the arrays' sizes are checked first."""
    if not folder.is_dir():
        raise ValueError(f"the folder {folder} is missing; copy or download the whole checkpoint again")
    try:
        if manifest["format_version"] >= 2:  # version 1 has no checksums
            _verify_checksums(folder, manifest.get("sha256"))
        yield from _read_with_tensorstore(folder, shapes)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder} is damaged or incomplete ({one_line(error)})") from error


def _file_checksums(folder: Path) -> dict[str, str]:
    def checksum(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(checksum, names), strict=True))


def _verify_checksums(folder: Path, expected: object) -> None:
    """Files that are not listed are ignored, because file managers and sync tools add their own."""
    if not isinstance(expected, dict) or not expected:
        checks.refuse("sha256 in the manifest", "an object with a checksum for each file", expected)
    found = _file_checksums(folder)
    for name, checksum in expected.items():
        if found.get(name) != checksum:
            raise ValueError(f"{name} does not match its checksum" if name in found else f"{name} is missing")


def _read_with_tensorstore(folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[np.ndarray]:
    """Orbax's own reader is not used. When one read fails, it closes its event loop while the other reads are
    still running, and each of them then prints a traceback."""
    import tensorstore as ts

    files = ts.KvStore.open({"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder.resolve()}/"}}).result()
    names = [entry["key_metadata"][0]["key"] for entry in read_json(folder / "_METADATA")["tree_metadata"].values()]
    spec = {"driver": "zarr", "fill_missing_data_reads": False}
    stored = {name: ts.open(spec, kvstore=files / f"{name}/", read=True).result() for name in names}
    for name in sorted(stored.keys() | shapes.keys()):
        found = stored[name].shape if name in stored else None
        if found != shapes.get(name):
            raise ValueError(f"the shape of {name!r} is {found}, and should be {shapes.get(name)}")
    ordered = [stored[name] for name in shapes]
    with ThreadPoolExecutor() as pool:
        for first in range(0, len(ordered), ARRAYS_READ_AT_ONCE):
            yield from pool.map(lambda array: array.read().result(), ordered[first : first + ARRAYS_READ_AT_ONCE])
