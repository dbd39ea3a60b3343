"""Writes the engine's metrics in Prometheus' format, with vLLM's names and labels."""

from collections.abc import Iterator

from prometheus_client import core
from prometheus_client.registry import Collector

from jaxspec.engine.metrics import read_metrics
from jaxspec.frontend import Frontend
from jaxspec.outputs import Counter, Gauge, Histogram, Metric, Vector

_KINDS = {Counter: "counter", Vector: "counter", Gauge: "gauge", Histogram: "histogram"}


class EngineCollector(Collector):
    def __init__(self, frontend: Frontend, model_name: str) -> None:
        self._frontend, self._labels = frontend, {"model_name": model_name, "engine": "0"}

    def collect(self) -> Iterator[core.Metric]:
        families: dict[str, core.Metric] = {}
        for metric in read_metrics(self._frontend.engine.loop):
            description = metric.name.partition(":")[2].replace("_", " ")
            family = families.setdefault(metric.name, core.Metric(metric.name, description, _KINDS[type(metric)]))
            for suffix, labels, value in _samples(metric):
                family.add_sample(metric.name + suffix, self._labels | labels, value)
        yield from families.values()


def _samples(metric: Metric) -> list[tuple[str, dict[str, str], float]]:
    match metric:
        case Counter():
            return [("_total", metric.labels, metric.value)]
        case Vector():
            return [("_total", {"position": str(i)}, value) for i, value in enumerate(metric.values)]
        case Gauge():
            return [("", {}, metric.value)]
        case Histogram():
            buckets = [("_bucket", {"le": bound}, count) for bound, count in metric.buckets.items()]
            return [*buckets, ("_count", {}, metric.count), ("_sum", {}, metric.sum)]
