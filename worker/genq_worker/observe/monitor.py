"""A worker's Prometheus metrics and checks. It imports no model library, so it can answer while those load."""

from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from genq_protocol import FinishReason

if TYPE_CHECKING:
    from genq_worker.observe.meter import Histogram
    from genq_worker.service import Worker

_OUTCOMES = (*get_args(FinishReason), "failed", "handed back", "taken")


class Monitor:
    def __init__(self, model: str) -> None:
        self.worker: Worker | None = None  # Once the model has loaded.
        self._model = model

    def why_dead(self) -> str | None:
        return self.worker.health.why_dead() if self.worker else None

    def why_unready(self) -> str | None:
        return self.worker.health.why_unready() if self.worker else "The model is loading."

    def collect(self) -> Iterator[Metric]:
        yield self._gauge("ready", "1 while /readyz passes.", not self.why_unready())
        if self.worker:
            yield from self._worker_metrics(self.worker)

    def _worker_metrics(self, worker: "Worker") -> Iterator[Metric]:
        meter, stats = worker.meter, worker.engine.stats()
        yield self._gauge("running_jobs", "Jobs that it holds.", len(worker.active_jobs))
        yield self._gauge("kv_cache_use_ratio", "The share of KV blocks that running jobs hold.", meter.cache_use)
        yield self._counter("output_tokens", "Tokens that it sampled.", meter.output_tokens)
        yield self._counter("prompt_tokens", "Prompt tokens of the jobs that have left it.", meter.prompt_tokens)
        yield self._counter("cached_prompt_tokens", "Those that the prefix cache held.", meter.cached_tokens)
        yield self._counter("preemptions", "Times that a job gave up its KV blocks.", stats.preemptions)
        yield self._counter("drafted_tokens", "Tokens that speculation guessed.", stats.drafted_tokens)
        yield self._counter("accepted_draft_tokens", "Those that were right.", stats.accepted_tokens)
        yield self._counter("recoveries", "Jobs that it took away from a silent worker.", meter.recoveries)
        yield self._counter("resumptions", "Jobs that it claimed after a worker had begun them.", meter.resumptions)
        yield self._histogram("first_token_seconds", "From a job's submission to its first token.", meter.first_token)
        yield self._histogram("token_gap_seconds", "Between one job's successive tokens.", meter.token_gaps)
        jobs = CounterMetricFamily("genq_worker_jobs", "Jobs that have left it.", labels=["model", "outcome"])
        for outcome in _OUTCOMES:
            jobs.add_metric([self._model, outcome], meter.outcomes[outcome])
        yield jobs

    def _gauge(self, name: str, description: str, value: float) -> Metric:
        gauge = GaugeMetricFamily(f"genq_worker_{name}", description, labels=["model"])
        gauge.add_metric([self._model], value)
        return gauge

    def _counter(self, name: str, description: str, value: int) -> Metric:
        counter = CounterMetricFamily(f"genq_worker_{name}", description, labels=["model"])
        counter.add_metric([self._model], value)
        return counter

    def _histogram(self, name: str, description: str, values: "Histogram") -> Metric:
        histogram = HistogramMetricFamily(f"genq_worker_{name}", description, labels=["model"])
        bounds = [*(str(float(bound)) for bound in values.bounds), "+Inf"]
        histogram.add_metric([self._model], list(zip(bounds, accumulate(values.counts), strict=True)), values.total)
        return histogram
