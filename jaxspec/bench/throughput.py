"""`LLM.generate` under several workloads, each beside what it should be compared with."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from jaxspec.bench.idle import idle_share
from jaxspec.bench.models import Row, Subject, engine_of
from jaxspec.bench.step import PAGE_SIZE, time_steps
from jaxspec.llm import LLM
from jaxspec.sampling_params import SamplingParams

LATENCY_RUNS = 30
FIXED_DEPTHS = (1, 2, 3, 5)


@dataclass(frozen=True)
class Load:
    batches: list[int]
    prompt_len: int
    output_len: int
    requests: int
    max_model_len: int | None

    @property
    def options(self) -> dict[str, Any]:
        """The same sizes for every engine of a run, so that they share their compiled programs."""
        length, slots = max(self.max_model_len or 0, 2 * (self.prompt_len + self.output_len)), max(self.batches)
        pages = slots * (-(-length // PAGE_SIZE) + 1)
        return {
            "max_model_len": length,
            "max_num_seqs": slots,
            "num_gpu_blocks_override": pages,
            "enable_prefix_caching": False,
            "seed": 0,
        }


class Decoding(NamedTuple):
    seconds: float
    tokens: int
    steps: int


def measure(subject: Subject, workloads: Sequence[str], load: Load) -> Iterator[Row]:
    measurers = {
        "decode": _decode,
        "mixed": _mixed,
        "latency": _latency,
        "depth": _depth,
        "warmup": _warmup,
        "startup": _startup,
    }
    if "depth" in workloads and subject.drafter == "none":
        raise ValueError("the depth workload needs a --drafter")
    for workload in workloads:
        for row in measurers[workload](subject, load):
            yield {"workload": str(workload)} | row


def _decode(subject: Subject, load: Load) -> Iterator[Row]:
    """Steps per second while decoding, beside the bare loop's over the same contexts."""
    bare: dict[int, float] = {}
    for run_ahead in (True, False):
        with subject.load(**load.options, async_scheduling=run_ahead) as llm:
            depth = engine_of(llm).policy.max_depth
            _warm_up(llm, load, [depth])
            for batch in load.batches:
                run = _decoding(llm, batch, load, runs=1)
                if batch not in bare:
                    bare[batch] = time_steps(llm, batch, load.prompt_len, depth, run.steps, runs=1).seconds
                step = run.seconds / run.steps
                row = subject.labels(llm) | {"async_scheduling": run_ahead, "batch": batch}
                row |= {"tokens_per_s": run.tokens / run.seconds, "step_ms": step * 1e3}
                yield row | {"bare_step_ms": bare[batch] * 1e3, "share_of_bare": bare[batch] / step}


def _mixed(subject: Subject, load: Load) -> Iterator[Row]:
    """Requests of mixed lengths flow through the slots, admissions included."""
    rng = np.random.default_rng(0)
    prompts, outputs = (rng.integers(1, 2 * n, load.requests).tolist() for n in (load.prompt_len, load.output_len))
    for run_ahead in (True, False):
        with subject.load(**load.options, async_scheduling=run_ahead) as llm:
            row = subject.labels(llm) | {"async_scheduling": run_ahead, "batch": max(load.batches)}
            llm.warmup()
            seconds = time_generate(llm, prompts, outputs)
            row |= {"requests": load.requests, "seconds": seconds, "tokens_per_s": sum(outputs) / seconds}
            yield row | {"gpu_idle_share": idle_share(lambda: time_generate(llm, prompts, outputs))}


def _warmup(subject: Subject, load: Load) -> Iterator[Row]:
    """What `warmup()` costs with adaptive depth. Empty the compile cache first to see it cold."""
    with (adaptive := replace(subject, depth=None)).load(**load.options) as llm:
        start = time.perf_counter()
        llm.warmup()
        seconds, programs = time.perf_counter() - start, engine_of(llm).runner.programs
        yield adaptive.labels(llm) | {"programs": len(programs.compiled), "seconds": seconds}


def _startup(subject: Subject, load: Load) -> Iterator[Row]:
    """From loaded weights to the 32nd token, at the default sizes. Only a process's first workload starts afresh."""
    with (adaptive := replace(subject, depth=None)).load() as llm:
        yield adaptive.labels(llm) | {"seconds": time_generate(llm, [load.prompt_len], [32])}


def _latency(subject: Subject, load: Load) -> Iterator[Row]:
    """A request for one token, with the drafter and without. The two take turns, so that drift hits both."""
    subjects = [subject, replace(subject, drafter="none")]
    small = replace(load, batches=[1]).options
    with subjects[0].load(**small) as drafting, subjects[1].load(**small) as plain:
        turns = [[time_generate(llm, [load.prompt_len], [1]) for llm in (drafting, plain)] for _ in range(LATENCY_RUNS)]
        for each, llm, times in zip(subjects, (drafting, plain), zip(*turns, strict=True), strict=True):
            yield each.labels(llm) | {"prompt_len": load.prompt_len, "latency_ms": statistics.median(times) * 1e3}


def _depth(subject: Subject, load: Load) -> Iterator[Row]:
    """Adaptive depth beside the best fixed one, and with a useless drafter beside no drafter at all."""

    def row(variant: Subject, llm: LLM, batch: int) -> Row:
        run = _decoding(llm, batch, load, runs=max(1, 8 // batch))  # a lone request needs several to even out its luck
        return variant.labels(llm) | {"batch": batch, "tokens_per_s": run.tokens / run.seconds}

    fixed: dict[int, list[float]] = {batch: [] for batch in load.batches}
    for depth in (0, *FIXED_DEPTHS):
        variant = replace(subject, depth=depth, drafter=subject.drafter if depth else "none")
        with variant.load(**load.options) as llm:
            _warm_up(llm, load, FIXED_DEPTHS if depth == FIXED_DEPTHS[0] else [depth])  # together, they compile faster
            for batch in load.batches:
                yield (result := row(variant, llm, batch))
                fixed[batch].append(result["tokens_per_s"])
    for variant in (replace(subject, depth=None), replace(subject, depth=None, rates=(0.0,))):
        for batch in load.batches:
            with variant.load(**load.options) as llm:  # a new engine, which has everything to learn
                llm.warmup()
                result = row(variant, llm, batch)
                name, rival = ("best_fixed", max(fixed[batch])) if any(variant.rates) else ("plain", fixed[batch][0])
                yield result | {f"share_of_{name}": result["tokens_per_s"] / rival}


def _warm_up(llm: LLM, load: Load, depths: Sequence[int]) -> None:
    """Only what these batches need, which is a fraction of `llm.warmup()`."""
    engine = engine_of(llm)
    decodes = [engine.runner.decode_shape(batch, depth, load.prompt_len) for batch in load.batches for depth in depths]
    prefills = [shape for shape in engine.shapes() if shape.kind.startswith("prefill")]
    engine.runner.warm_up(decodes + [shape for shape in prefills if shape.table_width <= decodes[0].table_width])


def _decoding(llm: LLM, batch: int, load: Load, runs: int) -> Decoding:
    results: list[Decoding] = []
    while len(results) < runs:
        programs = engine_of(llm).runner.programs.compiled
        compiled, result = len(programs), _watch_decoding(llm, batch, load)
        results += [result] if len(programs) == compiled else []  # compiling disturbs the run-ahead
    return Decoding(*map(sum, zip(*results, strict=True)))


def _watch_decoding(llm: LLM, batch: int, load: Load) -> Decoding:
    """Times `generate` from the last prefill until the first request ends."""
    engine, marks = engine_of(llm), []
    counters, take_step = engine.counters, engine.step
    all_prefilled = counters.prompt_tokens + batch * load.prompt_len

    def step_and_mark() -> None:
        take_step()
        if counters.prompt_tokens == all_prefilled and len(engine.scheduler.running) == batch:
            marks.append((time.perf_counter(), counters.generated_tokens))

    with mock.patch.object(engine, "step", step_and_mark):
        time_generate(llm, [load.prompt_len] * batch, [load.output_len] * batch)
    if len(marks) < 2:
        raise ValueError("the batch was never decoding all at once; raise --output-len")
    return Decoding(marks[-1][0] - marks[0][0], marks[-1][1] - marks[0][1], len(marks) - 1)


def time_generate(llm: LLM, prompt_lens: list[int], output_lens: list[int]) -> float:
    rng, runner = np.random.default_rng(0), engine_of(llm).runner
    prompts = [
        {"prompt_token_ids": rng.integers(runner.config.target.vocab_size, size=n).tolist()} for n in prompt_lens
    ]
    params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in output_lens]
    runner.state.slots.lengths.block_until_ready()  # steps left over from the run before
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    if [len(output.outputs[0].token_ids) for output in outputs] != output_lens:
        raise RuntimeError("a request ended early, so its time means nothing")
    return seconds
