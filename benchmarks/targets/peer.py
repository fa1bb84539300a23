"""Any server with OpenAI's streamed /v1/completions."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.errors import BenchmarkError
from benchmarks.targets.base import PATIENCE, TokenCounts
from benchmarks.workloads import SAMPLING, Job, Workload


def completions_at(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1") + "/v1/completions"


def body_of(job: Job, model: str) -> dict[str, object]:
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    asked = {"model": model, "prompt": job.prompt, "max_tokens": job.max_tokens, "ignore_eos": True}
    return asked | streamed | SAMPLING


class PeerTarget:
    job_limit: int | None = None

    def __init__(
        self, name: str, url: str, model: str, extras: Callable[[Job], dict[str, object]] = lambda _: {}
    ) -> None:
        self.name = name
        self._extras = extras
        self._url = completions_at(url)
        self._model = model
        # No proxy, which would be timed too. No idle connections, which tie up some servers' threads.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.Client(timeout=PATIENCE, limits=limits, trust_env=False)

    def close(self) -> None:
        self._http.close()

    def run(self, workload: Workload) -> list[TokenCounts]:
        # The server may share our cores, and a blocking read costs less CPU than httpx's async one.
        with ThreadPoolExecutor(workload.at_once) as threads:
            return list(threads.map(self._complete, workload.jobs))

    def _complete(self, job: Job) -> TokenCounts:
        try:
            response = self._http.post(self._url, json=body_of(job, self._model) | self._extras(job))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise BenchmarkError(f"{self.name}: no answer from {self._url}: {error}") from error
        if not response.is_success:
            raise BenchmarkError(f"{self.name}: HTTP {response.status_code}: {response.text[:300]}")
        return self._usage(response.content)

    def _usage(self, stream: bytes) -> TokenCounts:
        # Usage comes last, so reading backwards leaves the token events unparsed.
        for line in reversed(stream.splitlines()):
            data = line.removeprefix(b"data:").strip()
            if data.startswith(b"{") and (usage := json.loads(data).get("usage")):
                return TokenCounts(usage["prompt_tokens"], usage["completion_tokens"])
        raise BenchmarkError(f"{self.name}: the stream gave no token counts. It ended with {stream[-300:]!r}")
