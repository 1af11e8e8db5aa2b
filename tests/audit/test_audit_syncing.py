"""Calls that end together share a sync, and none returns before its own is done."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import WAIT

from llmevents import Bus, Run
from llmevents.audit import AuditError, AuditLog
from llmevents.audit import fsync as syncing
from llmevents.testing import Reply

CALLS = 50


class SlowDisk:
    """Off the main thread, a sync waits until the log holds every call's end."""

    def __init__(self, path):
        self.path, self.all_ended = path, threading.Event()
        self.threads, self.on_disk = [], ""

    def fsync(self, descriptor):
        self.threads.append(threading.current_thread())
        text = self.path.read_text()
        if threading.current_thread() is not threading.main_thread():
            assert self.all_ended.wait(WAIT)
        self.on_disk = text

    def holds_end_of(self, id):
        return f'_end","stream_id":"{id}","seq":' in self.on_disk.replace("text_end", "")


@pytest.fixture
def logged(tmp_path, monkeypatch):
    monkeypatch.setattr(syncing, "_QUIET", WAIT)
    bus, disk = Bus(on_error="raise"), SlowDisk(tmp_path / "log")
    with AuditLog(disk.path) as log, bus.subscribe(log, critical=True):
        monkeypatch.setattr(os, "fsync", disk.fsync)
        yield bus, disk, log


@pytest.mark.parametrize("kind", ["stream", "run"])
def test_an_event_loop_goes_on_while_the_disk_works(logged, kind):
    bus, disk, _ = logged
    ends = []

    def count(event):
        ends.append(event)
        if len(ends) == CALLS:
            disk.all_ended.set()

    async def call(id):
        if kind == "stream":
            await Reply("Hi").stream(bus=bus, stream_id=id)
        else:
            async with Run(bus=bus, run_id=id):
                pass
        return disk.holds_end_of(id)

    async def calls():
        return await asyncio.gather(*(call(str(n)) for n in range(CALLS)))

    bus.on_message_end(count)
    bus.on_run_end(count)
    assert all(asyncio.run(calls()))
    assert disk.threads.count(threading.main_thread()) == 1 and len(disk.threads) <= 3


def test_threads_share_a_sync(logged, monkeypatch):
    bus, disk, _ = logged
    arrived = threading.Barrier(8, disk.all_ended.set)
    # Each thread asks this after it has taken its place in the queue.
    monkeypatch.setattr(syncing, "running_loop", lambda: arrived.wait(WAIT) and None)

    def call(id):
        Reply("Hi").stream(bus=bus, stream_id=id).run()
        return disk.holds_end_of(id)

    assert call("first")
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, "abcdefgh"))
    assert len(disk.threads) == 2


def test_a_shared_sync_that_fails_is_not_kept_quiet(logged, monkeypatch):
    bus, _, log = logged

    def fail_once(descriptor):
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        raise OSError(5, "Input/output error")

    async def calls():
        await Reply("Hi").stream(bus=bus)
        monkeypatch.setattr(os, "fsync", fail_once)
        await Reply("Hi").stream(bus=bus)

    asyncio.run(calls())
    with pytest.raises(AuditError, match="Input/output"):
        log.close()
