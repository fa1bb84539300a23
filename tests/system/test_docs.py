"""The manual's examples run, and its tables name every field."""

import re
from pathlib import Path
from typing import get_args

import pytest

from genq import Request, Result, Sampling
from genq_protocol.errors import ErrorCode
from genq_protocol.store import DEFAULT_REDIS_URL, Endpoint
from tests.support.engines import load
from tests.support.fleet import Fleet
from tests.support.models import SMOL

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/client.md", "docs/worker.md", "docs/architecture.md"])
def test_the_python_examples_run(page, redis_url, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    with Fleet(Endpoint.from_url(redis_url), SMOL) as fleet:
        if DEFAULT_REDIS_URL in code:
            fleet.start(load(SMOL, dtype=None), model=SMOL)
        exec(code.replace(DEFAULT_REDIS_URL, redis_url), {})
    assert capsys.readouterr().out.strip()


def test_the_client_page_names_every_field_and_error_code():
    page = (ROOT / "docs/client.md").read_text()
    names = [*Request.model_fields, *Sampling.model_fields, *Result.model_fields, *get_args(ErrorCode)]
    assert [name for name in names if f"`{name}`" not in page] == []
