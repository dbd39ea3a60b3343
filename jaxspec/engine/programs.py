"""The compiled programs: one for each kind of step and bucket, built on first use or all at once."""

import functools
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxspec.engine import plans
from jaxspec.engine.launching import ONE_GRAPH, OVERLAPPED, overlap_pays
from jaxspec.engine.limits import Limits
from jaxspec.engine.parcel import Parcel
from jaxspec.engine.receipt import Receipt, reserve_receipt
from jaxspec.engine.spread import abstract, trace_on
from jaxspec.sampling.rows import Slots
from jaxspec.step.admit import admit
from jaxspec.step.decode import decode
from jaxspec.step.prefill import prefill, prefill_drafter, score_prompts
from jaxspec.step.state import Models, Setup, State

_step = functools.partial(jax.jit, static_argnames="setup", donate_argnames="state")


@functools.partial(jax.jit, donate_argnames="slots")
def _admit(slots: Slots, admission: Parcel) -> Slots:
    return admit(slots, admission.open())


@functools.partial(_step, static_argnames=("setup", "depth"))
def _decode(setup: Setup, depth: int, models: Models, state: State, plan: Parcel) -> tuple[State, Receipt]:
    rows = plan.open()
    rows, receipt = reserve_receipt(rows, len(rows.slots) * (depth + 1))
    state, emitted = decode(setup, depth, models, state, rows)
    return state, receipt.fill(emitted)


@functools.partial(_step, static_argnames=("setup", "width"))
def _prefill(
    setup: Setup, width: int, models: Models, state: State, plan: Parcel
) -> tuple[State, Receipt, jax.Array, jax.Array]:
    chunks = plan.open()
    chunks, receipt = reserve_receipt(chunks, len(chunks.final_tokens))
    state, emitted, hidden, features = prefill(setup, width, models, state, chunks)
    return state, receipt.fill(emitted), hidden, features


@_step
def _prefill_drafter(setup: Setup, models: Models, state: State, plan: Parcel, features: jax.Array) -> State:
    return prefill_drafter(setup, models, state, plan.open(), features)


@functools.partial(jax.jit, static_argnames="setup")
def _score_prompts(setup: Setup, models: Models, slots: Slots, plan: Parcel, hidden: jax.Array) -> Parcel:
    return Parcel.of(score_prompts(setup, models, slots, plan.open(), hidden))


Kind = Literal["admit", "decode", "prefill", "prefill_drafter", "score_prompts"]


class Shape(NamedTuple):
    kind: Kind
    size: int = 0  # rows for decode, segments for prefill
    table_width: int = 0
    depth: int = 0


class Programs:
    def __init__(self, setup: Setup, limits: Limits, models: Models, state: State) -> None:
        self.setup, self.limits = setup, limits
        self._models, self._state = abstract((models, state), setup.mesh)
        self.compiled: dict[Shape, jax.stages.Compiled] = {}
        self.compile_seconds = 0.0

    def __getitem__(self, shape: Shape) -> jax.stages.Compiled:
        if shape not in self.compiled:
            self.compile([shape])
        return self.compiled[shape]

    def compile(self, shapes: Iterable[Shape]) -> None:
        """Tracing holds the GIL and XLA does not, so each program compiles while the next is traced."""
        start = time.perf_counter()
        pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
        try:
            missing = [shape for shape in shapes if shape not in self.compiled]
            futures = [pool.submit(self.trace(shape).lower().compile, self.options(shape)) for shape in missing]
            for shape, future in zip(missing, futures, strict=True):
                self.compiled[shape] = future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self.compile_seconds += time.perf_counter() - start

    def options(self, shape: Shape) -> dict[str, Any]:
        overlaps = shape.kind == "decode" and overlap_pays(self.setup, shape.size * (shape.depth + 1))
        return OVERLAPPED if overlaps else ONE_GRAPH

    def trace(self, shape: Shape) -> jax.stages.Traced:
        setup, models, state = self.setup, self._models, self._state
        trace = functools.partial(trace_on, setup.mesh)
        if shape.kind == "admit":
            return trace(_admit, (), (state.slots, Parcel.of(plans.blank_admission(self.limits))), state.slots)
        plan, width = self.empty_plan(shape), self.limits.segment_width
        match shape.kind:
            case "decode":
                return trace(_decode, (setup, shape.depth), (models, state, plan), (state, ...))
            case "prefill":
                return trace(_prefill, (setup, width), (models, state, plan), (state, ..., ..., ...))
            case "prefill_drafter":
                features = self.blank_states(shape, len(setup.taps))
                return trace(_prefill_drafter, (setup,), (models, state, plan, features), state)
            case "score_prompts":
                return trace(_score_prompts, (setup,), (models, state.slots, plan, self.blank_states(shape, 1)), ...)

    def blank_states(self, shape: Shape, count: int) -> np.ndarray:
        """Stands in for `count` of the target's hidden states for each token of a prefill."""
        size = (shape.size, self.limits.segment_width, count * self.setup.target.hidden_size)
        return np.zeros(size, self._models.target["norm.weight"].dtype)

    def empty_plan(self, shape: Shape) -> Parcel:
        """A plan of nothing but padding."""
        table = np.zeros((self.limits.num_slots, shape.table_width), np.int32)
        if shape.kind == "decode":
            return Parcel.of(plans.decode_plan([], table, shape.size, shape.table_width))
        return Parcel.of(plans.prefill_plan([], table, self.limits, shape.size, shape.table_width))
