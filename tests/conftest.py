import contextlib
import functools
import os
import signal

import pytest

from genq_worker.runtime.loading import prepare_openmp

prepare_openmp()

from genq import Client  # noqa: E402
from genq_protocol.store import Endpoint  # noqa: E402
from genq_worker.redis import private_server  # noqa: E402
from tests.support.chats import save_chat_model  # noqa: E402
from tests.support.fleet import MODEL, Fleet, RawRedis  # noqa: E402
from tests.support.models import save_tiny  # noqa: E402
from tests.support.servers import RedisServer  # noqa: E402


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_reaches_commands():
    """A shell starts a background job with SIGINT ignored, and the commands under test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_genq_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GENQ_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), num_key_value_heads=2, max_position_embeddings=8192)


@pytest.fixture(scope="session")
def chat_models(tmp_path_factory):
    """A tiny checkpoint for each way of marking thoughts and calls, saved when first asked for."""
    return functools.cache(lambda style: save_chat_model(tmp_path_factory.mktemp(style), style))


@pytest.fixture
def redis_program():
    if program := private_server.find_server():
        return program
    return (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")


@pytest.fixture
def redis_url(redis_program):
    with private_server.run_server(redis_program) as url:
        yield url


@pytest.fixture
def start_server(redis_program):
    """Starts a redis-server with the given options, which the test may freeze, kill and restart."""
    with contextlib.ExitStack() as stack:
        yield lambda *options: stack.enter_context(RedisServer(redis_program, *options))


@pytest.fixture(params=["fakeredis", "redis-server"])
def endpoint(request):
    if request.param == "fakeredis":
        return private_server.fake_endpoint()
    return Endpoint.from_url(request.getfixturevalue("redis_url"))


@pytest.fixture
def client(endpoint):
    with Client(endpoint, model=MODEL) as client:
        yield client


@pytest.fixture
def fleet(endpoint, tiny):
    with Fleet(endpoint, tiny) as fleet:
        yield fleet


@pytest.fixture
def redis(endpoint):
    redis = RawRedis(endpoint)
    yield redis
    redis.close()
