"""Owns the device's state, and launches steps on it without waiting for them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxspec.engine.device import grammar_plans, plans
from jaxspec.engine.device.images import ImageEncoder
from jaxspec.engine.device.programs import (
    ASSIGN_GRAMMARS,
    ASSIGN_PAGES,
    EMITTING_KINDS,
    RESTORE_SNAPSHOT,
    SAVE_SNAPSHOT,
    STORE_GRAMMAR,
    STORE_OUTPUTS,
    Programs,
    Shape,
    SlotTables,
)
from jaxspec.engine.device.sharding import allocate
from jaxspec.engine.device.transfer import PackedArrays, StepOutput
from jaxspec.engine.scheduling.batches import Chunk, Decode, Lease, PageEntry, Prefill, pack
from jaxspec.engine.scheduling.limits import Limits, fit
from jaxspec.grammar.tables import Grammar
from jaxspec.sampling.grammar import Grammars
from jaxspec.sampling.rows import NO_TOKEN
from jaxspec.specs.caches import CacheSizes, arrays_of
from jaxspec.specs.sharding import REPLICATED
from jaxspec.step.snapshots import Snapshots, snapshot_arrays
from jaxspec.step.state import EngineWeights, State, StepConfig


class Runner:
    def __init__(self, config: StepConfig, weights: EngineWeights, limits: Limits, dtype: DTypeLike) -> None:
        self.config, self.weights, self.limits, self.dtype = config, weights, limits, dtype
        self.images = None if config.target.vision is None else ImageEncoder(config.target.vision, limits)
        self._replicated = None if config.mesh is None else NamedSharding(config.mesh, REPLICATED)
        self.state, self.snapshots = self._initial_state(), self._initial_snapshots()
        self.grammars: Grammars | None = None  # allocated on first use, and part of the state only while a step runs
        self.programs = Programs(config, limits, dtype, weights, self.state, self.snapshots)
        self._last_plan: tuple[PackedArrays, PackedArrays] | None = None  # on the host, and on the device
        self._store_end = 0

    def launch(self, batch: Prefill | Decode) -> StepOutput:
        self.assign_pages(batch.new_window_pages, "window_table")
        output = self._decode(batch) if isinstance(batch, Decode) else self._prefill(batch)
        output.tokens.words.copy_to_host_async()
        return output

    def admit(self, leases: list[Lease], entries: Sequence[PageEntry] = ()) -> None:
        """The page table's new entries go with the admissions as far as they fit, which saves a launch."""
        for admission in plans.admissions(leases, self.limits, self.config.target.vocab_size):
            new_pages = plans.new_pages(entries[: plans.PAGE_ENTRIES], self.limits)
            entries = entries[plans.PAGE_ENTRIES :]
            self._run_admit(Shape("admit", len(admission.slots)), PackedArrays.pack((admission, new_pages)))
        self.assign_pages(entries)
        if self.grammars is not None:
            for new in grammar_plans.admissions(leases, self.limits):
                self._update_grammars(ASSIGN_GRAMMARS, PackedArrays.pack(new))

    def store_grammar(self, grammar: Grammar, first_block: int) -> None:
        for block in grammar_plans.blocks(grammar, first_block):
            self._update_grammars(STORE_GRAMMAR, PackedArrays.pack(block))

    def store_outputs(self, outputs: list[list[int]]) -> None:
        """Writes them over the oldest in the store."""
        size = self.config.needs.store_tokens
        tokens = [token for output in outputs for token in (*output, NO_TOKEN)][-size:]
        for first in range(0, len(tokens), plans.STORE_BLOCK):
            piece = tokens[first : first + plans.STORE_BLOCK]
            block = PackedArrays.pack(plans.store_block(self._store_end, piece))
            self.state = self.state._replace(store=self.programs[STORE_OUTPUTS](self.state.store, block))
            self._store_end = (self._store_end + len(piece)) % size

    def assign_pages(self, entries: Sequence[PageEntry], table: str = "page_table") -> None:
        program = self.programs[ASSIGN_PAGES]  # Even without entries, so that it never compiles in mid-answer.
        for first in range(0, len(entries), plans.PAGE_ENTRIES):
            new = PackedArrays.pack(plans.new_pages(entries[first : first + plans.PAGE_ENTRIES], self.limits))
            self.state = self.state._replace(**{table: program(getattr(self.state, table), new)})

    def decode_shape(self, rows: int, depth: int, context: int, has_grammars: bool = False) -> Shape:
        return Shape(
            "decode", fit(self.limits.row_buckets, rows), self.limits.table_width(context), depth, has_grammars
        )

    def mixed_shape(self, has_grammars: bool = False) -> Shape:
        return Shape("mixed", self.limits.mixed_segments, self.limits.page_buckets[-1], has_grammars=has_grammars)

    def run_step(self, shape: Shape, plan: PackedArrays) -> list[Any]:
        """Launches a program that emits tokens, keeps the new state, and returns its other results."""
        state = self.state._replace(grammars=self._allocated_grammars()) if shape.has_grammars else self.state
        state, *results = self.programs[shape](self.weights, state, plan)
        self.state, self.grammars = state._replace(grammars=None), state.grammars or self.grammars
        return results

    def warm_up(self, shapes: Sequence[Shape], is_cancelled: Callable[[], bool] = lambda: False) -> None:
        """Compiles the programs and runs each on an empty plan, because the first run on a GPU builds its graph."""
        programs, admissions = self.programs, [Shape("admit", size) for size in self.limits.piece_buckets]
        programs.compile([*admissions, ASSIGN_PAGES, *shapes], is_cancelled)
        if is_cancelled():
            return
        for shape in admissions:
            self._run_admit(shape, programs.empty_plan(shape))
        self.assign_pages([PageEntry(self.limits.num_slots, 0, 0)])  # This entry is padding.
        if any(shape.has_grammars for shape in shapes):
            for shape in (STORE_GRAMMAR, ASSIGN_GRAMMARS):
                self._update_grammars(shape, programs.empty_plan(shape))
        for shape in shapes:
            program, plan = programs[shape], programs.empty_plan(shape)
            if shape.kind == "prefill_drafter":
                features = programs.zero_states(shape, len(self.config.needs.taps))
                self.state = program(self.weights, self.state, plan, features)
            elif shape in (SAVE_SNAPSHOT, RESTORE_SNAPSHOT):
                self._copy_snapshot(shape, plan)
            elif shape.kind in EMITTING_KINDS:
                self.run_step(shape, plan)
        jax.block_until_ready(self.state)

    def warm_up_images(self) -> None:
        if self.images is not None and (staged := self.state.staged_images) is not None:
            staged = self.images.warm_up(self.weights.target, staged)
            self.state = self.state._replace(staged_images=staged.block_until_ready())

    def forget_images(self) -> None:
        if self.images is not None:
            self.images.recent.clear()

    def reset(self) -> None:
        """Starts from an empty state. A launch that failed may already have consumed the old one."""
        self.free_state()
        self.state, self.snapshots, self.grammars = self._initial_state(), self._initial_snapshots(), None
        jax.block_until_ready(self.state)  # This raises if the device no longer works.

    def free_state(self) -> None:
        """Nothing can run after this until `reset`."""
        self.forget_images()
        for array in jax.tree.leaves((self.state, self.snapshots, self.grammars)):
            array.delete()

    def close(self) -> None:
        self.free_state()
        for array in jax.tree.leaves(self.weights):
            array.delete()
        self.programs.close()

    def _run_admit(self, shape: Shape, admission: PackedArrays) -> None:
        slots, page_table = self.programs[shape](SlotTables(self.state.slots, self.state.page_table), admission)
        self.state = self.state._replace(slots=slots, page_table=page_table)

    def _copy_snapshot(self, shape: Shape, copy: PackedArrays) -> None:
        if shape == SAVE_SNAPSHOT:
            self.snapshots = self.programs[shape](self.snapshots, self.state.caches, copy)
        else:
            self.state = self.programs[shape](self.snapshots, self.state, copy)

    def _allocated_grammars(self) -> Grammars:
        if self.grammars is None:
            specs = self.programs.grammar_specs
            self.grammars = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), specs)
        return self.grammars

    def _update_grammars(self, shape: Shape, update: PackedArrays) -> None:
        self.grammars = self.programs[shape](self._allocated_grammars(), update)

    def _prefill(self, batch: Prefill) -> StepOutput:
        for grammar, first_block in batch.new_grammars:
            self.store_grammar(grammar, first_block)
        self.admit(batch.admitted, batch.new_pages)
        if batch.decoding:
            shape = self.mixed_shape(batch.has_grammars)
            plan = plans.prefill_plan(batch.chunks, self.limits, shape.size, shape.table_width, batch.decoding)
            return self.run_step(shape, PackedArrays.pack(plan))[0]
        for entry in batch.restores:
            self._copy_snapshot(RESTORE_SNAPSHOT, PackedArrays.pack(plans.snapshot_copy(entry)))
        if self.images is not None and (staged := self.state.staged_images) is not None:
            self.state = self.state._replace(staged_images=self.images.stage(self.weights.target, staged, batch.chunks))
        size = batch.stand_in or plans.prefill_shape(batch.chunks, self.limits)
        plan = plans.prefill_plan(batch.chunks, self.limits, *size)
        shape = Shape("prefill", *size, has_grammars=batch.has_grammars)
        output, hidden, features = self.run_step(shape, PackedArrays.pack(plan))
        for entry in batch.saves:
            self._copy_snapshot(SAVE_SNAPSHOT, PackedArrays.pack(plans.snapshot_copy(entry)))
        if plan.scores_prompts:
            program = self.programs[Shape("score_prompts", *size)]
            output = output._replace(prompt_logprobs=program(self.weights, self.state, PackedArrays.pack(plan), hidden))

        drafting = [chunk for chunk in batch.chunks if chunk.lease.feeds_drafter]
        if drafting and self.config.needs.taps:
            # The features are laid out by the target's plan, so reuse it with the other requests' segments emptied.
            is_drafting = np.isin(plan.slots, [chunk.lease.slot for chunk in drafting])
            packed = PackedArrays.pack(plan._replace(counts=plan.counts * is_drafting))
            self.state = self.programs[Shape("prefill_drafter", *size)](self.weights, self.state, packed, features)
        elif drafting:
            self._prefill_drafter_from_tokens(drafting, batch.stand_in)
        return output

    def _prefill_drafter_from_tokens(self, chunks: list[Chunk], size: tuple[int, int] | None = None) -> None:
        shape = Shape("prefill_drafter", *(size or plans.prefill_shape(chunks, self.limits)))
        plan = PackedArrays.pack(plans.prefill_plan(chunks, self.limits, shape.size, shape.table_width))
        self.state = self.programs[shape](self.weights, self.state, plan, self.programs.zero_states(shape, 0))

    def _decode(self, batch: Decode) -> StepOutput:
        self.assign_pages(batch.new_pages)
        for chunks in pack(batch.catch_up, self.limits):
            self._prefill_drafter_from_tokens(chunks)
        shape = self.decode_shape(len(batch.leases), batch.depth, batch.context, batch.has_grammars)
        shape = shape._replace(rounds=batch.rounds)
        if batch.stand_in:
            shape = shape._replace(size=batch.stand_in[0], table_width=batch.stand_in[1])
        plan = PackedArrays.pack(plans.decode_plan(batch.leases, self.limits, shape.size, shape.table_width))
        # Most steps have the same plan as the one before. Sending it again would leave the device idle for a moment.
        if self._last_plan is None or not plan.equals(self._last_plan[0]):
            self._last_plan = plan, jax.device_put(plan, self._replicated)
        (output,) = self.run_step(shape, self._last_plan[1])
        return output

    def _initial_snapshots(self) -> Snapshots:
        config, count = self.config, self.limits.num_snapshots
        sizes = CacheSizes(num_slots=count, num_pages=0, page_size=0, dtype=self.dtype)
        return allocate(snapshot_arrays(config.target), sizes, config.mesh, config.target_shards) if count else []

    def _initial_state(self) -> State:
        config, limits = self.config, self.limits
        sizes = CacheSizes(limits.num_slots, limits.num_pages, limits.page_size, self.dtype)
        target_sizes = replace(sizes, num_window_pages=limits.windows.num_pages)
        slots = plans.blank_slots(limits.num_slots, limits.max_model_len)
        page_table = np.zeros((limits.num_slots, limits.pages_for(limits.max_model_len)), np.int32)
        drafter_arrays = () if config.drafter is None else config.drafter.state_arrays(limits.page_size)
        staged_shape, stored = (limits.max_prefill_tokens, config.target.hidden_size), config.needs.store_tokens
        return State(
            slots=jax.device_put(slots, self._replicated, may_alias=False),
            page_table=jax.device_put(page_table, self._replicated, may_alias=False),
            caches=allocate(
                arrays_of(config.target.caches(), limits.page_size), target_sizes, config.mesh, config.target_shards
            ),
            drafter=allocate(drafter_arrays, sizes, config.mesh, config.drafter_shards),
            staged_images=None if self.images is None else jnp.zeros(staged_shape, self.dtype, device=self._replicated),
            store=jnp.full(stored, NO_TOKEN, jnp.int32, device=self._replicated) if stored else None,
            window_table=jax.device_put(page_table, self._replicated, may_alias=False)
            if limits.windows.window
            else None,
        )
