"""`jaxspec batch --ray`: workers answer chunks of rows, while the job's own process reads, seeds and writes them."""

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

from jaxspec.batch.answering import Save, answer_tasks
from jaxspec.batch.request import Dialect, Record
from jaxspec.batch.tasks import Task
from jaxspec.config import EngineConfig
from jaxspec.engine.device.memory import DEFAULT_SLOTS
from jaxspec.frontend import Frontend

# Larger chunks waste less time in idle slots at the end of each chunk, but lose more work when a worker dies.
CHUNK_ROWS_PER_SLOT = 16


@dataclass
class Totals:
    """The sums over all workers of the engine counters that the progress bar shows."""

    generated_tokens: int = 0
    rounds: int = 0
    accepted_drafts: int = 0

    def add(self, counters: Any, sign: int = 1) -> None:
        for name, value in vars(self).items():
            setattr(self, name, value + sign * getattr(counters, name))


@dataclass
class _Reply:
    records: dict[int, Record] = field(default_factory=dict)  # The keys are input lines.
    totals: Totals = field(default_factory=Totals)


@contextmanager
def start_workers(
    engine: EngineConfig, dialect: Dialect, tasks: Iterable[Task], num_tasks: int, num_workers: int | None
) -> Iterator[tuple[Totals, Callable[[Save], None]]]:
    """Waits until a worker has loaded the model, then yields the counters and a function that saves all records."""
    with _connect_to_ray():
        num_workers, gpus_each = _plan_workers(num_workers, engine.tensor_parallel_size)
        slots = engine.max_num_seqs or DEFAULT_SLOTS["gpu" if gpus_each else "cpu"]
        chunks = _chunks(tasks, min(CHUNK_ROWS_PER_SLOT * slots, -(-num_tasks // num_workers)))
        # The first chunk is empty, so that its reply quickly shows whether the model loads.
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
        with closing(tables):  # If the garbage collector closed it later, it would connect to Ray again.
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
        with chdir(self._job_folder if self._job_folder.is_dir() else "."):  # A model's path may be relative.
            return Frontend(self._engine)

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        reply = _Reply()
        try:
            reply.totals.add(self._frontend.counters, sign=-1)
            answer_tasks(self._frontend, self._dialect, _unpack(batch), reply.records.__setitem__)
            reply.totals.add(self._frontend.counters)
        except (ValueError, OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
            return _pack(error)  # If raised here, the error would reach the user wrapped in Ray's tracebacks.
        return _pack(reply)


@contextmanager
def _connect_to_ray() -> Iterator[None]:
    """Connects to the cluster that Ray finds by its own rules, or else starts one on this machine."""
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # A download or a chunk of long answers may take hours.
    with ray.init(include_dashboard=False, logging_level=logging.ERROR):
        yield


def _plan_workers(asked: int | None, devices_each: int) -> tuple[int, int]:
    """Returns how many workers to start, and how many GPUs each one gets."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus = [int(node.get("CPU", 0)) for node in nodes]
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    capacity = sum(min(c, g // devices_each) for c, g in zip(cpus, gpus, strict=True)) if any(gpus) else sum(cpus)
    if capacity < (asked or 1):
        each = f"a CPU and {devices_each} of one machine's GPUs" if any(gpus) else "a CPU"
        raise ValueError(f"the Ray cluster has room for {capacity} workers, not {asked or 1}; each needs {each}")
    if any(gpus):
        return asked or capacity, devices_each
    return asked or sum(map(bool, cpus)), 0  # One worker for each machine is enough, since XLA uses all its cores.


def _chunks(tasks: Iterable[Task], size: int) -> Iterator[list[Task]]:
    remaining = iter(tasks)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def _pack(value: object) -> pyarrow.Table:
    """Pickles the value into a table of one cell, because rows and records have no fixed schema."""
    return pyarrow.table({"pickle": pyarrow.array([pickle.dumps(value)], pyarrow.large_binary())})


def _unpack(table: pyarrow.Table) -> Any:
    value = pickle.loads(table["pickle"][0].as_py())
    if isinstance(value, Exception):
        raise value
    return value
