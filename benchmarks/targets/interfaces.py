"""The other ways into genq. Each is timed whole: a command's start-up counts."""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.errors import BenchmarkError
from benchmarks.fleet import GENQ
from benchmarks.targets.base import PATIENCE, TokenCounts
from benchmarks.targets.peer import PeerTarget
from benchmarks.targets.request import sampling_for
from benchmarks.workloads import SAMPLING, Job, Workload
from genq import Client

# The command line takes text. Each of these is one token in any common vocabulary.
WORDS = [
    f" {word}"
    for word in [
        "the",
        "of",
        "and",
        "to",
        "in",
        "is",
        "that",
        "it",
        "for",
        "on",
        "with",
        "as",
        "at",
        "by",
        "from",
        "or",
        "be",
        "this",
        "not",
        "are",
    ]
]


@dataclass
class _Interface:
    name: str
    feature: str | None
    job_limit = None

    def fields(self, job: Job) -> dict[str, object]:
        """Every target is given the same prompts, so each needs a cache of its own."""
        return sampling_for(job, self.feature).model_dump(mode="json", exclude_unset=True) | {"cache_scope": self.name}


@dataclass
class SyncTarget(_Interface):
    """`Client`, with a thread for each stream. Embedded mode gives one of these too."""

    client: Client

    def run(self, workload: Workload) -> list[TokenCounts]:
        with ThreadPoolExecutor(workload.at_once) as threads:
            return list(threads.map(self._stream, workload.jobs))

    def _stream(self, job: Job) -> TokenCounts:
        handle = self.client.submit(job.prompt, sampling=sampling_for(job, self.feature), cache_scope=self.name)
        *_, end = handle.stream(idle_timeout=PATIENCE)
        return _counted(end.usage.model_dump())


@dataclass
class BatchFileTarget(_Interface):
    flags: list[str]

    def run(self, workload: Workload) -> list[TokenCounts]:
        rows = "".join(json.dumps({"prompt": job.prompt} | self.fields(job)) + "\n" for job in workload.jobs)
        window = ["--window", "1"] if workload.at_once == 1 else []
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "out.jsonl")
            try:
                _command("batch", "-", "-o", str(output), *window, *self.flags, given=rows)
            except BenchmarkError:
                # A workload fixes each answer's length, so a constrained answer is cut off, and its row is an error.
                if _error_codes(output) != {"incomplete"}:
                    raise
            return [_counted(json.loads(line)["usage"]) for line in output.read_text().splitlines()]


@dataclass
class CommandTarget(_Interface):
    """`genq submit --stream`, which is a process for each job."""

    flags: list[str]

    def run(self, workload: Workload) -> list[TokenCounts]:
        with ThreadPoolExecutor(workload.at_once) as threads:
            return list(threads.map(self._stream, workload.jobs))

    def _stream(self, job: Job) -> TokenCounts:
        settings = SAMPLING | {"max_tokens": job.max_tokens, "cache_scope": self.name}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        text = "".join(WORDS[token % len(WORDS)] for token in job.prompt)
        events = _command("submit", "--stream", "--json", "--raw", "--ignore-eos", *flags, *self.flags, given=text)
        return _counted(json.loads(events.splitlines()[-1])["usage"])


def gateway_target(name: str, feature: str | None, url: str, model: str) -> PeerTarget:
    return PeerTarget(name, url, model, _Interface(name, feature).fields)


@contextmanager
def local_gateway(flags: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([GENQ, "gateway", "--port", str(port), *flags], stderr=subprocess.DEVNULL) as gateway:
        try:
            while not _answers(url := f"http://127.0.0.1:{port}"):
                if gateway.poll() is not None:
                    raise BenchmarkError("the gateway did not start")
                time.sleep(0.1)
            yield url
        finally:
            gateway.terminate()


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/readyz", trust_env=False).is_success
    return False


def _command(*arguments: str, given: str) -> str:
    done = subprocess.run([GENQ, *arguments], input=given, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"genq {arguments[0]} failed: {done.stderr[-500:]}")
    return done.stdout


def _counted(usage: dict[str, int]) -> TokenCounts:
    return TokenCounts(usage["prompt_tokens"], usage["completion_tokens"])


def _error_codes(output: Path) -> set[str]:
    rows = map(json.loads, output.read_text().splitlines()) if output.exists() else []
    return {row["error"]["code"] for row in rows if row.get("error")}
