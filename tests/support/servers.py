"""A redis-server to mistreat, a pair that fails over, and a proxy that loses its replies."""

import asyncio
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from redis import Redis, RedisError, exceptions

from genq.threads.loop_thread import LoopThread
from tests.support.fleet import eventually
from tests.support.proxy import Proxy


class RedisServer(ExitStack):
    def __init__(self, program, *options):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="genq-")))
        self.socket = self.folder / "redis.sock"
        self.url = f"unix://{self.socket}"
        self.redis = self.enter_context(Redis.from_url(self.url))
        self._command = [program, "--port", "0", "--unixsocket", str(self.socket), "--save", "", *options]
        self.callback(self.kill)
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, cwd=self.folder, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def kill(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def down(self):
        self.kill()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextmanager
    def full(self):
        self.redis.config_set("maxmemory", 1)
        try:
            yield
        finally:
            self.redis.config_set("maxmemory", 0)

    def mark(self):
        """Returns a function that restarts the server as it is now, without the writes made in between."""
        self.redis.save()
        shutil.copy(self.folder / "dump.rdb", self.folder / "mark")

        def roll_back():
            with self.down():
                shutil.copy(self.folder / "mark", self.folder / "dump.rdb")

        return roll_back

    def immortal_keys(self):
        """Those with no lifetime, other than RQ's lists of queues and workers."""
        keys = [key for key in self.redis.scan_iter(count=10_000) if not key.startswith((b"rq:queues", b"rq:workers"))]
        with self.redis.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.ttl(key)
            return [key for key, ttl in zip(keys, pipeline.execute(), strict=True) if ttl == -1]

    def _answers(self):
        assert self._process.poll() is None, "redis-server exited"
        try:
            return self.redis.ping()
        except exceptions.AuthenticationError:
            return True
        except RedisError:
            return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Pair(ExitStack):
    """A primary and its replica behind one address, `url`."""

    def __init__(self, program, *options):
        super().__init__()
        self._ports = {}
        self.primary = self._start(program, options)
        self.replica = self._start(program, options)
        self.proxy = self.enter_context(Proxy(self.primary))
        self.url = self.proxy.url
        self.replica.redis.replicaof("127.0.0.1", self._ports[self.primary])
        self._wait_for_replica()

    def swap_roles(self):
        """A planned failover, which loses no write. It closes no connection and leaves the address where it is."""
        self._wait_for_replica()
        self.primary.redis.execute_command("FAILOVER")
        self.primary, self.replica = self.replica, self.primary
        eventually(lambda: self.replica.redis.info("replication")["master_failover_state"] == "no-failover")
        assert self.primary.redis.info("replication")["role"] == "master"

    def move_address(self):
        self.proxy.move_to(self.primary)

    def _start(self, program, options):
        port = free_port()
        network = "--bind", "127.0.0.1", "--port", str(port), "--repl-diskless-sync-delay", "0"
        server = self.enter_context(RedisServer(program, *network, *options))
        self._ports[server] = port
        return server

    def _wait_for_replica(self):
        eventually(lambda: self.primary.redis.info("replication").get("slave0", {}).get("state") == "online")
        eventually(lambda: self.replica.redis.info("replication")["master_link_status"] == "up")
        # After a full sync it rewrites its append-only file, and until then would not survive a kill.
        rewrites = "aof_rewrite_in_progress", "aof_rewrite_scheduled"
        eventually(lambda: not any(map(self.replica.redis.info("persistence").get, rewrites)))


class LossyProxy(ExitStack):
    """Passes everything on, except that it hangs up in place of each reply that `lose` has asked for."""

    def __init__(self, server):
        super().__init__()
        self.url = f"unix://{server.folder / 'proxy.sock'}"
        self.lost = 0
        self._target, self._wanted = server.socket, None
        self._loop, self._connections = LoopThread("proxy"), set()
        self._server = self._loop.run(asyncio.start_unix_server(self._serve, server.folder / "proxy.sock"))
        self.callback(self._loop.thread.join)
        self.callback(lambda: self._loop.stop_after(self._close()))

    def lose(self, call_has, reply_has=b""):
        self._wanted = call_has, reply_has

    async def _close(self):
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        self._connections.add(asyncio.current_task())
        from_redis, to_redis = await asyncio.open_unix_connection(self._target)
        call = b""

        async def pass_calls():
            nonlocal call
            while call := await from_client.read(2**20):
                to_redis.write(call)
            to_redis.close()

        calls = asyncio.create_task(pass_calls())
        with suppress(OSError, asyncio.CancelledError):
            while reply := await from_redis.read(2**20):
                if self._wanted and self._wanted[0] in call and self._wanted[1] in reply and reply[:1] != b"-":
                    self._wanted, self.lost = None, self.lost + 1
                    break
                to_client.write(reply)
        calls.cancel()
        to_client.close()
        to_redis.close()
