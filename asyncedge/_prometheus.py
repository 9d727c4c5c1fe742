"""An engine's statistics, for prometheus-client."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from ._engine import Engine
from ._model import Model


class PrometheusCollector:
    """`prometheus_client.REGISTRY.register(PrometheusCollector(engine))`

    It reads statistics when it is scraped, and costs requests nothing.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._names: weakref.WeakKeyDictionary[Model, str] = weakref.WeakKeyDictionary()

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        def family(kind: Any, name: str, description: str, *labels: str) -> Any:
            return kind(f"asyncedge_{name}", description, labels=["model", "device", *labels])

        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        requests = family(counter, "requests", "Requests that have ended.", "outcome")
        runs = family(counter, "runs", "Native runs. A batch is one.")
        busy = family(counter, "busy_seconds", "Device time in runs. On the CPU, each core counts.")
        queued = family(gauge, "queued_requests", "Requests that wait to run.")
        running = family(gauge, "running_requests", "Requests in a run.")
        latency = family(gauge, "latency_seconds", "Of the latest 1,024 results.", "quantile")
        crashes = family(counter, "crashes", "Workers that died or hung.")
        health = family(gauge, "health", "1 for the model's present health.", "state")
        for model in self._engine.models:
            labels, now = [self._name_of(model), model.device.name], model.statistics()
            for outcome in ("completed", "failed", "cancelled", "expired"):
                requests.add_metric([*labels, outcome], getattr(now, outcome))
            crashes.add_metric(labels, now.crashes)
            health.add_metric([*labels, now.health], 1)
            runs.add_metric(labels, now.runs)
            busy.add_metric(labels, now.busy_seconds)
            queued.add_metric(labels, now.queued)
            running.add_metric(labels, now.running)
            quantiles = {"0.5": now.latency_p50, "0.95": now.latency_p95, "0.99": now.latency_p99}
            for quantile, seconds in quantiles.items():
                if seconds is not None:
                    latency.add_metric([*labels, quantile], seconds)
        yield from (requests, runs, busy, queued, running, latency, crashes, health)
        yield gauge("asyncedge_cores", "The engine's core budget.", self._engine.cores)

    def _name_of(self, model: Model) -> str:
        """Prometheus refuses a scrape that has one series twice. A model keeps the name it got."""
        if model not in self._names:
            taken = {self._names.get(other) for other in self._engine.models}
            names = itertools.chain([model.name], (f"{model.name}#{n}" for n in itertools.count(2)))
            self._names[model] = next(name for name in names if name not in taken)
        return self._names[model]
