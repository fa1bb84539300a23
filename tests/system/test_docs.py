"""The manual's examples run, and its tables name every field."""

import json
import re
from pathlib import Path
from typing import get_args

import pytest
from PIL import Image

from genq import Request, Result, Sampling
from genq_engine.sampling.defaults import model_defaults, resolve_sampling
from genq_protocol.errors import ErrorCode
from genq_protocol.store import DEFAULT_REDIS_URL, Endpoint
from tests.support.engines import load
from tests.support.fleet import Fleet
from tests.support.models import SMOL, SMOLVLM
from tests.support.vision import save_tiny_vision

ROOT = Path(__file__).parents[2]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page", ["README", "docs/client", "docs/sampling", "docs/guarantees", "docs/worker", "docs/architecture"]
)
def test_the_python_examples_run(page, redis_url, capsys):
    code = examples(f"{page}.md")
    with Fleet(Endpoint.from_url(redis_url), SMOL) as fleet:
        if DEFAULT_REDIS_URL in code:
            fleet.start(load(SMOL, dtype=None), model=SMOL)
        exec(code.replace(DEFAULT_REDIS_URL, redis_url), {})
    assert capsys.readouterr().out.strip()


def test_the_chat_examples_run_on_stand_ins_for_their_models(redis_url, chat_models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (50, 30)).save("photo.jpg")
    writes = '<think>Hm.</think><tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    with Fleet(Endpoint.from_url(redis_url), None) as fleet:
        fleet.start(load(chat_models("qwen3")), writes=writes, model="Qwen/Qwen3-8B")
        fleet.start(load(save_tiny_vision(tmp_path / "vision")), model=SMOLVLM)
        exec(examples("docs/chat.md").replace(DEFAULT_REDIS_URL, redis_url), names := {})
    assert names["messages"][-1]["content"] == "Rain in Oslo."


def test_the_client_page_names_every_field_and_error_code():
    page = (ROOT / "docs/client.md").read_text()
    names = [*Request.model_fields, *Result.model_fields, *get_args(ErrorCode)]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_sampling_reference_has_every_field_with_its_default():
    rows = re.findall(r"^\|[^|]*\| `(\w+)`[ †]*\| ([^|]*) \|", (ROOT / "docs/sampling.md").read_text(), re.MULTILINE)
    assert sorted(name for name, _ in rows) == sorted(Sampling.model_fields)
    defaults = resolve_sampling(Sampling(), model_defaults({}), 1)
    for name, stated in rows:
        if isinstance(value := getattr(defaults, name), int | float) and name not in ("seed", "max_tokens"):
            assert json.loads(stated.split()[0].replace("\N{MINUS SIGN}", "-")) == value, name
