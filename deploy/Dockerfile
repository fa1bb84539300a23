# From the repository's root:
#   docker build --file deploy/Dockerfile --target cpu --tag genq:cpu .
# The targets are `client` (no torch: the gateway, the exporter and the CLI), `cpu` and `cuda`.

FROM python:3.12-slim-bookworm AS base
# curl is for health checks, and libgomp for the CPU kernels' threads.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /cache genq
# All that genq writes goes under /cache and /tmp. Mount a volume at /cache to keep models and compiled kernels.
ENV HOME=/cache \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1
ENTRYPOINT ["genq"]


FROM base AS client
RUN --mount=type=bind,target=/src pip install '/src[gateway]'
USER 10001:10001
CMD ["--help"]


FROM base AS cuda
# torch's wheels bring the CUDA libraries, and the host brings the driver.
# Triton compiles a launcher in C for each kernel, at run time.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,source=constraints.txt,target=/constraints.txt pip install --constraint /constraints.txt torch
RUN --mount=type=bind,target=/src pip install --constraint /src/constraints.txt '/src[worker]'
# Some clusters mount the driver at this path, and do not update the dynamic loader's cache.
# GENQ_DEVICE makes a container with no card fail. Otherwise it would run on the CPU unnoticed.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    GENQ_DEVICE=cuda
USER 10001:10001
CMD ["worker"]


FROM base AS cpu
# An index that has torch's CPU-only build. Without one, torch brings gigabytes of CUDA libraries that go unused.
ARG TORCH_INDEX_URL
RUN --mount=type=bind,source=constraints.txt,target=/constraints.txt \
    pip install ${TORCH_INDEX_URL:+--index-url="$TORCH_INDEX_URL"} --constraint /constraints.txt torch
RUN --mount=type=bind,target=/src pip install --constraint /src/constraints.txt '/src[worker]'
USER 10001:10001
CMD ["worker"]
