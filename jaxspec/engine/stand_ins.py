"""Keeps compiling out of conversations.

While an interactive request runs, a missing program is compiled in the background, and a compiled one of another size
stands in for it. A larger one gets more padding, and a smaller one runs several times. No program can stand in for one
with a wider page table, so those are compiled before the context reaches them.

Other requests wait for the right program, so that their rounding does not depend on timing.
"""

from collections.abc import Callable, Collection

from jaxspec.engine.device import plans
from jaxspec.engine.device.background import BackgroundCompiler
from jaxspec.engine.device.programs import Shape
from jaxspec.engine.device.runner import Runner
from jaxspec.engine.scheduling.batches import Chunk, Decode, Prefill
from jaxspec.engine.scheduling.depth import FixedDepth
from jaxspec.engine.scheduling.limits import fit
from jaxspec.engine.scheduling.scheduler import Scheduler

NEXT_MESSAGE_TOKENS = 128  # Programs are compiled ahead for twice the context and this many more tokens.


class StandIns:
    def __init__(self, runner: Runner, depth: FixedDepth, scheduler: Callable[[], Scheduler]) -> None:
        self.compiler, self.is_enabled = BackgroundCompiler(runner.programs), True
        self._runner, self._limits, self._depth, self._scheduler = runner, runner.limits, depth, scheduler
        self._compiled: Collection[Shape] = runner.programs.compiled
        self._last_prefill: list[Shape] = []

    def choose_depth(self, rows: int, context: int, usable: int) -> tuple[int, int]:
        """The policy's depth and rows, or the nearest that a compiled program can run."""
        depth, rows = self._depth.choose(rows, context, usable)
        wanted = self._decode_shape(rows, depth, context + depth)
        if wanted in self._compiled or not self._is_interactive():
            return depth, rows
        least_depth = self._depth.least_depth(depth)
        able = [
            other
            for other in self._like(wanted)
            if other.depth >= least_depth and other.table_width >= self._limits.table_width(context + other.depth)
        ]
        if not able:
            return depth, rows
        self.compiler.ask(wanted)
        best = min(able, key=lambda other: (-min(rows, other.size), abs(other.depth - depth)))
        return best.depth, min(rows, best.size)

    def choose_segments(self, chunks: list[Chunk]) -> int | None:
        """If only smaller programs are compiled for this pass, how many segments the largest of them holds."""
        wanted = self._prefill_shapes(chunks)
        able = self._able(wanted)
        if not able or able[-1].size >= wanted[0].size:
            return None
        self._ask(wanted)
        return able[-1].size

    def may_mix(self) -> bool:
        """While the mixed program compiles, prompts and decoding rows take separate steps."""
        shape = self._runner.mixed_shape(self._scheduler().grammars.in_use)
        if shape in self._compiled or not self._is_interactive():
            return True
        self.compiler.ask(shape)
        return False

    def assign(self, batch: Prefill | Decode) -> Prefill | Decode:
        """Returns the batch with the sizes of its stand-in, if it needs one, and starts to compile what comes next."""
        if isinstance(batch, Prefill) and batch.decoding:
            return batch
        if isinstance(batch, Decode):
            wanted = [self._decode_shape(len(batch.leases), batch.depth, batch.context)]
        else:
            wanted = self._prefill_shapes(batch.chunks)
        used = wanted
        if stand_in := next((other for other in self._able(wanted) if other.size >= wanted[0].size), None):
            self._ask(wanted)
            used = [shape._replace(size=stand_in.size, table_width=stand_in.table_width) for shape in wanted]
            batch = batch._replace(stand_in=(stand_in.size, stand_in.table_width))
        if isinstance(batch, Decode):
            width = self._limits.table_width(2 * batch.context + NEXT_MESSAGE_TOKENS)
            if width > used[0].table_width and self._is_interactive():
                wider = fit(self._limits.page_buckets, used[0].table_width + 1)
                self._ask([shape._replace(table_width=wider) for shape in used + self._last_prefill])
        else:
            self._last_prefill = used
            if used[0] not in self._compiled and self._is_interactive():
                self._ask_for_first_decode()
        return batch

    def _ask_for_first_decode(self) -> None:
        """The engine's thread is about to compile a prefill, and the step after it can compile at the same time."""
        if leases := [lease for lease in self._scheduler().running.values() if lease.room > self._depth.depth]:
            context = max(lease.length_bound for lease in leases) + self._depth.depth
            self.compiler.ask(self._decode_shape(len(leases), self._depth.depth, context))

    def _able(self, wanted: list[Shape]) -> list[Shape]:
        """The programs of any size that can stand in for a step's first, smallest first. None if none is needed."""
        if all(shape in self._compiled for shape in wanted) or not self._is_interactive():
            return []
        return sorted(
            other
            for other in self._like(wanted[0])
            if other.table_width >= wanted[0].table_width
            and all(
                shape._replace(size=other.size, table_width=other.table_width) in self._compiled for shape in wanted
            )
            and other.depth == wanted[0].depth
        )

    def _like(self, shape: Shape) -> list[Shape]:
        compiled = list(self._compiled)  # The other thread may add to it.
        wanted = shape.kind, shape.has_grammars, shape.rounds
        return [other for other in compiled if (other.kind, other.has_grammars, other.rounds) == wanted]

    def _ask(self, shapes: list[Shape]) -> None:
        for shape in shapes:
            self.compiler.ask(shape)

    def _is_interactive(self) -> bool:
        return self.is_enabled and any(request.is_interactive for request in self._scheduler().running)

    def _decode_shape(self, rows: int, depth: int, context: int) -> Shape:
        return self._runner.decode_shape(rows, depth, context, self._scheduler().grammars.in_use)

    def _prefill_shapes(self, chunks: list[Chunk]) -> list[Shape]:
        size = plans.prefill_shape(chunks, self._limits)
        shapes = [Shape("prefill", *size, has_grammars=self._scheduler().grammars.in_use)]
        shapes += [Shape("prefill_drafter", *size)] * any(chunk.lease.feeds_drafter for chunk in chunks)
        return shapes + [Shape("score_prompts", *size)] * any(c.lease.request.lacks_prompt_logprobs for c in chunks)
