"""`LLM.generate` under four workloads, each beside what it should be compared with."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxspec.bench.idle import idle_share
from jaxspec.bench.models import Row, Subject, engine_of
from jaxspec.bench.step import PAGE_SIZE, time_steps
from jaxspec.engine.depth import LADDER
from jaxspec.llm import LLM
from jaxspec.sampling_params import SamplingParams

LATENCY_RUNS = 30


@dataclass(frozen=True)
class Load:
    batches: list[int]
    prompt_len: int
    output_len: int
    requests: int

    @property
    def options(self) -> dict[str, Any]:
        """The same sizes for every engine of a run, so that they share their compiled programs."""
        length, slots = 2 * (self.prompt_len + self.output_len), max(self.batches)
        pages = slots * (-(-length // PAGE_SIZE) + 1)
        return {
            "max_model_len": length,
            "max_num_seqs": slots,
            "num_gpu_blocks_override": pages,
            "enable_prefix_caching": False,
        }


def measure(subject: Subject, workloads: Sequence[str], load: Load) -> Iterator[Row]:
    measurers = {"decode": _decode, "mixed": _mixed, "latency": _latency, "depth": _depth}
    if "depth" in workloads and subject.drafter == "none":
        raise ValueError("the depth workload needs a --drafter")
    for workload in workloads:
        for row in measurers[workload](subject, load):
            yield {"workload": str(workload)} | row


def _decode(subject: Subject, load: Load) -> Iterator[Row]:
    """The rate while decoding, beside the bare step's over the same contexts."""
    for run_ahead in (True, False):
        with subject.load(**load.options, async_scheduling=run_ahead) as llm:
            for batch in load.batches:
                rate, depth = _decoding_rate(llm, batch, load, runs=3), engine_of(llm).policy.max_depth
                steps = max(1, round(load.output_len / min(subject.acceptance_length, depth + 1)) - 1)
                bare = time_steps(llm, batch, load.prompt_len, depth, steps)
                bare_rate = batch * bare.tokens_per_step / bare.seconds
                figures = {"tokens_per_s": rate, "bare_tokens_per_s": bare_rate, "share_of_bare": rate / bare_rate}
                yield subject.labels(llm) | {"async_scheduling": run_ahead, "batch": batch} | figures


def _mixed(subject: Subject, load: Load) -> Iterator[Row]:
    """Requests of mixed lengths flow through the slots, admissions included."""
    rng = np.random.default_rng(0)
    prompts, outputs = (
        rng.integers(1, 2 * mean, load.requests).tolist() for mean in (load.prompt_len, load.output_len)
    )
    for run_ahead in (True, False):
        with subject.load(**load.options, async_scheduling=run_ahead) as llm:
            llm.warmup()
            seconds = _generate(llm, prompts, outputs)
            yield subject.labels(llm) | {
                "async_scheduling": run_ahead,
                "batch": max(load.batches),
                "requests": load.requests,
                "seconds": seconds,
                "tokens_per_s": sum(outputs) / seconds,
                "gpu_idle_share": idle_share(lambda: _generate(llm, prompts, outputs)),
            }


def _latency(subject: Subject, load: Load) -> Iterator[Row]:
    """A request for one token, with the drafter and without. The two take turns, so that drift hits both."""
    subjects = [subject, replace(subject, drafter="none")]
    small = replace(load, batches=[1]).options
    with subjects[0].load(**small) as drafting, subjects[1].load(**small) as plain:
        turns = [[_generate(llm, [load.prompt_len], [1]) for llm in (drafting, plain)] for _ in range(LATENCY_RUNS)]
        for each, llm, times in zip(subjects, (drafting, plain), zip(*turns, strict=True), strict=True):
            yield each.labels(llm) | {"prompt_len": load.prompt_len, "latency_ms": statistics.median(times) * 1e3}


def _depth(subject: Subject, load: Load) -> Iterator[Row]:
    """Adaptive depth beside fixed depths, with the given acceptance and with none. Depth 0 is plain decoding."""
    best: dict[tuple[float, int], float] = {}
    useless = replace(subject, acceptance_length=1.0)
    with replace(subject, depth=None).load(**load.options) as llm:
        llm.warmup()
    variants = [replace(subject, depth=depth) for depth in (*LADDER, None)]
    for variant in [*variants, replace(useless, depth=None)]:
        with variant.load(**load.options) as llm:
            if variant.depth is None:
                llm.warmup()
            for batch in load.batches:
                rate = _decoding_rate(llm, batch, load, runs=1)
                row = variant.labels(llm) | {"batch": batch, "tokens_per_s": rate}
                if variant.depth is None:
                    row["share_of_best_fixed"] = rate / best[variant.acceptance_length, batch]
                else:
                    best.setdefault((useless.acceptance_length, batch), rate)
                    key = subject.acceptance_length, batch
                    best[key] = max(best.get(key, 0), rate)
                yield row


def _decoding_rate(llm: LLM, batch: int, load: Load, runs: int) -> float:
    """Tokens per second after the first: a whole run's time, less that of a run that stops at the first token."""

    def seconds(output_len: int) -> float:
        programs, times = engine_of(llm).runner.programs, []
        while len(times) < runs:
            compiled = len(programs.compiled)
            taken = _generate(llm, [load.prompt_len] * batch, [output_len] * batch)
            times += [taken] if len(programs.compiled) == compiled else []
        return statistics.median(times)

    return batch * (load.output_len - 1) / (seconds(load.output_len) - seconds(1))


def _generate(llm: LLM, prompt_lens: list[int], output_lens: list[int]) -> float:
    rng, runner = np.random.default_rng(0), engine_of(llm).runner
    prompts = [{"prompt_token_ids": rng.integers(runner.setup.target.vocab_size, size=n).tolist()} for n in prompt_lens]
    params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in output_lens]
    runner.state.slots.lengths.block_until_ready()  # steps left over from the run before
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    if [len(output.outputs[0].token_ids) for output in outputs] != output_lens:
        raise RuntimeError("a request ended early, so its time means nothing")
    return seconds
