"""A program that uses the client as web and task servers do: `host_program.py SCENARIO URL [gevent]`."""

import sys

SCENARIO, URL, *PATCHER = sys.argv[1:]


def patch():
    if PATCHER == ["gevent"]:
        from gevent import monkey

        monkey.patch_all()


if not SCENARIO.startswith("patch_"):
    patch()

import asyncio  # noqa: E402
import os  # noqa: E402
import threading  # noqa: E402
import time  # noqa: E402

from genq import Client  # noqa: E402


def sees_a_loop():
    """Django asks this before each query, and raises if so."""
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def in_threads(function, arguments):
    outcomes = []
    threads = [threading.Thread(target=lambda each=each: outcomes.append(function(each))) for each in arguments]
    for thread in threads:
        thread.start()
    return lambda: [thread.join() for thread in threads] and outcomes


def wait_while_others_run(waiting_client, cancelling_client):
    jobs = in_threads(waiting_client.submit, "abcdefgh")()
    endings = in_threads(lambda job: [event.finish_reason for event in job.stream(idle_timeout=30)], jobs)
    time.sleep(0.05)
    assert all(cancelling_client.cancel(job.id) for job in jobs)
    assert endings() == [["cancelled"]] * 8


def in_child(function):
    """The child ends as a gunicorn worker does, with the interpreter's whole clean-up."""
    if not (pid := os.fork()):
        function()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0


def share_a_process():
    sightings, watching = [], True

    def watch(_):
        while watching:
            sightings.append(sees_a_loop())
            time.sleep(0)

    watched = in_threads(watch, [None])
    with Client(URL, model="m") as first, Client(URL, model="m") as second:
        wait_while_others_run(first, second)
        watching = False
        watched()
        assert sightings and not any(sightings)

        async def inside_a_loop():
            loop = asyncio.get_running_loop()
            with Client(URL) as third:
                assert third.workers() == first.workers() == []
            assert asyncio.get_running_loop() is loop

        asyncio.run(inside_a_loop())
        assert not sees_a_loop() and sys.get_asyncgen_hooks() == (None, None)


def fork(after_fork=lambda: None):
    client = Client(URL, model="m")
    job = client.submit("a")
    in_child(lambda: None)
    assert job.status() == "queued"
    wait_while_others_run(client, client)

    def child():
        after_fork()
        wait_while_others_run(client, client)
        assert not sees_a_loop()
        client.close()

    in_child(child)
    assert job.cancel()
    wait_while_others_run(client, client)


def fork_during_a_stream():
    client = Client(URL, model="m")
    job = client.submit("a")
    job.cancel()
    next(stream := job.stream())

    def child():
        try:
            next(stream)
        except RuntimeError as error:
            assert "before a fork" in str(error)

    in_child(child)
    assert list(stream) == []


def patch_after_fork():
    fork(after_fork=patch)


def patch_after_use():
    with Client(URL, model="m") as client:
        client.workers()
        patch()
        wait_while_others_run(client, client)


def use_from_a_real_thread():
    import gevent

    with Client(URL, model="m") as client:
        job = gevent.get_hub().threadpool.apply(client.submit, ["a"])
        assert job.cancel()


globals()[SCENARIO]()
