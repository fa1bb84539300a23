"""A benchmark job in genq's terms."""

from benchmarks.workloads import SAMPLING, Job
from genq_protocol import Sampling


def sampling_for(job: Job) -> Sampling:
    return Sampling(max_tokens=job.max_tokens, ignore_eos=True, **SAMPLING)
