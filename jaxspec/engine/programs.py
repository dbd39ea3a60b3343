"""The compiled programs: one for each kind of step and bucket, built on first use or all at once."""

import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxspec.engine import plans
from jaxspec.engine.limits import Limits
from jaxspec.step.admit import admit
from jaxspec.step.decode import decode
from jaxspec.step.prefill import prefill, prefill_drafter, score_prompts
from jaxspec.step.state import Models, Setup, State

# Outside a CUDA graph, a `cond` makes the host wait for its predicate. These put every step into one graph.
COMPILER_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,DYNAMIC_SLICE_FUSION",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_enable_command_buffers_during_profiling": True,
}

_admit = jax.jit(admit, donate_argnums=0)
_score_prompts = jax.jit(score_prompts, static_argnums=0)
_STEPS = {
    step.__name__: jax.jit(step, static_argnums=(0, 1), donate_argnums=3, compiler_options=COMPILER_OPTIONS)
    for step in (decode, prefill, prefill_drafter)
}


Kind = Literal["admit", "decode", "prefill", "prefill_drafter", "score_prompts"]


class Shape(NamedTuple):
    kind: Kind
    size: int = 0  # rows for decode, segments for prefill
    table_width: int = 0
    depth: int = 0


class Programs:
    def __init__(self, setup: Setup, limits: Limits, models: Models, state: State) -> None:
        self.setup, self.limits = setup, limits
        self._models, self._state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (models, state))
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
            futures = [pool.submit(self.trace(shape).lower().compile) for shape in missing]
            for shape, future in zip(missing, futures, strict=True):
                self.compiled[shape] = future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self.compile_seconds += time.perf_counter() - start

    def trace(self, shape: Shape) -> jax.stages.Traced:
        if shape.kind == "admit":
            return _admit.trace(self._state.slots, plans.blank_admission(self.limits))
        if shape.kind == "score_prompts":
            size = (shape.size, self.limits.segment_width, self.setup.target.hidden_size)
            hidden = jax.ShapeDtypeStruct(size, self._models.target["norm.weight"].dtype)
            return _score_prompts.trace(self.setup, self._models, self._state.slots, self.empty_plan(shape), hidden)
        static = shape.depth if shape.kind == "decode" else self.limits.segment_width
        return _STEPS[shape.kind].trace(self.setup, static, self._models, self._state, self.empty_plan(shape))

    def empty_plan(self, shape: Shape) -> Any:
        """A plan of nothing but padding."""
        table = np.zeros((self.limits.num_slots, shape.table_width), np.int32)
        if shape.kind == "decode":
            return plans.decode_plan([], table, shape.size, shape.table_width)
        return plans.prefill_plan([], table, self.limits, shape.size, shape.table_width)
