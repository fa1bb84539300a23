"""The command line."""

import argparse
import secrets
from collections.abc import Sequence
from typing import Any

from benchmarks.features import FEATURES
from benchmarks.workloads import TEXT_WORKLOADS, WORKLOADS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THROUGH_REDIS = ("genq", "sync", "gateway", "batch-file", "cli")
INTERFACES = (*THROUGH_REDIS, "embedded")
TARGETS = (*INTERFACES, "engine", "no-speculation", "transformers")
DTYPES = ("bfloat16", "float16", "float32")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time genq against its peers.")
    add = parser.add_argument
    add(
        "--workloads",
        nargs="+",
        choices=[*WORKLOADS, *TEXT_WORKLOADS, "cancel", "latency"],
        default=list(WORKLOADS)[:4],
        help="default: the first four; cancel times genq alone; latency is token gaps under load",
    )
    add(
        "--targets",
        nargs="*",
        choices=TARGETS,
        default=["genq", "engine"],
        help="genq is AsyncClient; sync, gateway, batch-file, cli and embedded are the other interfaces; "
        "engine has no queue; no-speculation is the engine with speculation off; "
        "give none to time only peers (default: genq engine)",
    )
    add(
        "--features",
        nargs="+",
        choices=FEATURES,
        default=[],
        help="time each interface except cli again for each feature, with that feature on every job",
    )
    add(
        "--peer",
        type=_peer,
        action="append",
        default=[],
        dest="peers",
        metavar="NAME=URL",
        help="an OpenAI-compatible server that serves the same model; repeatable",
    )
    add(
        "--freeze",
        type=_peer_process,
        action="append",
        default=[],
        dest="frozen",
        metavar="NAME=PID",
        help="pause this peer's process and its children while other targets are timed; repeatable",
    )
    add("--smaller", action="store_true", help="shorten single, batch, shared and long, for a large model")
    add("--rounds", type=_positive, default=3, help="default: %(default)s")
    add("--model", default=MODEL, help="default: %(default)s")
    add("--draft-model", help="a small model that drafts for genq's targets, other than no-speculation")
    add("--dtype", choices=DTYPES, default="bfloat16", help="default: %(default)s")
    add("--device", default="cpu", help="default: %(default)s")
    add("--redis-url", help="time the workers on this Redis (default: start a Redis and one worker)")
    add("--transformers-dtype", choices=DTYPES, help="default: the same as --dtype")
    add("--transformers-jobs", type=_positive, metavar="N", help="time it on each workload's first N jobs")
    add("--cancel-tries", type=_positive, default=5, metavar="N", help="default: %(default)s")
    add(
        "--seed",
        type=int,
        default=secrets.randbelow(10**6),
        help="for the prompts (default: a new one, since a running server may have cached the last run's)",
    )
    options = parser.parse_args(arguments)
    options.transformers_dtype = options.transformers_dtype or options.dtype
    names = [*options.targets, *(name for name, _ in options.peers)]
    if len(set(names)) < len(names):
        parser.error("each target and peer needs a name of its own")
    if not dict(options.frozen).keys() <= dict(options.peers).keys():
        parser.error("--freeze takes the name of a --peer")
    if not names and not set(options.workloads) <= {"cancel", "latency"}:
        parser.error("nothing to time: give --targets or --peer")
    if options.features and not set(options.targets) & set(INTERFACES) - {"cli"}:
        parser.error("--features needs a target that is one of genq's interfaces, other than cli")
    options.speculation = not TEXT_WORKLOADS.keys().isdisjoint(options.workloads)
    if options.speculation and not TEXT_WORKLOADS.keys() >= set(options.workloads):
        parser.error("edit and prose run with speculation and the others without, so time them in separate runs")
    if options.speculation and "cli" in options.targets:
        parser.error("cli is given filler words, which would make nonsense of edit and prose")
    if options.draft_model and not options.speculation:
        parser.error("--draft-model is for edit and prose, since the other workloads run without speculation")
    if options.draft_model and options.redis_url:
        parser.error("--draft-model cannot reach the workers of an existing fleet: give it to them")
    return options


def engine_settings(options: argparse.Namespace) -> dict[str, Any]:
    """For each engine that the benchmark starts, as keywords of `EngineSettings`."""
    return {name: getattr(options, name) for name in ("dtype", "device", "speculation", "draft_model")}


def _peer(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not name or not url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("expected NAME=URL, such as vllm=http://127.0.0.1:8000")
    return name, url


def _peer_process(text: str) -> tuple[str, int]:
    name, _, process_id = text.partition("=")
    return name, _positive(process_id)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("expected a whole number above zero")
    return int(text)
