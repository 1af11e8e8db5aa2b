"""The thread that empties a publisher's buffer into Redis.

The threads that drive streams only add to the outbox, and never wait for Redis. One sender thread
takes what is due, writes it in one pipeline, and tells the outbox what Redis has confirmed. A write
that fails is put back and tried again, which is safe because the script skips what Redis has.
Once every `heartbeat` all streams count as due, so that silent ones are seen to be alive.

One lock guards the outbox and the flags, and is not held during I/O. The sender thread and `close`
wait on `_changed`, which is a condition of that lock.
"""

import threading
from time import monotonic, sleep

import attrs

from llmevents.errors import Failure
from llmevents.events import Event
from llmevents.jsonvalue import encode
from llmevents.process import ExitStep, at_exit, on_fork
from llmevents.relay import entries
from llmevents.relay.connection import (
    RETRY_DELAY,
    Command,
    CommandError,
    Connection,
    Outage,
    RelayError,
    Server,
    log,
)
from llmevents.relay.outbox import Outbox, Run, Write
from llmevents.serialize import to_dict
from llmevents.threads import WAKE_INTERVAL, start_thread

CLOSE_TIMEOUT = 5.0
_PAUSE = 0.005  # Writes are kept this far apart, so that a busy process sends few and large ones.
_BEATS_MISSED = 3  # A heartbeat key expires after this many heartbeats have failed to come.
_open: set["Sender"] = set()


@attrs.frozen
class Settings:
    server: Server
    keys: entries.Keys
    retention: float
    heartbeat: float
    max_buffer: int


class Sender:
    """A publisher has one in each process. Its thread starts with the first event."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._outbox = Outbox(settings.max_buffer)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._thread: threading.Thread | None = None
        self._outage = Outage()
        self._refused: set[Run] = set()  # Redis has refused these with a permanent error.
        self._stopped = False

    def add(self, event: Event) -> None:
        data = encode(to_dict(event))
        with self._lock:
            was_idle = not self._outbox.due
            problem = self._outbox.add(event, data)
            if self._thread is None and self._outbox.runs:
                self._start()
            if was_idle:
                self._changed.notify_all()
        if problem:
            raise RelayError(f"stream {event.stream_id!r} is not relayed further: {problem}")

    def close(self, timeout: float) -> None:
        outbox, deadline = self._outbox, monotonic() + timeout
        with self._lock:
            if self._stopped:
                return
            outbox.close()
            outbox.due.update(dict.fromkeys(self._refused & outbox.runs))  # They get a last try.
            self._refused.clear()
            self._changed.notify_all()
            while outbox.undelivered() - self._refused and (left := deadline - monotonic()) > 0:
                self._changed.wait(min(left, WAKE_INTERVAL))
            self._stopped, unsent = True, len(outbox.undelivered())
            self._changed.notify_all()
        _open.discard(self)
        if unsent:
            cause = self._outage.error or f"{self._settings.server.name}: no reply in time"
            raise RelayError(f"{unsent} stream(s) were not wholly relayed. {cause}")
        if self._thread:
            self._thread.join(timeout)

    def _start(self) -> None:
        """If it fails, the events stay queued, and the next one tries again."""
        _open.add(self)
        try:
            self._thread = start_thread("llmevents-relay", self._run)
        except Failure as failure:
            raise RelayError(failure.error.detail) from None

    def _run(self) -> None:
        connection, outbox = Connection(self._settings.server), self._outbox
        next_beat = 0.0
        while True:
            with self._changed:
                wait = next_beat - monotonic() if outbox.runs else None
                self._changed.wait_for(lambda: outbox.due or self._stopped, wait)
                if self._stopped:
                    break
                if monotonic() >= next_beat:
                    next_beat = monotonic() + self._settings.heartbeat
                    outbox.make_all_due()
                writes = outbox.take()
            if writes:
                sleep(_PAUSE if self._send(connection, writes) else RETRY_DELAY)
        connection.close()

    def _send(self, connection: Connection, writes: list[Write]) -> bool:
        commands = [("SCRIPT", "LOAD", entries.WRITE), *map(self._command, writes)]
        try:
            replies = connection.exchange(commands)
        except CommandError as error:
            replies = [error] * len(commands)
        if isinstance(replies[0], CommandError) and replies[0].permanent:
            # Without the script, the writes fail with a NOSCRIPT that hides the cause.
            replies = [replies[0] if isinstance(r, CommandError) else r for r in replies]
        refusals = [reply for reply in replies if isinstance(reply, CommandError)]
        if refusals:
            self._outage.note(refusals[0])
            connection.close()  # After a failover, the name may lead to another server.
        else:
            self._outage.end()
        with self._changed:
            failed = []
            for write, reply in zip(writes, replies[1:], strict=True):
                if not isinstance(reply, CommandError):
                    self._refused.discard(write.run)
                    self._outbox.confirm(write.run, reply)
                elif reply.permanent:  # It waits for a heartbeat, and holds up no other.
                    self._refused.add(write.run)
                else:
                    failed.append(write)
            self._outbox.put_back(failed)
            self._changed.notify_all()
        return not failed

    def _command(self, write: Write) -> Command:
        settings, run, token = self._settings, write.run, write.run.token
        keys, lease = settings.keys, settings.heartbeat * _BEATS_MISSED
        names = keys.events(token), keys.heartbeat(token), keys.latest(run.stream_id), keys.index
        about = token, run.stream_id, round(settings.retention * 1000), round(lease * 1000)
        place = write.oldest, write.first
        return ("EVALSHA", entries.WRITE_SHA, len(names), *names, *about, *place, *write.entries)


def _close_open_senders() -> None:
    for sender in list(_open):
        try:
            sender.close(CLOSE_TIMEOUT)
        except RelayError as error:
            log.error("%s", error)


on_fork(Sender, lambda _: _open.clear())
at_exit(ExitStep.CLOSE_PUBLISHERS, _close_open_senders)
