"""Reads `pytorch_model.bin` without torch.

Python's own unpickler is not used, since it runs what the file tells it to. This one knows only the instructions and
the globals of a dictionary of tensors, and it imports and calls nothing.
"""

import math
import pickletools
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxspec.loading.files.readers import StoredTensor, one_line

_DICT, _TENSOR = "collections OrderedDict", "torch._utils _rebuild_tensor_v2"
_STORAGES = {
    "torch HalfStorage": ("F16", np.dtype(np.float16)),
    "torch BFloat16Storage": ("BF16", np.dtype(jnp.bfloat16)),
    "torch FloatStorage": ("F32", np.dtype(np.float32)),
    "torch LongStorage": ("I64", np.dtype(np.int64)),
    "torch BoolStorage": ("BOOL", np.dtype(np.bool_)),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_MAX_PICKLE_BYTES = 1 << 22  # a draft network's pickle has a few thousand bytes
_FAILURES = (ValueError, LookupError, OSError, EOFError, RuntimeError, OverflowError, struct.error, zipfile.BadZipFile)


@dataclass(frozen=True, eq=False)
class _View:
    """A tensor's place in a storage. All numbers count elements."""

    storage_class: str
    storage_key: str
    storage_size: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else last + 1


def list_pickled_tensors(path: Path) -> list[StoredTensor]:
    with _archive(path) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            raise ValueError("it is compressed")
        if sum(entry.file_size for entry in archive.infolist()) > path.stat().st_size:
            raise ValueError("it is shorter than its entries")
        pickles = [entry for entry in archive.infolist() if entry.filename.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1 or pickles[0].file_size > _MAX_PICKLE_BYTES:
            raise ValueError("it does not hold one small data.pkl")
        top = pickles[0].filename.partition("/")[0]
        if f"{top}/byteorder" in archive.namelist() and archive.read(f"{top}/byteorder") != b"little":
            raise ValueError("it is not little-endian")

        tensors = []
        for name, view in _unpickle(archive.read(pickles[0])).items():
            entry, (dtype_name, dtype) = f"{top}/data/{view.storage_key}", _STORAGES[view.storage_class]
            if archive.getinfo(entry).file_size != view.storage_size * dtype.itemsize:
                raise ValueError(f"the storage of {name!r} is not of its stated size")
            if max(view.offset + view.span, math.prod(view.shape)) > view.storage_size:
                raise ValueError(f"{name!r} does not fit in its storage")
            tensors.append(StoredTensor(name, dtype_name, view.shape, partial(_read, path, entry, view, dtype)))
        return tensors


def _read(path: Path, entry: str, view: _View, dtype: np.dtype) -> np.ndarray:
    with _archive(path) as archive, archive.open(entry) as file:
        file.seek(view.offset * dtype.itemsize)
        values = np.frombuffer(file.read(view.span * dtype.itemsize), dtype, count=view.span)
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(values, view.shape, strides, writeable=False)


def _unpickle(data: bytes) -> dict[str, _View]:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(count: int) -> tuple[Any, ...]:
        return tuple(reversed([stack.pop() for _ in range(count)]))

    for opcode, argument, _ in pickletools.genops(data):
        match opcode.name:
            case "PROTO" | "STOP":
                pass
            case "BINPERSID":  # a storage's description, which `_rebuild` reads
                pass
            case "BINUNICODE" | "BININT" | "BININT1" | "BININT2" | "LONG1":
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "GLOBAL":
                if argument not in (_DICT, _TENSOR, *_STORAGES):
                    raise ValueError(f"it refers to {str(argument).replace(' ', '.')}, which is not allowed")
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE":
                stack.append(pop(len(stack) - marks.pop()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(pop(int(opcode.name[-1])))
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS":
                items = pop(2 if opcode.name == "SETITEM" else len(stack) - marks.pop())
                if not isinstance(stack[-1], dict) or not all(isinstance(key, str) for key in items[::2]):
                    raise ValueError("it sets something other than a name in a dictionary")
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "REDUCE":
                stack.append(_rebuild(*pop(2)))
            case "BUILD":  # the dictionary's `_metadata`
                stack.pop()
            case name:
                raise ValueError(f"it uses the pickle instruction {name}, which is not allowed")

    match stack:
        case [dict(root)] if all(isinstance(value, _View) for value in root.values()):
            return root
    raise ValueError("it holds something other than tensors by name")


def _rebuild(function: Any, arguments: Any) -> dict | _View:
    match arguments:
        case () if function == _DICT:
            return {}
        case (("storage", str(kind), str(key), _, size), offset, tuple(shape), tuple(strides), *_):
            if function == _TENSOR and kind in _STORAGES and len(shape) == len(strides) <= 8:
                if not all(type(number) is int and 0 <= number < 2**48 for number in (size, offset, *shape, *strides)):
                    raise ValueError("a tensor has a size, an offset or a stride that is out of range")
                return _View(kind, key, size, offset, shape, strides)
    raise ValueError("it builds something other than a dictionary or a tensor")


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _FAILURES as error:
        raise ValueError(
            f"cannot read {path} as PyTorch tensors ({one_line(error)}); download it again, or use safetensors"
        ) from error
