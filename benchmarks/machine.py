"""The hardware and the library versions, without which a figure cannot be compared."""

import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

LIBRARIES = ("genq", "torch", "transformers", "numba", "redis", "hiredis", "httpx")
# Virtual machines often give a vague CPU name, and these decide how fast bfloat16 runs.
INSTRUCTION_SETS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16")


def describe(device: str) -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    lines = [f"CPU: {_cpu()}, {cores} cores"]
    if device.startswith("cuda"):
        import torch

        lines.append(f"GPU: {torch.cuda.get_device_name(device)}")
    versions = [f"Python {platform.python_version()}"]
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{library} {metadata.version(library)}")
    return "\n".join([*lines, ", ".join(versions)])


def _cpu() -> str:
    fields: dict[str, str] = {}
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    name = fields.get("model name") or platform.processor() or platform.machine()
    found = [flag for flag in INSTRUCTION_SETS if flag in fields.get("flags", "").split()]
    return f"{name} ({', '.join(found)})" if found else name
