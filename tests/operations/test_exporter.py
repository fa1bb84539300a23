"""`genq metrics` gives the backlog with no worker, and nothing that it does not know."""

import subprocess
import sys

from genq import Request
from genq.observe.exporter import MOST_MODELS, Exporter
from genq_protocol.store import layout
from tests.support.engines import PATIENCE, load
from tests.support.fleet import MODEL, eventually

WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "numpy"]))
from genq.cli.main import main
main()
"""


def test_the_command_needs_no_torch_and_fails_scrapes_for_as_long_as_redis_is_down(server, client, scraper):
    command = [sys.executable, "-c", WITHOUT_TORCH, "metrics", "--metrics-port=0", f"--redis-url={server.url}"]
    with subprocess.Popen([*command, "--model=new"], stderr=subprocess.PIPE, text=True) as process:
        try:
            with server.down():
                exporter = scraper(process.stderr.readline().split()[1].removesuffix("/metrics"))
                status, text = exporter.get("/metrics")
                assert (status, exporter.get("/readyz"), exporter.get("/healthz")) == (503, (503, text), (200, "ok"))
                assert text.startswith(f"Redis at {server.socket} is unavailable")
            client.submit("a")
            assert exporter.url.startswith("http://127.0.0.1:")
            assert [exporter.value("genq_backlog_jobs", model=model) for model in (MODEL, "new")] == [1, 0]
            assert exporter.get("/readyz") == (200, "ok")
        finally:
            process.terminate()
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")


def test_the_backlog_counts_the_jobs_of_a_dead_worker_so_that_another_is_started(client, serve, abandon, redis):
    jobs = client.submit_many([Request(prompt="a")] * 3 + [Request(prompt="a", priority="low")] * 4)
    abandon(2)
    redis.hincrby(layout.KEYS["job"] + jobs[3].id, "genq_queued", -500_000)
    exporter = serve(Exporter(client, None))

    def by_priority(name):
        return [exporter.value(name, model=MODEL, priority=priority) for priority in ("high", "normal", "low")]

    assert (by_priority("genq_queued_jobs"), by_priority("genq_running_jobs")) == ([0, 3, 4], [0, 0, 0])
    assert [wait // 500 for wait in by_priority("genq_oldest_wait_seconds")] == [0, 0, 1]
    assert [exporter.value(name, model=MODEL) for name in ("genq_backlog_jobs", "genq_workers")] == [7, 0]


def test_a_draining_worker_is_not_counted_and_its_job_is(client, fleet, serve, tiny):
    leaving = fleet.start(writes="abc", gated=True, grace=PATIENCE)
    client.submit("a")
    leaving.gate.wait_until_held()
    fleet.start(load(tiny, max_jobs=5))
    exporter = serve(Exporter(client, None))
    assert exporter.value("genq_workers") == 2
    leaving.service.health.loop.call_soon_threadsafe(leaving.service.request_stop)
    eventually(lambda: exporter.value("genq_workers") == 1)
    assert (exporter.value("genq_job_slots"), exporter.value("genq_backlog_jobs")) == (5, 1)


def test_made_up_models_cannot_add_series_without_end_or_crowd_out_real_ones(client, fleet, serve):
    odd = 'a "b"\\\n} 1 é'
    fleet.start()
    client.submit_many([Request(prompt="a", model=f"{number}") for number in range(MOST_MODELS + 5)])
    client.submit_many([Request(prompt="a", model=odd)] * 2)
    samples = serve(Exporter(client, "configured")).samples()
    backlog = {sample.labels["model"]: sample.value for sample in samples if sample.name == "genq_backlog_jobs"}
    assert (len(backlog), backlog["configured"], backlog[MODEL], backlog[odd]) == (MOST_MODELS, 0, 0, 2)
    assert [sample.value for sample in samples if sample.name == "genq_omitted_models"] == [8]
