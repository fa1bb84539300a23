"""Whatever the files in deploy/ and their page name exists, and the files agree with each other."""

import functools
import os
import re
import shlex
import subprocess
import tomllib
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import typer
import yaml
from redis import AuthenticationError, Redis

from genq import Client
from genq.observe.exporter import Exporter
from genq_protocol.store import Endpoint, layout
from genq_worker.redis.checks import check_redis
from genq_worker.service import HAND_BACK_TIMEOUT
from tests.support.fleet import MODEL, eventually

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
PAGE = (ROOT / "docs/deployment.md").read_text()
FILES = {str(path.relative_to(DEPLOY)): path.read_text() for path in DEPLOY.rglob("[!.]*") if path.is_file()}
EVERYTHING = "\n".join([*FILES.values(), PAGE])
UNIT = FILES["systemd/genq-worker@.service"]
SERVICES = yaml.safe_load(FILES["compose.yaml"])["services"]
KUSTOMIZATION = yaml.safe_load(FILES["kubernetes/kustomization.yaml"])
OBJECTS = {
    (item["kind"], item["metadata"]["name"].removeprefix("genq-")): item
    for name in KUSTOMIZATION["resources"]
    for item in yaml.safe_load_all(FILES[f"kubernetes/{name}"])
}
SETTINGS = dict(literal.split("=") for literal in KUSTOMIZATION["configMapGenerator"][0]["literals"])
ROLES = ["worker", "gateway", "exporter"]


def pod(role):
    return OBJECTS["StatefulSet" if role == "redis" else "Deployment", role]["spec"]["template"]


def container(role):
    return pod(role)["spec"]["containers"][0]


@functools.cache
def command(name):
    app = typer.Typer(add_completion=False)
    app.command(name)(entry_points(group="genq.commands")[name].load())
    return typer.main.get_command(app)


def variables(name):
    return {parameter.envvar for parameter in command(name).params}


def parse(words, environment, monkeypatch):
    """What genq's own parser makes of a command line. It raises at a wrong flag or value."""
    assert {name for name in environment if name.startswith("GENQ_")} <= variables(words[0])
    for name, value in environment.items():
        monkeypatch.setenv(name, value or "")
    return command(words[0]).make_context(words[0], words[1:]).params


def listening(settings):
    return tuple(settings.get(name) or settings[f"metrics_{name}"] for name in ("host", "port"))


def interpolated(text):
    return re.sub(r"\$\{\w+:\?.*?\}|\$\(\w+\)", "secret", re.sub(r"\$\{\w+:-(.*?)\}", r"\1", text))


@pytest.mark.parametrize("role", ROLES)
def test_a_compose_service_parses_and_listens_where_it_is_checked_and_published(role, monkeypatch):
    service = SERVICES[role]
    environment = {name: value and interpolated(value) for name, value in service["environment"].items()}
    settings = parse(service["command"], environment, monkeypatch)
    host, port = listening(settings)
    assert (host, service["healthcheck"]["test"][-1]) == ("0.0.0.0", f"http://127.0.0.1:{port}/readyz")
    assert Endpoint.from_url(settings["redis_url"]).label == "redis:6379"
    assert [interpolated(each) for each in service.get("ports", [])] == [f"127.0.0.1:{port}:{port}"] * (
        role != "worker"
    )


@pytest.mark.parametrize("role", ROLES)
def test_a_pod_parses_and_listens_where_it_is_probed_and_served(role, monkeypatch):
    environment = {"GENQ_MODEL": SETTINGS["GENQ_MODEL"]} | {each["name"]: "secret" for each in container(role)["env"]}
    ((name, port),) = [(each["name"], each["containerPort"]) for each in container(role)["ports"]]
    assert listening(parse(container(role)["args"], environment, monkeypatch)) == ("0.0.0.0", port)
    assert container(role)["livenessProbe"]["httpGet"] == {"path": "/healthz", "port": name}
    assert container(role)["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": name}
    assert pod(role)["spec"]["enableServiceLinks"] is False
    assert container(role)["image"] in [image["name"] for image in KUSTOMIZATION["images"]]
    labels = pod(role)["metadata"]["labels"].items()
    (allowed,) = OBJECTS["NetworkPolicy", "redis"]["spec"]["ingress"][0]["from"]
    assert allowed["podSelector"]["matchLabels"].items() <= labels
    if service := OBJECTS.get(("Service", role)):
        assert service["spec"]["selector"].items() <= labels
        assert service["spec"]["ports"] == [{"name": name, "port": port, "targetPort": name}]


def test_the_shared_cache_is_given_to_the_workers_user_before_the_worker_starts():
    spec = pod("worker")["spec"]
    (first,) = spec["initContainers"]
    (mount,) = first["volumeMounts"]
    assert mount in container("worker")["volumeMounts"] and first["image"] == container("worker")["image"]
    rights = first["securityContext"]
    assert (rights["runAsUser"], rights["runAsNonRoot"]) == (0, False)
    assert rights["capabilities"] == {"drop": ["ALL"], "add": ["CHOWN"]}
    *shell, script = first["command"]
    refusing_storage = 'chown() { echo "$@"; return 1; }; '
    asked = subprocess.check_output([*shell, refusing_storage + script], text=True).splitlines()[0]
    assert asked == "{runAsUser}:{runAsGroup} {mountPath}".format(**spec["securityContext"], **mount)


def test_the_systemd_unit_parses_and_gives_each_card_a_port(monkeypatch):
    environment = dict(re.findall(r"(GENQ_\w+)=(\S+)", UNIT + FILES["systemd/worker.env"]))
    words = re.search(r"^ExecStart=\S+/genq (.*)", UNIT, re.MULTILINE)[1]
    ports = {
        parse(words.replace("%i", f"{card}").split(), environment, monkeypatch)["metrics_port"] for card in range(16)
    }
    assert len(ports) == 16 and min(ports) > 1023


def test_every_supervisor_waits_out_the_drain():
    worker = SERVICES["worker"]
    for grace, patience in [
        (worker["environment"]["GENQ_GRACE"], worker["stop_grace_period"].removesuffix("s")),
        (SETTINGS["GENQ_GRACE"], pod("worker")["spec"]["terminationGracePeriodSeconds"]),
        (re.search(r"GENQ_GRACE=(\d+)", UNIT)[1], re.search(r"TimeoutStopSec=(\d+)", UNIT)[1]),
    ]:
        assert float(grace) + HAND_BACK_TIMEOUT < float(patience)


def test_every_variable_is_read_by_a_command_and_every_flag_on_the_page_exists(monkeypatch):
    assert set(re.findall(r"GENQ_\w+", EVERYTHING)) <= variables("worker") | variables("gateway") | variables("metrics")
    shell = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
    lines = re.findall(r"(^|exec gateway |-- )genq (.*)", shell, re.MULTILINE)
    assert len(lines) > 2
    for in_container, line in lines:
        monkeypatch.setenv("GENQ_MODEL", MODEL if in_container else "")
        parse(shlex.split(line, comments=True), {}, monkeypatch)


def test_the_page_lists_the_workers_flags_and_every_secret_and_compose_variable():
    flags = {flag for parameter in command("worker").params for flag in parameter.secondary_opts or parameter.opts}
    assert set(re.findall(r"^\| `(--[\w-]+)", (ROOT / "docs/worker.md").read_text(), re.MULTILINE)) == flags
    names = re.findall(r"secretKeyRef: \{name: genq, key: ([\w-]+)", EVERYTHING)
    names += re.findall(r"\$\{(\w+)", FILES["compose.yaml"])
    assert [name for name in names if name not in PAGE] == []


def test_the_page_lists_every_metric_and_no_file_names_another(client, fleet, watch, serve):
    scrapers = watch(fleet.start()), serve(Exporter(client, MODEL))
    served = {sample.name for scraper in scrapers for sample in scraper.samples() if sample.name.startswith("genq_")}
    assert set(re.findall(r"\bgenq_[a-z_]+", EVERYTHING)) <= served | {re.sub("_bucket$", "", name) for name in served}
    assert [name for name in served if re.sub("_(bucket|sum|count)$", "", name) not in PAGE] == []


def test_the_autoscaler_reads_queued_plus_running_jobs_from_the_exporter(client, serve, abandon):
    spec = OBJECTS["ScaledObject", "worker"]["spec"]
    (trigger,) = [each["metadata"] for each in spec["triggers"]]
    service, port, path = re.fullmatch(r"http://genq-(\w+)\.NAMESPACE\.svc:(\d+)(.*)", trigger["url"]).groups()
    assert (service, int(port)) == ("exporter", OBJECTS["Service", service]["spec"]["ports"][0]["port"])
    assert (spec["scaleTargetRef"]["name"], spec["minReplicaCount"]) == ("genq-worker", 0)
    for priority in ("high", "normal", "low"):
        client.submit("a", priority=priority)
    abandon(1)
    series = trigger["valueLocation"].replace("MODEL", MODEL)
    assert f"{series} 3.0" in serve(Exporter(client, MODEL)).get(path)[1].splitlines()


@pytest.mark.parametrize("words", [SERVICES["redis"]["command"], container("redis")["args"]], ids=["compose", "pod"])
def test_redis_as_deployed_needs_its_password_suits_a_worker_and_keeps_jobs_through_a_crash(words, start_server):
    server = start_server(*map(interpolated, words[1:]))
    with pytest.raises(AuthenticationError):
        server.redis.ping()
    environment = os.environ | {"REDISCLI_AUTH": "secret"}
    info = subprocess.check_output(["redis-cli", "-s", server.socket, "info"], env=environment)
    assert check_redis("redis", info) is None
    with Client(f"{server.url}?password=secret", model=MODEL) as client:
        job = client.submit("a")
    server.kill()
    server.start()
    with Redis.from_url(f"{server.url}?password=secret") as redis:
        eventually(lambda: not redis.info("persistence")["loading"])
        assert redis.lrange(layout.KEYS["queue"] + layout.queue_name(MODEL, "normal"), 0, -1) == [job.id.encode()]


def test_redis_is_not_published_and_no_secret_has_a_default():
    assert "ports" not in SERVICES["redis"]
    assert set(re.findall(r"\$\{(?:REDIS_PASSWORD|GENQ_API_KEY)(..)", FILES["compose.yaml"])) == {":?"}
    assert "Secret" not in {kind for kind, _ in OBJECTS}


def test_every_image_is_built_from_files_in_its_context_and_drops_root():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    stages = dict(re.findall(r"^FROM base AS (\w+)(.*?)(?=^FROM|\Z)", FILES["Dockerfile"], re.MULTILINE | re.DOTALL))
    assert set(re.findall(r"(?:target: |--target )(\w+)", EVERYTHING)) == stages.keys()
    for stage in stages.values():
        assert f"\nUSER {pod('worker')['spec']['securityContext']['runAsUser']}:" in stage
        assert re.search(r"/src\[(\w+)\]", stage)[1] in project["project"]["optional-dependencies"]
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {"pyproject.toml", "constraints.txt", project["project"]["readme"], *(p.split("/")[0] for p in packages)}
    assert set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)) == needed
