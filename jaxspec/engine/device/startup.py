"""Starts JAX with its share of the GPU's memory and a compile cache on disk."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as cache_internals
from jax.experimental.compilation_cache import compilation_cache

from jaxspec.config import EngineConfig


def start_jax(gpu_memory_utilization: float = EngineConfig.gpu_memory_utilization) -> jax.Device:
    """Returns the first device."""
    if jax.config.jax_compilation_cache_dir is None:
        with contextlib.suppress(OSError, RuntimeError):  # without a writable home, programs are only compiled again
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxspec" / "programs"
            folder.mkdir(parents=True, exist_ok=True)
            compilation_cache.set_cache_dir(str(folder))
            compilation_cache.reset_cache()
    _delete_unreadable_cache_entries_on_read()
    if {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        return jax.devices()[0]
    os.environ["XLA_CLIENT_MEM_FRACTION"] = str(gpu_memory_utilization)  # read once, when the backend starts
    try:
        return jax.devices()[0]
    finally:
        del os.environ["XLA_CLIENT_MEM_FRACTION"]


def default_dtype(config: EngineConfig, device: jax.Device) -> str:
    return config.dtype if config.dtype != "auto" else "float32" if device.platform == "cpu" else "bfloat16"


@functools.cache
def _delete_unreadable_cache_entries_on_read() -> None:
    """JAX warns about an entry that it cannot read, but never overwrites it, so every later run would compile again.

    No public interface tells which entry failed, so this wraps the function that reads them.
    """
    read = cache_internals.get_executable_and_time

    @functools.wraps(read)
    def read_or_delete(cache_key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read(cache_key, *args, **kwargs)
        except Exception:
            with contextlib.suppress(OSError):
                Path(jax.config.jax_compilation_cache_dir, f"{cache_key}-cache").unlink()
            raise

    cache_internals.get_executable_and_time = read_or_delete
