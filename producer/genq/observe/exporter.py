"""The backlog as Prometheus metrics. They are read from Redis at each scrape, so they need no worker."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from genq.client import Client
from genq_protocol import PRIORITIES, QueueInfo, RedisUnavailable, WorkerInfo
from genq_protocol.fleet import slots_by_model

# Any client can make up a model name, and its queues stay listed for good.
MOST_MODELS = 100

_OF_QUEUES = {
    "queued": ("genq_queued_jobs", "Jobs that wait for a worker, including those whose worker has died."),
    "running": ("genq_running_jobs", "Jobs that a live worker holds."),
    "oldest_wait": ("genq_oldest_wait_seconds", "How long the next job in line has waited for a worker."),
}


class Exporter:
    def __init__(self, client: Client, model: str | None) -> None:
        """`model` has series even before it has had a job or a worker."""
        self._client = client
        self._model = model

    def why_dead(self) -> None:
        """A restart would not bring Redis back."""

    def why_unready(self) -> str | None:
        try:
            self._client.workers()
        except RedisUnavailable as error:
            return str(error)
        return None

    def collect(self) -> Iterator[Metric]:
        queues, workers = self._client.queues(), self._client.workers()
        backlog = Counter[str]()
        for queue in queues:
            backlog[queue.model] += queue.queued + queue.running
        # If there are too many models, those with workers are kept first, and then those with the largest backlog.
        ranked = [self._model, *(worker.model for worker in workers), *dict(backlog.most_common())]
        known = list(dict.fromkeys(filter(None, ranked)))
        models = known[:MOST_MODELS]

        yield from _queue_metrics(models, queues)
        yield _by_model("genq_backlog_jobs", "Queued plus running jobs, at every priority.", models, backlog)
        yield from _worker_metrics(models, [worker for worker in workers if not worker.draining])
        yield GaugeMetricFamily("genq_omitted_models", "Models past the limit on series.", len(known) - len(models))


def _queue_metrics(models: list[str], queues: list[QueueInfo]) -> Iterator[Metric]:
    used = {(queue.model, queue.priority): queue for queue in queues}
    for field, (name, description) in _OF_QUEUES.items():
        gauge = GaugeMetricFamily(name, description, labels=["model", "priority"])
        for model in models:
            for priority in PRIORITIES:
                queue = used.get((model, priority))
                gauge.add_metric([model, priority], getattr(queue, field) if queue else 0)
        yield gauge


def _worker_metrics(models: list[str], workers: list[WorkerInfo]) -> Iterator[Metric]:
    counts = Counter(worker.model for worker in workers)
    yield _by_model("genq_workers", "Live workers that are not draining.", models, counts)
    yield _by_model("genq_job_slots", "The most jobs that those workers run at once.", models, slots_by_model(workers))


def _by_model(name: str, description: str, models: list[str], values: Counter[str]) -> Metric:
    gauge = GaugeMetricFamily(name, description, labels=["model"])
    for model in models:
        gauge.add_metric([model], values[model])
    return gauge
