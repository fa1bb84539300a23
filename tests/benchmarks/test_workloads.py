import pytest

from benchmarks import workloads
from benchmarks.features import FEATURES
from benchmarks.targets.request import sampling_for
from benchmarks.workloads import WORKLOADS, Workload, build


def shapes(workload: Workload) -> list[tuple[int, int]]:
    return [(len(job.prompt), job.max_tokens) for job in workload.jobs]


@pytest.mark.parametrize(
    ("name", "expected", "at_once"),
    [("single", [(128, 128)] * 3, 1), ("shared", [(1056, 64)] * 64, 64), ("long", [(4096, 16)], 1)],
)
def test_fixed_workloads_have_their_documented_shape(name, expected, at_once):
    workload = build(name, seed=1, round_number=0)
    assert (shapes(workload), workload.at_once) == (expected, at_once)


def test_batch_lengths_span_32_to_224():
    workload = build("batch", seed=1, round_number=0)
    assert len(workload.jobs) == workload.at_once == 64
    for lengths in zip(*shapes(workload), strict=True):
        assert (min(lengths), max(lengths), sum(lengths)) == (32, 224, 64 * 128)


def test_shared_jobs_differ_only_after_the_prefix():
    prompts = [tuple(job.prompt) for job in build("shared", seed=1, round_number=0).jobs]
    assert len({prompt[:1024] for prompt in prompts}) == 1
    assert len({prompt[1024:] for prompt in prompts}) == 64


@pytest.mark.parametrize("name", WORKLOADS)
def test_another_round_or_seed_is_the_same_work_on_new_tokens(name):
    first = build(name, seed=1, round_number=0)
    assert build(name, seed=1, round_number=0) == first
    for other in build(name, seed=1, round_number=1), build(name, seed=2, round_number=0):
        assert shapes(other) == shapes(first)
        assert other.jobs[0].prompt[:8] != first.jobs[0].prompt[:8]


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_is_a_valid_setting_that_differs_from_plain_jobs(feature):
    job = workloads.warm_up(0).jobs[0]
    assert sampling_for(job, feature) != sampling_for(job)
