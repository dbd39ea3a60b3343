"""The compiled programs: one for each kind of step and each bucket of sizes, built on first use or all at once."""

import functools
import gc
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxspec.engine.device import grammar_plans, plans
from jaxspec.engine.device.launching import CONCURRENT, NO_AUTOTUNING, ONE_GRAPH, OVERLAPPED, overlap_is_faster
from jaxspec.engine.device.sharding import abstract, trace_on
from jaxspec.engine.device.transfer import PackedArrays, StepOutput, reserve_outputs
from jaxspec.engine.scheduling.batches import SnapshotEntry
from jaxspec.engine.scheduling.grammar_pool import BLOCK_WORDS, NUM_BLOCKS
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.sampling.grammar import Grammars
from jaxspec.sampling.rows import Slots
from jaxspec.specs.caches import Caches, has_slot_state
from jaxspec.specs.sharding import REPLICATED
from jaxspec.step.admit import admit, assign_grammars, assign_pages, store_grammar, store_outputs
from jaxspec.step.decode import decode_rounds
from jaxspec.step.prefill import prefill, prefill_drafter, score_prompts
from jaxspec.step.snapshots import Snapshots, restore_snapshot, save_snapshot
from jaxspec.step.state import EngineWeights, State, StepConfig
from jaxspec_kernels.linear import FP8

Kind = Literal[
    "admit",
    "assign_pages",
    "store_grammar",
    "assign_grammars",
    "store_outputs",
    "save_snapshot",
    "restore_snapshot",
    "decode",
    "prefill",
    "mixed",
    "prefill_drafter",
    "score_prompts",
]


class Shape(NamedTuple):
    """Identifies one compiled program."""

    kind: Kind
    size: int = 0  # rows for decode, segments for prefill and mixed, pieces for admit
    table_width: int = 0
    depth: int = 0
    has_grammars: bool = False  # for the kinds that emit tokens
    rounds: int = 1  # for decode


class SlotTables(NamedTuple):
    """The part of the state that an admission updates. Each further array would make its launch slower."""

    slots: Slots
    page_table: jax.Array


ASSIGN_PAGES = Shape("assign_pages")
STORE_GRAMMAR, ASSIGN_GRAMMARS = Shape("store_grammar"), Shape("assign_grammars")
SAVE_SNAPSHOT, RESTORE_SNAPSHOT = Shape("save_snapshot"), Shape("restore_snapshot")
STORE_OUTPUTS = Shape("store_outputs")
EMITTING_KINDS = "decode", "prefill", "mixed"
MODEL_KINDS = *EMITTING_KINDS, "prefill_drafter", "score_prompts"  # The other programs only copy a little data.
MAX_COMPILING_THREADS = 16


def jit_steps() -> dict[Kind, Any]:
    """The functions of `jaxspec.step`, jitted, with packed plans and outputs.

    JAX keeps a compiled program for as long as its function exists. Each engine defines these anew, so that closing
    the engine frees its programs.
    """

    def _admit(tables: SlotTables, packed: PackedArrays) -> SlotTables:
        admission, new_pages = packed.unpack()
        return SlotTables(admit(tables.slots, admission), assign_pages(tables.page_table, new_pages))

    def _assign_pages(page_table: jax.Array, new: PackedArrays) -> jax.Array:
        return assign_pages(page_table, new.unpack())

    def _store_grammar(grammars: Grammars, block: PackedArrays) -> Grammars:
        return store_grammar(grammars, block.unpack())

    def _assign_grammars(grammars: Grammars, new: PackedArrays) -> Grammars:
        return assign_grammars(grammars, new.unpack())

    def _store_outputs(store: jax.Array, block: PackedArrays) -> jax.Array:
        return store_outputs(store, block.unpack())

    def _save_snapshot(config: StepConfig, snapshots: Snapshots, caches: Caches, copy: PackedArrays) -> Snapshots:
        return save_snapshot(config.target, snapshots, caches, copy.unpack())

    def _restore_snapshot(config: StepConfig, snapshots: Snapshots, state: State, copy: PackedArrays) -> State:
        return state._replace(caches=restore_snapshot(config.target, snapshots, state.caches, copy.unpack()))

    def _decode(
        config: StepConfig, depth: int, rounds: int, weights: EngineWeights, state: State, packed: PackedArrays
    ) -> tuple:
        plan = packed.unpack()
        plan, buffers = reserve_outputs(plan, rounds * len(plan.slots) * (depth + 1))
        state, emitted = decode_rounds(config, depth, rounds, weights, state, plan)
        return state, buffers.fill(emitted)

    def _prefill(
        config: StepConfig, width: int, weights: EngineWeights, state: State, packed: PackedArrays
    ) -> tuple[State, StepOutput, jax.Array, jax.Array]:
        chunks = packed.unpack()
        chunks, buffers = reserve_outputs(chunks, len(chunks.final_tokens))
        state, emitted, hidden, features = prefill(config, width, weights, state, chunks)
        return state, buffers.fill(emitted), hidden, features

    def _mixed(config: StepConfig, width: int, weights: EngineWeights, state: State, packed: PackedArrays) -> tuple:
        return _prefill(config, width, weights, state, packed)[:2]

    def _prefill_drafter(
        config: StepConfig, weights: EngineWeights, state: State, packed: PackedArrays, features: jax.Array
    ) -> State:
        return prefill_drafter(config, weights, state, packed.unpack(), features)

    def _score_prompts(
        config: StepConfig, weights: EngineWeights, state: State, packed: PackedArrays, hidden: jax.Array
    ) -> PackedArrays:
        return PackedArrays.pack(score_prompts(config, weights, state, packed.unpack(), hidden))

    return {
        "admit": jax.jit(_admit, donate_argnames="tables"),
        "assign_pages": jax.jit(_assign_pages, donate_argnames="page_table"),
        "store_grammar": jax.jit(_store_grammar, donate_argnames="grammars"),
        "assign_grammars": jax.jit(_assign_grammars, donate_argnames="grammars"),
        "store_outputs": jax.jit(_store_outputs, donate_argnames="store"),
        "save_snapshot": jax.jit(_save_snapshot, static_argnames="config", donate_argnames="snapshots"),
        "restore_snapshot": jax.jit(_restore_snapshot, static_argnames="config", donate_argnames="state"),
        "decode": jax.jit(_decode, static_argnames=("config", "depth", "rounds"), donate_argnames="state"),
        "prefill": jax.jit(_prefill, static_argnames=("config", "width"), donate_argnames="state"),
        "mixed": jax.jit(_mixed, static_argnames=("config", "width"), donate_argnames="state"),
        "prefill_drafter": jax.jit(_prefill_drafter, static_argnames="config", donate_argnames="state"),
        "score_prompts": jax.jit(_score_prompts, static_argnames="config"),
    }


class Programs:
    def __init__(
        self,
        config: StepConfig,
        limits: Limits,
        dtype: DTypeLike,
        weights: EngineWeights,
        state: State,
        snapshots: Snapshots,
    ) -> None:
        self.config, self.limits, self.dtype = config, limits, dtype
        self._weights, self._state, self._snapshots = abstract((weights, state, snapshots), config.mesh)
        replicated = None if config.mesh is None else NamedSharding(config.mesh, REPLICATED)
        pool: Any = jax.ShapeDtypeStruct([NUM_BLOCKS * BLOCK_WORDS], "int32")
        grammars = Grammars(pool, *grammar_plans.blank_rows(limits.num_slots))
        self.grammar_specs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated), grammars
        )
        self._steps = jit_steps()
        self.compiled: dict[Shape, jax.stages.Compiled] = {}
        self.compile_seconds = 0.0
        self._locks: dict[Shape, threading.Lock] = {}

    def __getitem__(self, shape: Shape) -> jax.stages.Compiled:
        """Compiles the program if it is missing, or waits for the thread that is already doing so."""
        if shape not in self.compiled:
            with self._locks.setdefault(shape, threading.Lock()):
                if shape not in self.compiled:
                    start = time.perf_counter()
                    self.compiled[shape] = self.trace(shape).lower().compile(self.options(shape))
                    self.compile_seconds += time.perf_counter() - start
        return self.compiled[shape]

    def mean_compile_seconds(self) -> float:
        """The mean time to compile a program, leaving out the small ones that take almost none."""
        return self.compile_seconds / max(1, sum(shape.kind in MODEL_KINDS for shape in list(self.compiled)))

    def compile(self, shapes: Iterable[Shape], is_cancelled: Callable[[], bool] = lambda: False) -> None:
        """Tracing holds the GIL and XLA does not, so each program compiles on a thread while the next is traced."""

        def compile_one(shape: Shape, lowered: jax.stages.Lowered) -> None:
            if not is_cancelled():
                self.compiled[shape] = lowered.compile(self.options(shape))

        start = time.perf_counter()
        missing = (shape for shape in shapes if shape not in self.compiled and not is_cancelled())
        with ThreadPoolExecutor(min(MAX_COMPILING_THREADS, os.cpu_count() or 1)) as pool:
            futures = [pool.submit(compile_one, shape, self.trace(shape).lower()) for shape in missing]
            if futures:  # Tracing brings Python close to a full collection, which would otherwise pause a later step.
                gc.collect()
            for future in futures:
                future.result()
        self.compile_seconds += time.perf_counter() - start

    def close(self) -> None:
        self.compiled.clear()
        self._steps = {}

    def options(self, shape: Shape) -> dict[str, Any]:
        return self.launch_options(shape) | ({} if self.config.kernels == "xla" else NO_AUTOTUNING)

    def launch_options(self, shape: Shape) -> dict[str, Any]:
        if shape.kind != "decode":
            return ONE_GRAPH
        # FP8 kernels are too busy widening to gain from an early start, and too short for a slow host to keep up.
        has_fp8 = any(weight.dtype == FP8 for weight in self._weights.target.values())
        tokens = self.config.needs.token_budget(shape.size, shape.depth)
        if not has_fp8 and shape.rounds == 1 and overlap_is_faster(self.config, tokens):
            return OVERLAPPED
        return CONCURRENT if has_slot_state(self.config.target.caches()) else ONE_GRAPH

    def trace(self, shape: Shape) -> jax.stages.Traced:
        config, weights, state, plan = self.config, self._weights, self._state, self.empty_plan(shape)
        if shape.has_grammars:
            state = state._replace(grammars=self.grammar_specs)
        trace = functools.partial(trace_on, config.mesh, self._steps[shape.kind])
        match shape.kind:
            case "admit":
                tables = SlotTables(state.slots, state.page_table)
                return trace((), (tables, plan), tables)
            case "assign_pages":
                return trace((), (state.page_table, plan), state.page_table)
            case "store_grammar" | "assign_grammars":
                return trace((), (self.grammar_specs, plan), self.grammar_specs)
            case "store_outputs":
                return trace((), (state.store, plan), state.store)
            case "save_snapshot":
                return trace((config,), (self._snapshots, state.caches, plan), self._snapshots)
            case "restore_snapshot":
                return trace((config,), (self._snapshots, state, plan), state)
            case "decode":
                return trace((config, shape.depth, shape.rounds), (weights, state, plan), (state, ...))
            case "prefill":
                return trace((config, self.limits.segment_width), (weights, state, plan), (state, ..., ..., ...))
            case "mixed":
                return trace((config, self.limits.segment_width), (weights, state, plan), (state, ...))
            case "prefill_drafter":
                return trace((config,), (weights, state, plan, self.zero_states(shape, len(config.needs.taps))), state)
            case "score_prompts":
                return trace((config,), (weights, state, plan, self.zero_states(shape, 1)), ...)

    def zero_states(self, shape: Shape, count: int) -> np.ndarray:
        """Zeros in the shape of `count` of the target's hidden states for each token of a prefill."""
        return np.zeros((shape.size, self.limits.segment_width, count * self.config.target.hidden_size), self.dtype)

    def empty_plan(self, shape: Shape) -> PackedArrays:
        """A plan that holds only padding, so running it changes nothing."""
        match shape.kind:
            case "admit":
                return PackedArrays.pack(
                    (plans.blank_admission(self.limits, shape.size), plans.new_pages([], self.limits))
                )
            case "assign_pages":
                return PackedArrays.pack(plans.new_pages([], self.limits))
            case "store_grammar":
                return PackedArrays.pack(grammar_plans.blank_block())
            case "assign_grammars":
                return PackedArrays.pack(grammar_plans.blank_admission(self.limits))
            case "store_outputs":
                return PackedArrays.pack(plans.store_block(0, []))
            case "save_snapshot" | "restore_snapshot":
                out_of_range = SnapshotEntry(self.limits.num_slots, self.limits.num_snapshots)
                return PackedArrays.pack(plans.snapshot_copy(out_of_range))
            case "decode":
                return PackedArrays.pack(plans.decode_plan([], self.limits, shape.size, shape.table_width))
        decoding = () if shape.kind == "mixed" else None
        return PackedArrays.pack(plans.prefill_plan([], self.limits, shape.size, shape.table_width, decoding))
