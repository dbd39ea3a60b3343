"""Owns the device's state, and launches steps on it without waiting for them."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxspec.engine import plans
from jaxspec.engine.batches import Chunk, Decode, Lease, Prefill, pack
from jaxspec.engine.limits import Limits, fit
from jaxspec.engine.parcel import Parcel
from jaxspec.engine.programs import Programs, Shape
from jaxspec.engine.receipt import Receipt
from jaxspec.engine.spread import create
from jaxspec.models.shards import WHOLE
from jaxspec.models.transformer import empty_cache
from jaxspec.step.admit import Admission
from jaxspec.step.state import Models, Setup, State


class Runner:
    def __init__(self, setup: Setup, models: Models, limits: Limits, dtype: DTypeLike) -> None:
        self.setup, self.models, self.limits, self.dtype = setup, models, limits, dtype
        self._everywhere = None if setup.mesh is None else NamedSharding(setup.mesh, WHOLE)
        self.state = self._initial_state()
        self.programs = Programs(setup, limits, models, self.state)
        self._last_plan: tuple[Parcel, Parcel] | None = None  # on the host, and on the device

    def launch(self, batch: Prefill | Decode, page_table: np.ndarray) -> Receipt:
        launch = self._decode if isinstance(batch, Decode) else self._prefill
        receipt = launch(batch, page_table)  # type: ignore[arg-type]
        receipt.tokens.words.copy_to_host_async()
        return receipt

    def admit(self, leases: list[Lease]) -> None:
        for admission in plans.admissions(leases, self.limits, self.setup.target.vocab_size):
            self._admit(admission)

    def decode_shape(self, rows: int, depth: int, context: int) -> Shape:
        return Shape("decode", fit(self.limits.row_buckets, rows), self.limits.table_width(context), depth)

    def warm_up(self, shapes: Sequence[Shape]) -> None:
        """Compiles the programs, and runs each on padding alone: a first run on a GPU also builds its graph."""
        self.programs.compile([Shape("admit"), *shapes])
        self._admit(plans.blank_admission(self.limits))
        for shape in shapes:
            program, plan = self.programs[shape], self.programs.empty_plan(shape)
            if shape.kind == "prefill_drafter":
                features = self.programs.blank_states(shape, len(self.setup.taps))
                self.state = program(self.models, self.state, plan, features)
            elif shape.kind != "score_prompts":
                self.state = program(self.models, self.state, plan)[0]
        jax.block_until_ready(self.state)

    def reset(self) -> None:
        """Starts from an empty state, since an interrupted launch may have given the old one away."""
        for array in jax.tree.leaves(self.state):
            array.delete()
        self.state = self._initial_state()

    def close(self) -> None:
        for array in jax.tree.leaves((self.models, self.state)):
            array.delete()

    def _admit(self, admission: Admission) -> None:
        self.state = self.state._replace(slots=self.programs[Shape("admit")](self.state.slots, Parcel.of(admission)))

    def _prefill(self, batch: Prefill, page_table: np.ndarray) -> Receipt:
        self.admit(batch.admitted)
        size = plans.prefill_shape(batch.chunks, self.limits)
        plan = plans.prefill_plan(batch.chunks, page_table, self.limits, *size)
        self.state, receipt, hidden, features = self.programs[Shape("prefill", *size)](
            self.models, self.state, Parcel.of(plan)
        )
        if any(chunk.lease.request.lacks_prompt_logprobs for chunk in batch.chunks):
            scores = self.programs[Shape("score_prompts", *size)](
                self.models, self.state.slots, Parcel.of(plan), hidden
            )
            receipt = receipt._replace(prompt_logprobs=scores)

        feeds = np.array([chunk.lease.feeds_drafter for chunk in batch.chunks])
        if feeds.any() and self.setup.taps:  # the features lie where the target's plan put them
            plan = plan._replace(counts=plan.counts * feeds[plan.rows])
            self.state = self.programs[Shape("prefill_drafter", *size)](
                self.models, self.state, Parcel.of(plan), features
            )
        elif feeds.any():
            self._feed_draft_model([chunk for chunk in batch.chunks if chunk.lease.feeds_drafter], page_table)
        return receipt

    def _feed_draft_model(self, chunks: list[Chunk], page_table: np.ndarray) -> None:
        shape = Shape("prefill_drafter", *plans.prefill_shape(chunks, self.limits))
        plan = plans.prefill_plan(chunks, page_table, self.limits, shape.size, shape.table_width)
        self.state = self.programs[shape](
            self.models, self.state, Parcel.of(plan), self.programs.blank_states(shape, 0)
        )

    def _decode(self, batch: Decode, page_table: np.ndarray) -> Receipt:
        for chunks in pack(batch.catch_up, self.limits):
            self._feed_draft_model(chunks, page_table)
        shape = self.decode_shape(len(batch.leases), batch.depth, batch.context)
        plan = Parcel.of(plans.decode_plan(batch.leases, page_table, shape.size, shape.table_width))
        # Most steps repeat the plan before them, and a transfer would leave a gap on the device.
        if self._last_plan is None or not plan.equals(self._last_plan[0]):
            self._last_plan = plan, jax.device_put(plan, self._everywhere)
        self.state, receipt = self.programs[shape](self.models, self.state, self._last_plan[1])
        return receipt

    def _initial_state(self) -> State:
        setup, limits, drafter = self.setup, self.limits, self.setup.drafter
        pool = (limits.num_pages, limits.page_size, self.dtype)
        slots = plans.blank_slots(limits.num_slots, limits.max_model_len)
        return State(
            slots=jax.device_put(slots, self._everywhere, may_alias=False),
            cache=create(lambda: empty_cache(setup.target, *pool), setup.mesh, splits=True),
            drafter=create(
                lambda: () if drafter is None else drafter.initial_state(limits.num_slots, *pool),
                setup.mesh,
                splits=setup.splits_drafter,
            ),
        )
