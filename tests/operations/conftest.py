import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from genq.observe.monitoring import MonitoringServer
from genq_protocol.store import Endpoint
from genq_worker.observe.monitor import Monitor
from tests.support.engines import PATIENCE
from tests.support.fleet import MODEL, claim_and_die


class Scraper:
    def __init__(self, http, url):
        self._http = http
        self.url = url

    def get(self, path):
        reply = self._http.get(self.url + path)
        return reply.status_code, reply.text.strip()

    def samples(self):
        status, text = self.get("/metrics")
        assert status == 200, text
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def value(self, name, **labels):
        (value,) = [
            each.value for each in self.samples() if each.name == name and labels.items() <= each.labels.items()
        ]
        return value


@pytest.fixture(scope="session")
def scraper():
    with httpx.Client(trust_env=False, timeout=PATIENCE) as http:
        yield lambda url: Scraper(http, url)


@pytest.fixture
def servers(monkeypatch):
    """Every monitoring server that the test starts. They are stopped after it."""
    started, serve = [], MonitoringServer.serve_forever
    monkeypatch.setattr(MonitoringServer, "serve_forever", lambda self: (started.append(self), serve(self, 0.01)))
    yield started
    for server in started:
        server.shutdown()
        server.server_close()


@pytest.fixture
def serve(servers, scraper):
    return lambda subject: scraper(MonitoringServer(subject, "127.0.0.1", 0).url)


@pytest.fixture
def watch(serve):
    """Serves the metrics and checks of one of a fleet's workers."""

    def watch(worker):
        monitor = Monitor(MODEL)
        monitor.worker = worker.service
        return serve(monitor)

    return watch


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def endpoint(server):
    """Only a real server here, which the test may mistreat."""
    return Endpoint.from_url(server.url)


@pytest.fixture
def abandon(endpoint):
    """Claims jobs as a worker would, and then falls silent."""

    return lambda jobs: claim_and_die(endpoint, jobs)
