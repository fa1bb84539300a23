"""A worker's liveness and readiness checks tell the truth."""

import json
import socket
import threading

import pytest

from genq.observe.monitoring import MonitoringServer
from genq_protocol import GenqError
from genq_worker.commands import worker as command
from genq_worker.embedded import in_background
from genq_worker.observe.monitor import Monitor
from tests.support.engines import PATIENCE
from tests.support.fleet import MODEL, eventually

OK = (200, "ok")


def test_the_command_is_alive_while_it_loads_and_ready_only_once_it_serves(
    server, tiny, servers, scraper, monkeypatch, capsys
):
    seen, load_engine = [], command.load_engine

    def look():
        checks = scraper(logged[0]["url"])
        seen.append((checks.get("/healthz"), checks.get("/readyz"), checks.value("genq_worker_ready", model=MODEL)))

    def look_and_load(*arguments, **settings):
        logs = map(json.loads, capsys.readouterr().err.splitlines())
        logged.extend(line for line in logs if line["event"] == "metrics_served")
        look()
        return load_engine(*arguments, **settings)

    def look_and_serve(worker, _log):
        look()
        with in_background(worker):
            look()

    logged = []
    monkeypatch.setattr(command, "load_engine", look_and_load)
    monkeypatch.setattr(command, "serve_and_exit", look_and_serve)
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    command.worker(tiny, server.url, name=MODEL, dtype="float32", kv_cache_tokens=256, metrics_port=0)
    assert logged[0]["url"].startswith("http://127.0.0.1:")
    assert seen == [(OK, (503, "The model is loading."), 0), (OK, (503, "The worker is starting."), 0), (OK, OK, 1)]


def test_a_draining_worker_is_alive_and_not_ready(client, fleet, watch, redis):
    worker = fleet.start(writes="abc", gated=True, grace=PATIENCE)
    checks = watch(worker)
    client.submit("a")
    worker.gate.wait_until_held()
    assert checks.get("/readyz") == OK  # A slow step is not a stuck one.
    worker.service.health.loop.call_soon_threadsafe(worker.service.request_stop)
    eventually(lambda: checks.get("/readyz") == (503, "The worker is draining."))
    assert checks.get("/healthz") == OK


def test_a_worker_is_alive_and_not_ready_for_as_long_as_redis_is_of_no_use(server, fleet, watch):
    checks = watch(fleet.start(lease=0.3))
    for trouble, reason in [
        (server.down, "unavailable"),
        (server.frozen, "unavailable"),
        (server.full, "out of memory"),
    ]:
        with trouble():
            eventually(lambda reason=reason: checks.get("/readyz") == (503, f"Redis is {reason}."))
            eventually(lambda: checks.get("/healthz") == OK)
            assert checks.value("genq_worker_ready") == 0
        eventually(lambda: checks.get("/readyz") == OK)


def test_a_stuck_event_loop_is_not_alive(fleet, watch):
    worker, freed = fleet.start(lease=0.2), threading.Event()
    checks = watch(worker)
    worker.service.health.loop.call_soon_threadsafe(freed.wait, PATIENCE)
    seen = [checks.get("/healthz"), checks.get("/readyz")]
    freed.set()
    assert seen == [(503, "The event loop has been stuck for 0.2 s.")] * 2
    eventually(lambda: checks.get("/readyz") == OK)


def test_a_stuck_step_is_not_alive(client, fleet, watch):
    worker = fleet.start(writes="abc", gated=True, step_timeout=0.5)
    checks = watch(worker)
    client.submit("a")
    eventually(lambda: checks.get("/healthz")[1].startswith("A step of the engine made no progress"))
    assert (checks.get("/healthz")[0], checks.get("/readyz")[0]) == (503, 503)
    with pytest.raises(ExceptionGroup):
        worker.close()


def test_a_mistyped_path_does_not_pass_for_a_healthy_check(serve):
    assert serve(Monitor(MODEL)).get("/ready")[0] == 404


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(GenqError, match=f"port {port}: .*in use"):
            MonitoringServer(Monitor(MODEL), "127.0.0.1", port)
