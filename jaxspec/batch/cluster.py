"""`jaxspec batch --ray`: workers answer chunks of rows. Reading, seeding and writing stay with the job."""

import functools
import itertools
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import pyarrow
import ray
import ray.data

from jaxspec.batch.answering import Save, answer
from jaxspec.batch.request import Dialect, Record
from jaxspec.batch.tasks import Task
from jaxspec.config import EngineConfig
from jaxspec.engine.memory import DEFAULT_SLOTS
from jaxspec.frontend import Frontend

# A worker's slots drain at the end of a chunk, and a worker that dies loses its chunk.
CHUNK_ROWS_PER_SLOT = 16


@dataclass
class Totals:
    """The engine's counters that the progress bar reads."""

    generated_tokens: int = 0
    rounds: int = 0
    accepted_drafts: int = 0

    def add(self, counters: Any, sign: int = 1) -> None:
        for name, value in vars(self).items():
            setattr(self, name, value + sign * getattr(counters, name))


@dataclass
class _Reply:
    records: dict[int, Record] = field(default_factory=dict)  # by line
    totals: Totals = field(default_factory=Totals)


@contextmanager
def start_workers(
    engine: EngineConfig, dialect: Dialect, tasks: Iterable[Task], num_tasks: int, num_workers: int | None
) -> Iterator[tuple[Totals, Callable[[Save], None]]]:
    """Returns once a worker has loaded the model. Yields the counters, and a function that saves every record."""
    with _connection():
        num_workers, gpus_each = _plan_workers(num_workers, engine.tensor_parallel_size)
        slots = engine.max_num_seqs or DEFAULT_SLOTS["gpu" if gpus_each else "cpu"]
        chunks = _chunks(tasks, min(CHUNK_ROWS_PER_SLOT * slots, -(-num_tasks // num_workers)))
        # The reply to an empty first chunk tells at once whether the model loads.
        blocks: list[Any] = [ray.put(_pack(chunk)) for chunk in itertools.chain([[]], chunks)]
        dataset = ray.data.from_arrow_refs(blocks).map_batches(
            _Worker,
            fn_constructor_args=(engine, dialect, Path.cwd()),
            compute=ray.data.ActorPoolStrategy(size=num_workers),
            batch_size=1,
            batch_format="pyarrow",
            num_cpus=1,
            num_gpus=gpus_each,
        )
        tables: Any = iter(dataset.iter_batches(batch_size=1, batch_format="pyarrow", prefetch_batches=0))
        with closing(tables):  # left to the garbage collector, it would connect to Ray again
            first, totals = _unpack(next(tables)), Totals()

            def save_all(save: Save) -> None:
                for reply in itertools.chain([first], map(_unpack, tables)):
                    totals.add(reply.totals)
                    for line, record in reply.records.items():
                        save(line, record)

            yield totals, save_all


class _Worker:
    def __init__(self, engine: EngineConfig, dialect: Dialect, job_folder: Path) -> None:
        self._engine, self._dialect, self._job_folder = engine, dialect, job_folder

    @functools.cached_property
    def _frontend(self) -> Frontend:
        with chdir(self._job_folder if self._job_folder.is_dir() else "."):  # for relative paths to models
            return Frontend(self._engine)

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        reply = _Reply()
        try:
            reply.totals.add(self._frontend.counters, sign=-1)
            answer(self._frontend, self._dialect, _unpack(batch), reply.records.__setitem__)
            reply.totals.add(self._frontend.counters)
        except (ValueError, OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
            return _pack(error)  # raised here, it would reach the user wrapped in Ray's tracebacks
        return _pack(reply)


@contextmanager
def _connection() -> Iterator[None]:
    """To the cluster that Ray finds by its own rules, or else to a new one on this machine."""
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # a download or a chunk of long answers may take hours
    with ray.init(include_dashboard=False, logging_level=logging.ERROR):
        yield


def _plan_workers(asked: int | None, devices_each: int) -> tuple[int, int]:
    """How many workers to start, and the GPUs of each."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus = [int(node.get("CPU", 0)) for node in nodes]
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    room = sum(min(c, g // devices_each) for c, g in zip(cpus, gpus, strict=True)) if any(gpus) else sum(cpus)
    if room < (asked or 1):
        each = f"a CPU and {devices_each} of one machine's GPUs" if any(gpus) else "a CPU"
        raise ValueError(f"the Ray cluster has room for {room} workers, not {asked or 1}; each needs {each}")
    if any(gpus):
        return asked or room, devices_each
    return asked or sum(map(bool, cpus)), 0  # XLA uses all the cores of a machine


def _chunks(tasks: Iterable[Task], size: int) -> Iterator[list[Task]]:
    remaining = iter(tasks)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def _pack(value: object) -> pyarrow.Table:
    """As a table of one cell, since rows and records have no common schema."""
    return pyarrow.table({"pickle": pyarrow.array([pickle.dumps(value)], pyarrow.large_binary())})


def _unpack(table: pyarrow.Table) -> Any:
    value = pickle.loads(table["pickle"][0].as_py())
    if isinstance(value, Exception):
        raise value
    return value
