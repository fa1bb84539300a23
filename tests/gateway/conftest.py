"""A real gateway process, Redis and workers, which the tests share."""

import os
import re
import subprocess
import sys
import uuid
from contextlib import ExitStack

import httpx
import openai
import pytest

from genq_protocol.store import Endpoint
from genq_worker.redis import private_server
from tests.support.engines import PATIENCE, load
from tests.support.fleet import MODEL, Fleet, eventually
from tests.support.servers import RedisServer


class Gateway(ExitStack):
    def __init__(self, server, *flags, key=None):
        super().__init__()
        self.log = server.folder / f"{uuid.uuid4().hex}.log"
        command = [sys.executable, "-c", "from genq.cli.main import main; main()", "gateway", "--port", "0", *flags]
        variables = {name: value for name, value in os.environ.items() if not name.startswith("GENQ_")}
        variables |= {"GENQ_REDIS_URL": server.url, "GENQ_API_KEY": key or ""}
        with self.log.open("w") as log:
            self.process = self.enter_context(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
        self.callback(self.process.kill)
        self.url = eventually(self._address)[0]
        self.http = self.enter_context(httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False))
        self.openai = self.enter_context(
            openai.OpenAI(
                base_url=f"{self.url}/v1",
                api_key=(key or "none").strip(),
                max_retries=0,
                timeout=PATIENCE,
                http_client=openai.DefaultHttpxClient(trust_env=False),
            )
        )

    def _address(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"http://127\.0\.0\.1:\d+(?= )", self.log.read_text())


@pytest.fixture(scope="package")
def server():
    if not (program := private_server.find_server()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")
    with RedisServer(program) as server:
        yield server


@pytest.fixture(scope="package")
def gateway(server, tiny):
    """`tiny` has a worker, and `asleep` never has."""
    with Fleet(Endpoint.from_url(server.url), tiny) as fleet:
        fleet.start()
        with Gateway(server, "--model", MODEL, "--extra-model", "asleep", "--keep-alive", "600") as gateway:
            yield gateway
        assert "Traceback" not in gateway.log.read_text()


@pytest.fixture
def start_gateway():
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Gateway(*arguments, **options))


@pytest.fixture
def api(gateway):
    return gateway.openai


@pytest.fixture
def endpoint(server):
    return Endpoint.from_url(server.url)


@pytest.fixture
def serve(fleet, client, chat_models):
    """Starts a worker whose model thinks, calls tools and writes the given text, under a new name."""

    def start(writes, **options):
        worker = fleet.start(load(chat_models("qwen3")), writes=writes, model=f"org/{uuid.uuid4().hex}", **options)
        eventually(lambda: worker.name in [info.name for info in client.workers()])
        return worker

    return start
