"""The manual's examples run, its links resolve, and its tables and signatures match the code."""

import ast
import inspect
import json
import os
import re
import shlex
import subprocess
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from itertools import dropwhile, groupby, pairwise
from pathlib import Path
from typing import Self, Unpack, get_args, get_type_hints
from urllib.parse import unquote, urlsplit

import pytest
import typer
from markdown_it import MarkdownIt
from PIL import Image

import genq
from genq import Request, Result, Sampling
from genq.cli.exits import Exit
from genq.cli.main import make_app
from genq.cli.options import flag
from genq_engine.sampling.defaults import model_defaults, resolve_sampling
from genq_protocol import Status
from genq_protocol.errors import ErrorCode
from genq_protocol.store import DEFAULT_REDIS_URL, Endpoint
from tests.support.commands import GENQ
from tests.support.engines import load
from tests.support.fleet import Fleet
from tests.support.models import SMOL, SMOLVLM
from tests.support.vision import save_tiny_vision

ROOT = Path(__file__).parents[2]
FOLDERS_WITH_PAGES = ["docs", "deploy", "examples", "tests"]
PAGES = [*ROOT.glob("*.md"), *(page for folder in FOLDERS_WITH_PAGES for page in (ROOT / folder).rglob("*.md"))]
MARKDOWN = MarkdownIt().enable("table")


def examples(page, language="python"):
    return "\n".join(re.findall(rf"```(?:{language})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def genq_calls(script):
    """The arguments of each `genq` that a shell script runs."""
    for line in script.replace("\\\n", " ").splitlines():
        if "genq " not in line:
            continue
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for is_operator, words in groupby(lexer, lambda word: word != "" and not word.strip("();<>|&")):
            program, *arguments = [*dropwhile(re.compile(r"\w+=|\$$|exec$|time$").match, words)] or [""]
            if not is_operator and arguments and Path(program).name == "genq":
                yield arguments


def flags_of(arguments):
    """Those of the command that `arguments` name."""
    group = typer.main.get_command(make_app(arguments))
    command = group if arguments[0].startswith("-") else group.commands[arguments[0]]
    return {"--help", *(name for each in command.params for name in each.opts + each.secondary_opts if name[0] == "-")}


def links_in(page):
    for block in MARKDOWN.parse(page.read_text()):
        for token in block.children or []:
            if link := token.attrGet("href") or token.attrGet("src"):
                yield link


def anchors_in(page):
    """The anchors that GitHub gives the page's headings. A repeated heading gets a number."""
    anchors = set()
    for opening, heading in pairwise(MARKDOWN.parse(page.read_text())):
        if opening.type != "heading_open":
            continue
        title = "".join(token.content for token in heading.children)
        anchor = slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{slug}-{repeats}"
        anchors.add(anchor)
    return anchors


def broken_links(page):
    for link in links_in(page):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors_in(target)):
            yield link


def documented_class(name):
    """The stub of a class on the client's page. Its annotations refer to the real types."""
    stubs = {stub.name: stub for stub in ast.parse(examples("docs/client.md", "pyi")).body}
    (request_fields,) = get_args(get_type_hints(genq.Client.submit)["fields"])
    names = vars(genq) | {"Endpoint": Endpoint, "RequestFields": request_fields, "Status": Status}
    names |= {kind.__name__: kind for kind in (AsyncGenerator, Generator, Iterable, Sequence, Self, Unpack)}
    defined = {}
    exec(ast.unparse(stubs[name]), names, defined)
    return defined[name]


def public_methods(cls):
    """The signature of each method, and whether a call to it is awaited."""
    return {
        name: (inspect.signature(method, eval_str=True), inspect.iscoroutinefunction(method))
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if not name.startswith("_")
    }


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


def test_the_tutorials_program_runs_on_a_stand_in_for_its_model(redis_url, tiny, monkeypatch, capsys):
    monkeypatch.setenv("GENQ_REDIS_URL", redis_url)
    monkeypatch.setenv("GENQ_MODEL", SMOL)
    with Fleet(Endpoint.from_url(redis_url), tiny) as fleet:
        worker = fleet.start(writes="A fact.", model=SMOL)
        exec(examples("docs/tutorial.md"), {})
    assert capsys.readouterr().out.splitlines() == [f"{worker.name} 'A fact.'"] * 6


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


@pytest.mark.parametrize("name", ["Client", "AsyncClient", "Job", "AsyncJob"])
def test_the_client_page_has_the_signature_of_every_public_method(name):
    assert public_methods(documented_class(name)) == public_methods(getattr(genq, name))


@pytest.mark.parametrize("name", ["Client", "AsyncClient"])
def test_the_client_page_has_the_signature_of_each_constructor(name):
    assert inspect.signature(documented_class(name)) == inspect.signature(getattr(genq, name), eval_str=True)


def test_the_diagram_of_a_jobs_states_has_every_status_and_no_other():
    transitions = re.findall(r"(\S+) --> (\w+)", examples("docs/guarantees.md", "mermaid"))
    assert {state for transition in transitions for state in transition} == {"[*]", *get_args(Status)}


def test_every_relative_link_and_anchor_resolves():
    assert ROOT / "docs/client.md" in PAGES
    assert [(str(page.relative_to(ROOT)), link) for page in PAGES for link in broken_links(page)] == []


def test_the_link_check_finds_a_missing_file_image_or_heading(tmp_path):
    (tmp_path / "other.md").write_text("# A job's `id`\n\n# Twice\n\n# Twice\n\n```sh\n# Comment\n```\n")
    good = ["other.md", "other.md#a-jobs-id", "other.md#twice-1", "#here", "https://example.invalid/"]
    bad = ["gone.md", "other.md#comment", "other.md#twice-2", "#twice"]
    links = " ".join(f"[text]({link})" for link in good + bad)
    page = tmp_path / "page.md"
    page.write_text(f"# Here\n\n| {links} ![picture](gone.svg) |\n|---|\n")
    assert list(broken_links(page)) == [*bad, "gone.svg"]


def test_the_readme_links_to_every_page_of_the_manual():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(links_in(ROOT / "README.md"))


def test_the_sampling_reference_has_every_field_with_its_default():
    rows = re.findall(r"^\|[^|]*\| `(\w+)`[ †]*\| ([^|]*) \|", (ROOT / "docs/sampling.md").read_text(), re.MULTILINE)
    assert sorted(name for name, _ in rows) == sorted(Sampling.model_fields)
    defaults = resolve_sampling(Sampling(), model_defaults({}), 1)
    for name, stated in rows:
        if isinstance(value := getattr(defaults, name), int | float) and name not in ("seed", "max_tokens"):
            assert json.loads(stated.split()[0].replace("\N{MINUS SIGN}", "-")) == value, name


def test_every_command_and_flag_in_the_shell_examples_exists():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/**/*.md")]
    calls = [call for page in pages for call in genq_calls(examples(page, "sh|bash|shell|console"))]
    assert {"run", "worker", "submit", "stream", "result", "cancel", "status"} <= {call[0] for call in calls}
    for call in calls:
        assert {word.partition("=")[0] for word in call if re.match(r"--?[a-z]", word)} <= flags_of(call), call


def test_the_command_line_page_has_every_flag_and_exit_status_and_no_other():
    page = (ROOT / "docs/cli.md").read_text()
    flags = set().union(*(flags_of([name]) for name in ["run", "submit", "stream", "result", "cancel", "status"]))
    sampling = {flag(prefix + name) for name in Sampling.model_fields for prefix in ("", "no_")}
    assert flags - sampling - {"--speculation"} <= set(re.findall(r"--[a-z][a-z-]*", page)) <= flags
    assert [int(status) for status in re.findall(r"^\| (\d+) \|", page, re.MULTILINE)] == [0, *Exit]


def test_the_command_line_examples_run_on_a_stand_in_for_their_model(redis_url, tiny):
    script = re.sub(r"(?m)^genq run .*", "", examples("docs/cli.md", "sh")).replace(DEFAULT_REDIS_URL, redis_url)
    environment = os.environ | {"PATH": f"{Path(GENQ).parent}:{os.environ['PATH']}"}
    with Fleet(Endpoint.from_url(redis_url), tiny) as fleet:
        fleet.start(writes='"yes"', model=SMOL)
        ran = subprocess.run(["sh", "-ec", script], env=environment, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout.splitlines().count('"yes"')) == (0, 4), ran.stderr
