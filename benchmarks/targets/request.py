"""A benchmark job in genq's terms."""

from benchmarks.features import FEATURES
from benchmarks.workloads import SAMPLING, Job
from genq_protocol import Sampling


def sampling_for(job: Job, feature: str | None = None) -> Sampling:
    extras = FEATURES[feature](job) if feature else {}
    return Sampling(max_tokens=job.max_tokens, ignore_eos=True, **SAMPLING | extras)
