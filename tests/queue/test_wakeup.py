"""A wait ends at its own time limit, whatever alarm an earlier wait has left behind."""

import asyncio

from genq_protocol.store.wakeup import Wakeup
from tests.support.engines import PATIENCE


async def after_a_wait_cut_short(at_most):
    wakeup = Wakeup()
    asyncio.get_running_loop().call_soon(wakeup.notify)
    await wakeup.wait(at_most)
    return wakeup


async def test_a_short_wait_does_not_sleep_until_a_later_alarm():
    wakeup = await after_a_wait_cut_short(10_000)
    await asyncio.wait_for(wakeup.wait(0.01), PATIENCE)


async def test_an_earlier_alarm_does_not_end_a_long_wait():
    wakeup = await after_a_wait_cut_short(0.01)
    waiting = asyncio.create_task(wakeup.wait(10_000))
    await asyncio.sleep(0.05)
    assert not waiting.done()
    wakeup.notify()
    await waiting


async def test_a_wait_that_outlasts_an_earlier_alarm_still_ends():
    wakeup = await after_a_wait_cut_short(0.01)
    await asyncio.wait_for(wakeup.wait(0.05), PATIENCE)


async def test_an_alarm_that_rings_between_waits_is_no_notification():
    wakeup = await after_a_wait_cut_short(0.01)
    await asyncio.sleep(0.05)
    assert not wakeup.is_pending
