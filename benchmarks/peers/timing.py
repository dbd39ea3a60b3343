"""Times a peer the way `jaxspec bench step` times the engine."""

import functools
import importlib
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch

from peers.case import Case, StepLoop

RUNS, WARM_UP_STEPS = 5, 3


def prepare(engine: str, case: Case) -> Callable[[], dict[str, Any]]:
    """Compiles and warms up every variant, and returns the function that times them."""
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    variants = importlib.import_module(f"peers.{engine}_peer").variants(case)
    loops, start = {}, time.perf_counter()
    for name, build in variants.items():
        label = f"{engine}, drafter {case.drafter}, {name}"
        try:
            _time_steps(loop := build(), WARM_UP_STEPS, case.device)
        except Exception:
            print(f"{label}: left out\n{traceback.format_exc(limit=-3)}", file=sys.stderr, flush=True)
        else:
            loops[name] = loop
            print(f"{label}: ready after {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    if not loops:
        raise RuntimeError(f"no variant of {engine} ran")
    return functools.partial(_time_variants, engine, case, loops, time.perf_counter() - start)


def _time_variants(engine: str, case: Case, loops: dict[str, StepLoop], compile_seconds: float) -> dict[str, Any]:
    """Times every variant, and reports the fastest as the peer's result."""
    seconds = {}
    for name, loop in loops.items():
        _time_steps(loop, case.steps, case.device)  # This run is not timed, because the device was idle before it.
        seconds[name] = statistics.median(_time_steps(loop, case.steps, case.device) for _ in range(RUNS))
    best = min(seconds, key=seconds.__getitem__)
    tokens_per_step = (loops[best].length() - case.context) / case.steps
    return {
        "device": torch.cuda.get_device_name() if case.device == "cuda" else case.device,
        "shape": case.shape,
        "engine": engine,
        "version": str(sys.modules[engine].__version__),
        "weights": "random",
        "dtype": "bfloat16",
        "kernels": best,
        "quantization": None,
        "batch_invariant": False,
        "drafter": case.drafter,
        "depth": case.depth,
        "acceptance": f"synthetic {' '.join(f'{rate:.2g}' for rate in case.rates[:3])}" if case.depth else None,
        "batch": 1,
        "context": case.context,
        "step_ms": seconds[best] * 1e3,
        "tokens_per_step": tokens_per_step,
        "tokens_per_s": tokens_per_step / seconds[best],
        "compile_s": compile_seconds,
        "variants_ms": {name: each * 1e3 for name, each in seconds.items()},
    }


def _time_steps(loop: StepLoop, steps: int, device: str) -> float:
    """Returns the seconds per step."""
    synchronize = torch.get_device_module(device).synchronize
    loop.rewind()
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        loop.step()
    synchronize()
    return (time.perf_counter() - start) / steps
