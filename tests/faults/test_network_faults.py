"""Links that are slow, connections that go half-open, and a primary that is demoted."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager

import pytest
import trustme

from genq import Client, RedisUnavailable
from genq.observe.exporter import Exporter
from genq_protocol.errors import RedisRefused
from genq_protocol.store import Endpoint, Store, scripts
from tests.support.engines import PATIENCE
from tests.support.fleet import MODEL, Fleet, eventually
from tests.support.proxy import Proxy
from tests.support.servers import Pair, free_port

TIMEOUT = 0.4


@pytest.fixture
def echo(monkeypatch):
    """Every script returns its first blob."""
    monkeypatch.setattr(scripts, "source", lambda *_: "return ARGV[2]")


@pytest.fixture
def pair(redis_program):
    with Pair(redis_program) as pair:
        yield pair


@asynccontextmanager
async def open_store(url, timeout=TIMEOUT):
    store = Store(Endpoint.from_url(url), timeout)
    try:
        yield store
    finally:
        await store.close()


async def until(condition):
    return await asyncio.to_thread(eventually, condition)


def start_tls_server(start_server, folder):
    """Returns its port, and the file of the authority that signed its certificate."""
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := str(folder / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := str(folder / "server.pem"))
    files = ["--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"]
    start_server("--bind", "127.0.0.1", "--tls-port", str(port), *files)
    return port, ca


@pytest.fixture(params=["unix", "tcp", "tls"])
def network(request, start_server, tmp_path):
    """A proxy in front of a server, and the URL that leads through it."""
    if request.param == "tls":
        port, ca = start_tls_server(start_server, tmp_path)
        with Proxy(port, tcp=True) as proxy:
            yield proxy, f"rediss://127.0.0.1:{proxy.port}?ssl_ca_certs={ca}"
    else:
        with Proxy(start_server(), tcp=request.param == "tcp") as proxy:
            yield proxy, proxy.url


async def test_a_call_and_a_reply_that_each_outlast_the_timeout_get_through_a_slow_link(network, echo):
    proxy, url = network
    blob = os.urandom(2**21)
    proxy.rate = len(blob) / (2 * TIMEOUT)
    async with open_store(url) as store:
        assert await store.run("echo", blob) == blob
    assert proxy.accepted == 1


async def test_one_half_open_connection_fails_one_call_and_takes_its_idle_siblings_with_it(network, echo):
    proxy, url = network
    async with open_store(url) as store:
        await asyncio.gather(*(store.run("echo", b"a") for _ in range(4)))
        assert proxy.accepted == 4
        proxy.go_half_open()
        with pytest.raises(RedisUnavailable, match=r"did not answer for 0\.4 s"):
            await store.run("echo", b"b")
        assert await asyncio.gather(*(store.run("echo", b"c") for _ in range(8))) == [b"c"] * 8


async def test_a_large_call_that_stops_moving_fails(start_server, echo):
    with Proxy(start_server()) as proxy:
        async with open_store(proxy.url) as store:
            await store.run("echo", b"a")
            proxy.go_half_open()
            with pytest.raises(RedisUnavailable, match="did not answer"):
                await store.run("echo", bytes(2**23))
            assert await store.run("echo", b"b") == b"b"


async def test_waiting_for_a_connection_is_not_silence(start_server, echo):
    blobs = [os.urandom(1000) for _ in range(160)]
    with Proxy(start_server(), rate=100_000) as proxy:  # The last call waits for two timeouts.
        async with open_store(proxy.url) as store:
            assert await asyncio.gather(*(store.run("echo", blob) for blob in blobs)) == blobs


async def test_a_busy_loop_is_not_silence(redis_url, echo):
    async with open_store(redis_url, timeout=0.1) as store:
        call = asyncio.create_task(store.run("echo", b"a"))
        while not call.done():
            time.sleep(0.11)
            await asyncio.sleep(0)
        assert call.result() == b"a"


async def test_calls_in_line_for_a_silent_redis_fail_together(start_server, echo):
    server = start_server()
    with Proxy(server) as proxy:
        async with open_store(proxy.url) as store:
            with server.frozen():
                calls = [store.run("echo", b"a") for _ in range(200)]
                errors = await asyncio.gather(*calls, return_exceptions=True)
            assert {type(error) for error in errors} == {RedisUnavailable}
            assert proxy.accepted == 4
            assert await store.run("echo", b"b") == b"b"


async def test_a_half_open_subscription_is_replaced_and_a_quiet_one_is_kept(start_server):
    server, heard = start_server(), asyncio.Queue()
    with Proxy(server) as proxy:
        async with open_store(proxy.url) as store, asyncio.timeout(PATIENCE):
            with store.subscriptions.listen(["news"], lambda _, message: heard.put_nowait(message)):
                assert await heard.get() is None
                await until(lambda: server.redis.info("commandstats")["cmdstat_ping"]["calls"] >= 3)
                assert proxy.accepted == 1
                proxy.go_half_open(only_subscriptions=True)
                assert await heard.get() is None
                server.redis.publish("news", "back")
                assert await heard.get() == b"back"


async def test_scripts_are_loaded_again_after_a_flush(start_server, echo):
    server = start_server()
    async with open_store(server.url, timeout=None) as store:
        await store.run("echo", b"a")
        server.redis.script_flush()
        assert await store.run("echo", b"b") == b"b"


def test_a_client_that_was_idle_through_a_failover_sees_no_error(pair):
    with Client(pair.url, model=MODEL) as client, Client(pair.url) as scraper:
        job, exporter = client.submit("a"), Exporter(scraper, MODEL)
        assert exporter.why_unready() is None
        pair.swap_roles()
        pair.move_address()
        assert job.cancel()
        assert exporter.why_unready() is None


def test_work_goes_on_through_a_failover_whose_address_moves_late(pair, tiny):
    with ExitStack() as stack:
        client = stack.enter_context(Client(pair.url, model=MODEL))
        worker = stack.enter_context(Fleet(Endpoint.from_url(pair.url), tiny)).start(writes="abc", gated=True)
        text = client.submit("a").text(idle_timeout=PATIENCE)
        worker.gate.allow(1)
        assert next(text) == "a"

        pair.swap_roles()
        submitting = stack.enter_context(ThreadPoolExecutor()).submit(client.submit, "b")
        worker.gate.open()
        eventually(lambda: pair.replica.redis.info("errorstats").get("errorstat_READONLY", {}).get("count", 0) > 20)
        with pytest.raises(RedisUnavailable, match="has become a read-only replica") as outage:
            client.workers()
        assert not isinstance(outage.value, RedisRefused)
        with Client(pair.url, model=MODEL) as newcomer, pytest.raises(RedisRefused, match="Use its primary"):
            newcomer.submit("c")

        pair.move_address()
        assert "".join(text) == "bc"
        assert submitting.result().result(PATIENCE).text == "abc"
        eventually(lambda: pair.primary.redis.pubsub_channels(f"*{worker.name}"))
        eventually(lambda: not pair.replica.redis.pubsub_channels())


@pytest.mark.parametrize("serves_stale_data", ["yes", "no"])
async def test_a_subscription_leaves_a_demoted_primary_that_is_not_yet_in_sync(start_server, serves_stale_data):
    old = start_server("--replica-serve-stale-data", serves_stale_data)
    new = start_server("--bind", "127.0.0.1", "--port", str(port := free_port()), "--repl-diskless-sync-delay", "99")
    with Proxy(old) as proxy:
        async with open_store(proxy.url, timeout=None) as store:
            with store.subscriptions.listen(["news"], lambda *_: None):
                await store.run("served")
                await until(old.redis.pubsub_channels)
                old.redis.replicaof("127.0.0.1", port)
                proxy.move_to(new)
                assert await store.run("served") == []
                await until(new.redis.pubsub_channels)


def test_a_submit_waits_until_a_new_primary_has_the_replicas_that_it_needs(start_server):
    server = start_server()
    with Client(server.url, model=MODEL) as client, ThreadPoolExecutor() as threads:
        client.workers()
        server.redis.config_set("min-replicas-to-write", 1)
        submitting = threads.submit(client.submit, "a")
        eventually(lambda: server.redis.info("errorstats").get("errorstat_NOREPLICAS", {}).get("count", 0) > 2)
        server.redis.config_set("min-replicas-to-write", 0)
        assert submitting.result().status() == "queued"
