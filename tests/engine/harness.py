"""Workloads for engine tests, and helpers that observe an engine or restrict it."""

import contextlib
import itertools
import random
import time
from typing import NamedTuple

import numpy as np

from jaxspec import SamplingParams
from jaxspec.bench.models import loop_of
from jaxspec.engine.scheduling.batches import Decode
from jaxspec.engine.scheduling.pages import PagePool
from jaxspec.sampling.rows import NO_TOKEN

MAX_LEN, PAGE, SLOTS, PAGES = 48, 4, 4, 48
SIZES = {
    "dtype": "float32",
    "max_model_len": MAX_LEN,
    "block_size": PAGE,
    "max_num_seqs": SLOTS,
    "num_gpu_blocks_override": PAGES,
    "max_num_batched_tokens": 32,
}
SMALL_CHUNKS = {"max_num_batched_tokens": 5}


class Job(NamedTuple):
    tokens: tuple[int, ...]
    max_tokens: int | None = 16
    seed: int | None = None  # A job without a seed is greedy.
    stop_ids: tuple[int, ...] = ()
    allowed_ids: tuple[int, ...] | None = None

    @property
    def prompt(self):
        return {"prompt_token_ids": list(self.tokens)}

    @property
    def params(self):
        return SamplingParams(
            temperature=0 if self.seed is None else 0.8,
            seed=self.seed,
            max_tokens=self.max_tokens,
            stop_token_ids=self.stop_ids,
            allowed_token_ids=self.allowed_ids,
            ignore_eos=True,
        )


def text(length, seed=0):
    return tuple(random.Random(seed).choices(range(250), k=length))


def mixed_jobs():
    """Returns more jobs than slots, with shared prefixes, lengths near page boundaries, and every kind of ending."""
    sizes = [(1, 30), (7, 25), (8, 1), (9, 2), (12, 3), (17, 24), (33, None), (16, 20), (5, 28), (21, 12)]
    return [
        Job(text(length - i % 2) + text(i % 2, seed=i), max_tokens, i if i % 3 else None, tuple(range(i % 4 * 5)))
        for i, (length, max_tokens) in enumerate(sizes)
    ]


def generate(llm, jobs):
    return llm.generate([job.prompt for job in jobs], [job.params for job in jobs])


def tokens_of(outputs):
    return [output.outputs[0].token_ids for output in outputs]


@contextlib.contextmanager
def stalled_after(llm, num_tokens):
    """Stops stepping once that many more tokens exist, so that requests stay open. Messages are still handled."""
    loop = loop_of(llm)
    step, limit = loop.step, loop.counters.generated_tokens + num_tokens
    loop.step = lambda: step() if loop.counters.generated_tokens < limit else time.sleep(0.001)
    try:
        yield
    finally:
        del loop.step


def metrics_of(llm):
    """A histogram is given whole, and a counter with labels by its label."""
    return {
        m.name.partition(":")[2] + "".join(f":{label}" for label in getattr(m, "labels", {}).values()): (
            getattr(m, "value", getattr(m, "values", m))
        )
        for m in llm.get_metrics()
    }


def is_idle(llm):
    """Whether every slot and page is free, once the engine has handled the messages that were sent so far."""
    engine = llm._frontend.engine

    def check():
        scheduler = engine.loop.scheduler
        all_free = scheduler.pool.num_free == len(scheduler.pool._users) and len(scheduler.free_slots) == SLOTS
        return all_free and all(request.finished for request in scheduler.waiting) and not engine.loop.has_work

    return engine.call(check).result()


def tighten(llm):
    """Forces preemptions by leaving only the pages that the longest request needs.

    Only the scheduler's pool shrinks, because a smaller cache on the device would need new programs.
    """
    loop_of(llm).scheduler.pool = PagePool(MAX_LEN // PAGE)
    return llm


def script_depths(llm, depths):
    script = itertools.cycle(depths)
    loop_of(llm).scheduler.choose_depth = lambda rows, context, usable: (next(script), rows)
    return llm


class Recorder:
    """Records every step that an engine launches."""

    def __init__(self, llm):
        self.steps, runner = [], loop_of(llm).runner
        launch = runner.launch

        def record(batch):
            self.steps.append((batch, launch(batch)))
            return self.steps[-1][1]

        runner.launch = record

    @property
    def decodes(self):
        return [batch for batch, _ in self.steps if isinstance(batch, Decode)]

    def rounds(self):
        """Yields the request, its length before the step, and the drafts, for each row of each decode step."""
        lengths = {}
        for batch, output in self.steps:
            if isinstance(batch, Decode):
                rows = zip(batch.leases, *map(_rows, output.tokens.to_host()[:2]), strict=False)
                for lease, tokens, drafts in rows:
                    length = lengths.get(lease, lease.prefill_end + 1)
                    lengths[lease] = length + len(tokens)
                    if tokens:
                        yield lease.request, length, drafts


def _rows(array):
    return [[token for token in row if token != NO_TOKEN] for row in np.asarray(array).tolist()]
