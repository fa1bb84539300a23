"""Timing forward passes at load, on a clock that the test moves."""

import pytest

from genq_engine.executor.timing import measure_pass_cost
from tests.support.engines import load


def measure(tiny, seconds_for, most_tokens=64):
    """`seconds_for(tokens, number)` is how long the pass with that number takes."""
    runner, durations = load(tiny).executor, []
    run = runner.run
    runner.run = lambda batch: durations.append(seconds_for(len(batch.token_ids), len(durations))) or run(batch)
    return measure_pass_cost(runner, most_tokens, clock=lambda: sum(durations))


def test_it_follows_the_machine_and_stops_where_arithmetic_takes_over(tiny):
    cost = measure(tiny, lambda tokens, _: max(6, tokens))
    assert cost.sizes[-1] == 16
    assert [cost.of(tokens) for tokens in (1, 5, 6, 7, 14, 100)] == pytest.approx([6, 6, 6, 7, 14, 100])


def test_a_machine_that_stays_bound_by_memory_is_timed_up_to_the_largest_step(tiny):
    assert measure(tiny, lambda *_: 1, most_tokens=128).sizes[-1] == 128


def test_a_slow_first_pass_and_a_busy_moment_leave_no_trace(tiny):
    cost = measure(tiny, lambda tokens, number: max(6, tokens) + {0: 500, 2: 5, 9: 50, 10: 50}.get(number, 0))
    assert [cost.of(tokens) for tokens in (1, 2, 4, 6, 8)] == pytest.approx([6, 6, 6, 6, 8])


def test_a_size_that_compiles_on_first_use_does_not_end_the_timing(tiny):
    cost = measure(tiny, lambda tokens, number: 500 if number == 1 else max(6, tokens))
    assert [cost.of(tokens) for tokens in (2, 6, 12)] == pytest.approx([6, 6, 12])
