"""A batch that is stopped, edited or let down, and run again."""

import json
import os
import pty
import random
import signal
import subprocess

import pytest

from genq.operations import cancelling
from tests.batch.rows import codes, ids, row, rows
from tests.support.engines import PATIENCE
from tests.support.fleet import eventually


def prompts_started(bench):
    return sorted(request.prompt for request in bench.started)


def assert_each_ran_once(bench, given):
    assert ids(bench.rows()) == ids(given)
    assert prompts_started(bench) == sorted(each["prompt"] for each in given)
    bench.assert_nothing_left()


def test_after_kills_no_row_is_redone_or_repeated(bench):
    bench.write(given := rows(80))
    gate = bench.start_worker(gated=True, max_jobs=8).gate
    steps_allowed = 0
    for goal in (10, 40):
        process = bench.spawn("--window", "16")

        def has_got_there(goal=goal):
            nonlocal steps_allowed
            assert len(bench.jobs()) <= 16
            if gate.steps_begun > steps_allowed:
                gate.allow(1)
                steps_allowed += 1
            return bench.written() >= goal

        eventually(has_got_there)
        process.kill()
        process.wait()
        with bench.output.open("ab") as output:
            output.write(b'{"custom_id": "r79", "id": "batch_r')
    gate.open()
    assert bench.run("--priority", "normal").status == 0
    assert_each_ran_once(bench, given)


def test_jobs_that_were_answered_and_not_yet_deleted_are_cleared_by_the_next_run(bench, monkeypatch):
    async def die(_store, job_ids, delete):
        if job_ids:
            raise OSError("Stopped")

    bench.write(given := rows(1))
    bench.start_worker()
    with monkeypatch.context() as patched:
        patched.setattr(cancelling, "cancel", die)
        assert (len(bench.run().rows), len(bench.jobs())) == (1, 1)
    assert bench.run().status == 0
    assert_each_ran_once(bench, given)


def test_an_output_cut_anywhere_is_completed(bench):
    bench.write(given := rows(3))
    bench.start_worker()
    bench.run()
    whole = bench.output.read_bytes()
    first_line = whole.index(b"\n")
    for kept, redone in [
        (whole[:5], 3),
        (whole[:first_line], 2),
        (whole[: first_line + 1] + b"\0" * 9, 2),
        (whole * 2, 0),
    ]:
        bench.output.write_bytes(kept)
        bench.started.clear()
        assert (ids(bench.run().rows), len(bench.started)) == (ids(given), redone)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_slow_row_holds_up_no_other_and_an_interrupt_takes_it_out_of_redis(bench, signal_number):
    bench.write([row(0, model="idle"), *rows(20)[1:]])
    bench.start_worker(model="idle").close()  # Makes the model known.
    bench.start_worker()
    process = bench.spawn("--window", "4")
    eventually(lambda: bench.written() == 19)
    process.send_signal(signal_number)
    stderr = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 130
    assert "19 with results, 0 with errors, 1 left" in stderr and "Traceback" not in stderr
    bench.assert_nothing_left()
    bench.start_worker(model="idle")
    assert bench.run().status == 0
    assert_each_ran_once(bench, rows(20))


def test_an_edited_input_runs_only_what_is_new(bench):
    unnamed = {"prompt": "No id", "max_tokens": 1}
    bench.write([row(0), row(1, max_tokens=-1), unnamed, "junk"])
    bench.start_worker()
    bench.output.touch(0o600)
    first = bench.run().rows
    bench.write([row(9), dict(reversed(row(0).items())), row(1), unnamed, unnamed, "junk"])
    second = bench.run().rows
    assert ids(second) == ["r9", "r0", "r1", "row-4", "row-5", "row-6"]
    assert (second[1], second[3]) == (first[0], first[2] | {"custom_id": "row-4"})
    assert second[5]["error"]["line"] == 6
    assert prompts_started(bench) == ["No id", "No id", "Row 0", "Row 1", "Row 9"]
    assert bench.output.stat().st_mode & 0o777 == 0o600


def test_results_for_rows_that_have_changed_are_removed_only_when_asked(bench):
    bench.write(rows(2))
    bench.start_worker()
    first = bench.run().rows
    assert bench.run("--model", "another").status == 2
    bench.write([row(0), row(1, prompt="Changed")])
    refused = bench.run()
    assert (refused.status, bench.rows()) == (2, first) and "--prune" in refused.stderr
    pruned = bench.run("--prune")
    assert (pruned.status, pruned.rows[0], ids(pruned.rows)) == (0, first[0], ["r0", "r1"])
    assert prompts_started(bench) == ["Changed", "Row 0", "Row 1"]


def test_the_next_run_retries_errors_that_were_not_the_rows_fault_and_the_rest_when_asked(bench):
    bench.write([row(0), row(1, prompt=[5] * 100)])
    process = bench.spawn()
    eventually(lambda: len(bench.jobs()) == 2)
    bench.client.cancel(bench.redis.lindex(bench.redis.keys("rq:queue:*")[0], 0).decode())
    with bench.start_worker(max_context=50):
        assert process.wait(PATIENCE) == 1
    assert codes(bench.rows()) == ["cancelled", "prompt_too_long"]
    bench.start_worker()
    assert codes(bench.run().rows) == [None, "prompt_too_long"]
    assert codes(bench.run("--retry-errors").rows) == [None, None]


def test_one_output_takes_one_run_at_a_time_and_equal_batches_share_no_job(bench):
    bench.write(given := rows(3))
    other = bench.folder / "other.jsonl"
    processes = [bench.spawn(), bench.spawn(output=other)]
    eventually(lambda: len(bench.jobs()) == 6)
    refused = bench.run()
    assert refused.status == 1 and "Another genq batch" in refused.stderr
    bench.start_worker()
    assert [process.wait(PATIENCE) for process in processes] == [0, 0]
    assert ids(bench.rows()) == ids(bench.rows(other)) == ids(given)
    bench.assert_nothing_left()


def test_a_full_disk_stops_the_run_and_loses_no_result(bench):
    bench.write(given := rows(20))
    bench.start_worker()
    process = bench.spawn(before=["sh", "-c", 'ulimit -f 8; exec "$@"', "sh"])
    stderr = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 1 and "out.jsonl: File too large" in stderr and "Traceback" not in stderr
    assert 0 < len(bench.rows()) < 20
    assert bench.run().status == 0
    assert_each_ran_once(bench, given)


def test_a_run_outlasts_a_redis_that_restarts_empty(bench):
    bench.write(given := rows(12))
    process = bench.spawn("--window", "8")
    eventually(lambda: len(bench.jobs()) == 8)
    with bench.server.down():
        pass
    bench.start_worker()
    assert process.wait(PATIENCE) == 0
    assert_each_ran_once(bench, given)


def test_a_redis_that_is_away_or_is_full_fails_the_run_and_no_row(bench):
    bench.write(rows(2))
    for trouble, cause in [(bench.server.down, "is unavailable"), (bench.server.full, "out of memory")]:
        with trouble():
            ran = bench.run()
        assert (ran.status, ran.rows) == (1, []) and cause in ran.stderr


def test_a_run_that_fills_redis_waits_for_room(bench):
    filler = random.Random(0).randbytes(20_000).hex()
    bench.write(given := [row(n, stop=[filler[at : at + 1000] for at in range(0, 40_000, 1000)]) for n in range(40)])
    bench.redis.config_set("maxmemory", bench.redis.info()["used_memory"] + 10**6)
    process = bench.spawn("--window", "39")
    eventually(lambda: bench.redis.info("errorstats").get("errorstat_OOM"))
    assert 0 < len(bench.jobs()) < 36
    bench.redis.config_set("maxmemory", 0)
    bench.start_worker()
    assert process.wait(PATIENCE) == 0
    assert_each_ran_once(bench, given)


def test_it_reads_a_pipe_and_draws_a_bar_on_a_terminal(bench):
    bench.source = "-"
    bench.start_worker()
    ours, theirs = pty.openpty()
    process = bench.spawn(stdin=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    process.communicate("\n".join(map(json.dumps, rows(3))), timeout=PATIENCE)
    shown = os.read(ours, 2**16)
    os.close(ours)
    os.close(theirs)
    assert (process.returncode, ids(bench.rows())) == (0, ids(rows(3)))
    assert b"3/3" in shown
