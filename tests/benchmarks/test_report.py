from benchmarks import report
from benchmarks.runner import Timing


def rounds(*seconds: float, tokens: int = 100) -> list[Timing]:
    return [Timing(each, tokens) for each in seconds]


def cells(table: str) -> dict[str, list[str]]:
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]
    return {label: rest for label, *rest in rows}


def test_drift_between_rounds_leaves_the_ratio_alone():
    assert report.speedups(rounds(1, 2, 4), rounds(2, 4, 8)) == [2, 2, 2]


def test_a_target_that_ran_fewer_jobs_is_compared_by_rate():
    assert report.speedups(rounds(1, tokens=100), rounds(1, tokens=10)) == [10]


def test_speeds_are_medians_with_a_range_and_long_is_in_seconds():
    timings = {"batch": {"genq": rounds(1, 10, 2)}, "long": {"genq": rounds(1, 10, 2)}}
    assert cells(report.speed_table(timings, ["genq"])) == {"genq": ["50.0 (10.0-100.0)", "2.00 s (1.00-10.00)"]}


def test_the_fastest_peer_is_chosen_by_workload_and_is_never_our_own_engine():
    timings = {
        "batch": {"genq": rounds(2), "engine": rounds(1), "a": rounds(3), "b": rounds(8)},
        "long": {"genq": rounds(4), "engine": rounds(1), "a": rounds(6), "b": rounds(2)},
    }
    assert cells(report.ratio_table(timings, ["genq", "engine", "a", "b"], peers=["a", "b"])) == {
        "engine": ["0.50x", "0.25x"],
        "a": ["1.50x", "1.50x"],
        "b": ["4.00x", "0.50x"],
        "the fastest peer": ["1.50x a", "0.50x b"],
    }


def test_cancel_times_are_the_median_and_the_worst():
    assert cells(report.cancel_table({"decode": [0.01, 0.09, 0.02]})) == {"decode": ["20 ms", "90 ms", "3"]}
