"""Readers of a checkpoint's files. A damaged file raises a ValueError that names it."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp  # importing it also registers bfloat16 with NumPy
import numpy as np
from safetensors import SafetensorError, safe_open

FLOAT_TYPES, FP8_TYPE = ("F16", "BF16", "F32"), "F8_E4M3"


class StoredScales(NamedTuple):
    block: tuple[int, int]  # the rows and columns that share one scale
    read: Callable[[], np.ndarray]


class StoredTensor(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    scales: StoredScales | None = None  # only for an FP8 matrix


def list_tensors(path: Path) -> list[StoredTensor]:
    """Reads only the header of a safetensors file."""

    def read(name: str) -> np.ndarray:
        # The pages of a mapped file count as our memory until it is closed, so it is opened for one tensor only.
        with _reading(path), safe_open(path, framework="numpy") as file:
            return _read_fp8(path, name) if file.get_slice(name).get_dtype() == FP8_TYPE else file.get_tensor(name)

    with _reading(path), safe_open(path, framework="numpy") as file:
        headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  # not iterable
        return [
            StoredTensor(name, entry.get_dtype(), tuple(entry.get_shape()), partial(read, name))
            for name, entry in headers.items()
        ]


def read_json(path: Path) -> dict[str, Any]:
    with _reading(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
        return content


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


def _read_fp8(path: Path, name: str) -> np.ndarray:
    """The safetensors package has checked the header, but it cannot return FP8 to NumPy."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        values = np.fromfile(file, np.uint8, math.prod(entry["shape"]), offset=entry["data_offsets"][0])
    return values.view(jnp.float8_e4m3fn).reshape(entry["shape"])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or one_line(error)}") from error
    except (ValueError, RecursionError, SafetensorError) as error:
        raise ValueError(f"{path} is damaged or incomplete ({one_line(error)}); download it again") from error
