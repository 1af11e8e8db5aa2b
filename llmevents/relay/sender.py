"""The thread that empties a publisher's buffer into Redis."""

import atexit
import os
import threading
from time import monotonic, sleep

import attrs

from llmevents.events import Event
from llmevents.relay import entries
from llmevents.relay.link import (
    RETRY_DELAY,
    Command,
    Link,
    LinkError,
    Outage,
    RelayError,
    Server,
    log,
)
from llmevents.relay.outbox import Outbox, Write

CLOSE_TIMEOUT = 5.0
_LINGER = 0.005  # Between writes, so that a busy process sends few and large ones.
_BEATS_MISSED = 3


@attrs.frozen
class Settings:
    server: Server
    keys: entries.Keys
    retention: float
    heartbeat: float
    max_buffer: int


class Sender:
    """Of one process. Its thread starts with the first event."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._outbox = Outbox(settings.max_buffer)
        self._changed = threading.Condition()  # Re-entrant: a collected stream publishes its end.
        self._thread: threading.Thread | None = None
        self._outage = Outage()
        self._pid = os.getpid()
        self._stopped = False

    def add(self, event: Event) -> None:
        data = entries.encode(event)
        with self._changed:
            was_idle = not self._outbox.due
            problem = self._outbox.add(event, data)
            if self._thread is None and self._outbox.runs:
                self._start()
            if was_idle:
                self._changed.notify_all()
        if problem:
            raise RelayError(f"stream {event.stream_id!r} is not relayed further: {problem}")

    def close(self, timeout: float) -> None:
        with self._changed:
            if self._stopped:
                return
            self._outbox.close()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._outbox.undelivered(), timeout)
            self._stopped, unsent = True, self._outbox.undelivered()
            self._changed.notify_all()
        atexit.unregister(self._close_at_exit)
        if unsent:
            cause = self._outage.error or f"{self._settings.server.name}: no reply in time"
            raise RelayError(f"{unsent} stream(s) were not wholly relayed. {cause}")
        if self._thread:
            self._thread.join(timeout)

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="llmevents-relay", daemon=True)
        self._thread.start()
        atexit.register(self._close_at_exit)

    def _close_at_exit(self) -> None:
        try:
            if os.getpid() == self._pid:
                self.close(CLOSE_TIMEOUT)
        except RelayError as error:
            log.error("%s", error)

    def _run(self) -> None:
        link, outbox = Link(self._settings.server), self._outbox
        next_beat = 0.0
        while True:
            with self._changed:
                wait = next_beat - monotonic() if outbox.runs else None
                self._changed.wait_for(lambda: outbox.due or self._stopped, wait)
                if self._stopped:
                    break
                if monotonic() >= next_beat:
                    next_beat = monotonic() + self._settings.heartbeat
                    outbox.wake_all()
                writes = outbox.take()
            if writes:
                sleep(_LINGER if self._send(link, writes) else RETRY_DELAY)
        link.close()

    def _send(self, link: Link, writes: list[Write]) -> bool:
        commands = [("SCRIPT", "LOAD", entries.WRITE), *map(self._command, writes)]
        try:
            replies = link.exchange(commands)
        except LinkError as error:
            replies = [error] * len(commands)
        refusals = [reply for reply in replies if isinstance(reply, LinkError)]
        if refusals:
            self._outage.note(refusals[0])
            link.close()  # After a failover, the name may lead to another server.
        else:
            self._outage.end()
        with self._changed:
            failed = []
            for write, reply in zip(writes, replies[1:], strict=True):
                if not isinstance(reply, LinkError):
                    self._outbox.confirm(write.run, reply)
                elif not reply.lasting:  # Else it waits for a heartbeat, and holds up no other.
                    failed.append(write)
            self._outbox.put_back(failed)
            self._changed.notify_all()
        return not failed

    def _command(self, write: Write) -> Command:
        settings, run, token = self._settings, write.run, write.run.token
        keys, lease = settings.keys, settings.heartbeat * _BEATS_MISSED
        names = keys.events(token), keys.pulse(token), keys.latest(run.stream_id), keys.index
        about = token, run.stream_id, round(settings.retention * 1000), round(lease * 1000)
        place = write.oldest, write.first
        return ("EVALSHA", entries.WRITE_SHA, len(names), *names, *about, *place, *write.entries)
