"""Measures the share of a run that the GPU spends idle, from a profiler trace."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import jax


def idle_share(run: Callable[[], float]) -> float | None:
    """Returns the share of time in which no kernel runs, or None without a GPU. `run` returns its own seconds."""
    if jax.default_backend() != "gpu":
        return None
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            seconds = run()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    devices = [plane for plane in trace.planes if plane.name.startswith("/device:GPU")]
    streams = [line for plane in devices for line in plane.lines if line.name.startswith("Stream")]
    spans = [(event.start_ns, event.end_ns) for line in streams for event in line.events]
    return 1 - union_length(spans) * 1e-9 / seconds


def union_length(spans: Iterable[tuple[float, float]]) -> float:
    """Returns the total length of the spans, counting overlaps once."""
    total, latest_end = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(0, end - max(start, latest_end))
        latest_end = max(latest_end, end)
    return total
