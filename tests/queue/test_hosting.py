"""The client inside servers that fork, or that replace threads with greenlets."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engines import PATIENCE
from tests.support.servers import free_port

PROGRAM = Path(__file__).with_name("host_program.py")


@pytest.fixture
def run(start_server):
    start_server("--bind", "127.0.0.1", "--port", str(port := free_port()))
    url = f"redis://localhost:{port}"  # A name is looked up on yet another thread.

    def run(scenario, *patcher):
        command = [sys.executable, "-W", "ignore", PROGRAM, scenario, url, *patcher]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        return ended.returncode, ended.stderr

    return run


def test_under_gevent_clients_hide_their_loops_and_block_no_other_greenlet(run):
    assert run("share_a_process", "gevent") == (0, "")


@pytest.mark.parametrize("patcher", [[], ["gevent"]], ids=["threads", "gevent"])
def test_a_child_can_use_its_parents_client_and_its_exit_leaves_the_parent_working(run, patcher):
    assert run("fork", *patcher) == (0, "")


def test_a_stream_carried_across_a_fork_raises_in_the_child_and_goes_on_in_the_parent(run):
    assert run("fork_during_a_stream") == (0, "")


@pytest.mark.parametrize("scenario", ["patch_after_fork", "use_from_a_real_thread"])
def test_a_client_works_under_gevent_wherever_it_was_first_used(run, scenario):
    assert run(scenario, "gevent") == (0, "")


def test_a_client_that_was_in_use_before_the_patch_goes_on_working(run):
    # Python prints a KeyError when any real thread ends after the patch, so only the exit code is checked.
    exit_code, errors = run("patch_after_use", "gevent")
    assert exit_code == 0, errors
