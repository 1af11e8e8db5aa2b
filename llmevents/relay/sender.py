"""The thread that empties a publisher's buffer into Redis.

The threads that drive streams add to the outbox, and wait for Redis only in `confirm`. One sender
thread takes what is due, writes it in one pipeline, and tells the outbox what Redis has confirmed.
A write that fails is put back and tried again, which is safe since the script skips what Redis has.
Once every `heartbeat` all streams count as due, so that silent ones are seen to be alive.
While any stream or run is open, the same thread also asks Redis for cancels and decisions.

One lock guards the outbox and the flags, and is not held during I/O. The sender thread, `confirm`
and `close` wait on `_changed`, which is a condition of that lock.
"""

import threading
from time import monotonic, sleep

import attrs

from llmevents import Event, to_dict
from llmevents.helpers import Failure, encode, fix_surrogates
from llmevents.relay import entries
from llmevents.relay.cancellation import cancel_here, requested
from llmevents.relay.connection import (
    RETRY_DELAY,
    Command,
    CommandError,
    Connection,
    Outage,
    RelayError,
    Server,
    logger,
)
from llmevents.relay.decisions import pass_on_decisions
from llmevents.relay.outbox import Log, Outbox, Write
from llmevents.system.process import ExitStep, at_exit, on_fork
from llmevents.system.threads import WAKE_INTERVAL, start_thread

CLOSE_TIMEOUT = 5.0
_CONFIRM_TIMEOUT = 2.0
_PAUSE = 0.005  # Writes are kept this far apart, so that a busy process sends few and large ones.
_CANCEL_INTERVAL = 0.05  # Redis is asked for cancels this often.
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
        self._cancel_refusal_logged = False
        self._refused: set[Log] = set()  # Redis has refused these with a permanent error.
        self._is_overdue = False  # `confirm` has timed out, and Redis has taken nothing since.
        self._stopped = False

    def add(self, event: Event) -> None:
        data = encode(to_dict(event))
        with self._lock:
            was_idle = not self._outbox.due
            problem = self._outbox.add(event, data)
            if self._thread is None and self._outbox.logs:
                self._start()
            if was_idle:
                self._changed.notify_all()
        if problem:
            raise RelayError(problem)

    def confirm(self, id: str) -> None:
        """Wait until Redis has the events of `id` so far. In a known outage it fails at once."""
        if threading.current_thread() is self._thread:  # A cancel has ended a stream on it.
            return
        deadline = monotonic() + _CONFIRM_TIMEOUT
        with self._lock:
            totals = {log: log.total for log in self._outbox.logs_of(id)}
            while any(log.stored < total for log, total in totals.items()):
                left = deadline - monotonic()
                if left <= 0 or self._is_overdue or not self._refused.isdisjoint(totals):
                    self._is_overdue |= left <= 0
                    raise RelayError(f"Redis has not taken the events of {id!r}. {self._cause()}")
                self._changed.wait(min(left, WAKE_INTERVAL))

    def close(self, timeout: float) -> None:
        outbox, deadline = self._outbox, monotonic() + timeout
        with self._lock:
            if self._stopped:
                return
            outbox.close()
            outbox.due.update(dict.fromkeys(self._refused & outbox.logs))  # They get a last try.
            self._refused.clear()
            self._changed.notify_all()
            while outbox.undelivered() - self._refused and (left := deadline - monotonic()) > 0:
                self._changed.wait(min(left, WAKE_INTERVAL))
            self._stopped, unsent = True, len(outbox.undelivered())
            self._changed.notify_all()
        _open.discard(self)
        if unsent:
            raise RelayError(f"{unsent} stream(s) were not wholly relayed. {self._cause()}")
        if self._thread:
            self._thread.join(timeout)

    def _cause(self) -> str:
        return str(self._outage.error or f"{self._settings.server.name}: no reply in time")

    def _start(self) -> None:
        """If it fails, the events stay queued, and the next one tries again."""
        _open.add(self)
        try:
            self._thread = start_thread("llmevents-relay", self._run)
        except Failure as failure:
            raise RelayError(failure.error.detail) from None

    def _run(self) -> None:
        connection, outbox = Connection(self._settings.server), self._outbox
        next_beat = next_cancel_check = 0.0
        while True:
            with self._changed:
                wake = min(next_beat, next_cancel_check) if outbox.is_publishing else next_beat
                wait = wake - monotonic() if outbox.logs else None
                self._changed.wait_for(lambda: outbox.due or self._stopped, wait)
                if self._stopped:
                    break
                if monotonic() >= next_beat:
                    next_beat = monotonic() + self._settings.heartbeat
                    outbox.make_all_due()
                writes = outbox.take()
            if writes:
                sleep(_PAUSE if self._send(connection, writes) else RETRY_DELAY)
            if monotonic() >= next_cancel_check:
                answered = self._look_for_requests(connection)
                next_cancel_check = monotonic() + (_CANCEL_INTERVAL if answered else RETRY_DELAY)
        connection.close()

    def _look_for_requests(self, connection: Connection) -> bool:
        """False if Redis did not answer. An outage is left for the writes to report."""
        with self._lock:
            logs, asking = self._outbox.cancellable(), self._outbox.asking()
        try:
            wanted = requested(connection, self._settings.keys, logs)
            if not wanted:  # A Stop goes before a decision.
                pass_on_decisions(connection, self._settings.keys, asking)
        except CommandError as error:
            if error.permanent and not (self._outage.error or self._cancel_refusal_logged):
                self._cancel_refusal_logged = True
                logger.error("%s (cancel() has no effect until that is put right)", error)
            return False
        for each in wanted:
            with self._lock:
                is_open = self._outbox.note_cancel(each)
            if is_open:
                cancel_here(each)
        return True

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
                    self._is_overdue = False
                    self._refused.discard(write.log)
                    self._outbox.confirm(write.log, reply)
                elif reply.permanent:  # It waits for a heartbeat, and holds up no other.
                    self._refused.add(write.log)
                else:
                    failed.append(write)
            self._outbox.put_back(failed)
            self._changed.notify_all()
        return not failed

    def _command(self, write: Write) -> Command:
        settings, log, token = self._settings, write.log, write.log.token
        keys, lease = settings.keys, settings.heartbeat * _BEATS_MISSED
        id = fix_surrogates(log.stream_id)
        announced = keys.latest(id), keys.index()
        names = keys.events(token), keys.heartbeat(token), *announced, keys.cancel(id)
        about = token, id, round(settings.retention * 1000), round(lease * 1000)
        within = log.carrier.token if log.carrier else ""
        place = write.oldest, write.first, within, "run" if log.is_run else ""
        return ("EVALSHA", entries.WRITE_SHA, len(names), *names, *about, *place, *write.entries)


def _close_open_senders() -> None:
    for sender in list(_open):
        try:
            sender.close(CLOSE_TIMEOUT)
        except RelayError as error:
            logger.error("%s", error)


on_fork(Sender, lambda _: _open.clear())
at_exit(ExitStep.CLOSE_PUBLISHERS, _close_open_senders)
