"""Turns a line into requests, and their results into its answer, in genq's form or OpenAI's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from genq.batch.completeness import why_incomplete
from genq.batch.errors import INCOMPLETE
from genq.batch.lines import Line
from genq.batch.records import error_details
from genq.batch.row_store import Entry
from genq.openai_api import CHAT, COMPLETIONS, Call, error_response, parse_call, response_body
from genq.openai_api.responses import check_ran
from genq.sizes.json_size import measure_json
from genq.sizes.request_size import find_excess
from genq_protocol import JobFailed, Priority, Request, Result, Sampling
from genq_protocol.errors import shortened

Json = dict[str, Any]


@dataclass(frozen=True)
class Row:
    entry: Entry
    requests: list[Request]
    call: Call | None  # For a row in OpenAI's form.
    size: int  # About how many bytes its jobs take in Redis.
    memory: int  # About how many bytes its parsed values take in this process.

    @property
    def job_ids(self) -> list[str]:
        return [request.job_id for request in self.requests if request.job_id]

    def in_batch(self, group: str) -> Self:
        """Every run of a batch gives a row the same job ids, and so finds the jobs that another run left."""
        named = []
        for index, request in enumerate(self.requests):
            job_id = request.job_id or f"{group}_{self.entry.key}_{index}"
            named.append(request.model_copy(update={"job_id": job_id, "group": request.group or group}))
        return replace(self, requests=named)

    def answer(self, results: Sequence[Result]) -> Json:
        """Raises if a job was stopped by anything but the row's own `timeout`."""
        for result in results:
            check_ran(result.finish_reason, has_started=result.attempts > 0)
            if result.finish_reason == "cancelled":
                raise JobFailed("cancelled", "The job was cancelled.")
        if not self.call:
            return self._own_answer(*results)
        body = response_body(self.call, results, self.call.id_prefix + self.entry.key)
        return {"response": {"status_code": 200, "request_id": self.entry.key, "body": body}, "error": None}

    def _own_answer(self, result: Result) -> Json:
        sampling = result.sampling.model_dump(mode="json", exclude_defaults=True)
        answer = result.model_dump(mode="json", exclude={"sampling"}) | {"sampling": sampling}
        if problem := why_incomplete(self.requests[0], result):
            return {"error": error_details(self.entry, INCOMPLETE, problem)} | answer
        return answer

    def reworded(self, error: Exception) -> Exception:
        """A row in OpenAI's form gets a job's error as the gateway words it."""
        return self.call.reworded(error) if self.call else error


def read_row(entry: Entry, line: Line, model: str | None, priority: Priority) -> Row:
    """`model` and `priority` are for a row that has none. Raises `ValueError` or `ApiError` for a bad row."""
    if line.problem:
        raise ValueError(line.problem)
    given = {name: value for name, value in line.fields.items() if value is not None and name != "custom_id"}
    defaults = {"model": model, "priority": priority}
    call = _read_call(given, defaults) if line.is_openai else None
    requests = call.requests if call else [_read_request(given, defaults)]
    return Row(entry, requests, call, len(line.data) * len(requests), measure_json(line.data).memory)


def key_in(job_id: str, group: str) -> str | None:
    """The key of the row that a job was made for. None if the row chose the id."""
    return job_id.split("_")[1] if job_id.startswith(f"{group}_") else None


def failure(entry: Entry, error: Exception, as_openai: bool) -> Json:
    """The answer to a row that has no result."""
    described = error_response(error)[1]["error"]
    code = described["code"] or "invalid_request"
    if isinstance(error, JobFailed) and not as_openai:
        code = error.code
    details = error_details(entry, code, described["message"])
    return {"response": None, "error": details} if as_openai else {"error": details}


def _read_request(given: Json, defaults: Json) -> Request:
    nested = given.pop("sampling", {})
    fields = {name: given.pop(name) for name in Request.model_fields if name in given}
    if not isinstance(nested, dict):
        raise ValueError("sampling: give an object, or put its fields beside the prompt")
    if twice := nested.keys() & given.keys():
        raise ValueError(f"{shortened(min(twice))}: it is both in sampling and beside it")
    settings = nested | given
    if excess := find_excess(fields | settings):
        raise ValueError(": ".join(excess))
    request = Request.model_validate(defaults | fields | {"sampling": Sampling.model_validate(settings)})
    if not request.model:
        raise ValueError("model: name one in the row, or give --model")
    return request


def _read_call(given: Json, defaults: Json) -> Call:
    if unknown := given.keys() - {"method", "url", "body"}:
        raise ValueError(f"{shortened(min(unknown))}: a row in OpenAI's form has only custom_id, method, url and body")
    if str(given.get("method", "POST")).upper() != "POST":
        raise ValueError("method: it can only be POST")
    call = parse_call(_route(given), given.get("body"), **defaults)
    if call.body.stream:
        raise ValueError("stream: a batch's answers are written whole")
    return call


def _route(given: Json) -> str:
    """Providers differ in what comes before the route: `/v1`, nothing, a host, or the name of a deployment."""
    url = str(given.get("url", "")).strip()
    if not url:
        body = given.get("body")
        return COMPLETIONS if isinstance(body, dict) and "prompt" in body else CHAT
    path = "/" + url.partition("?")[0].strip("/").lower()
    for route in (CHAT, COMPLETIONS):
        if path.endswith(route.removeprefix("/v1")):
            return route
    return url
