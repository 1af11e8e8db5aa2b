"""What a follower asks Redis, and what it makes of the replies. No I/O."""

from collections import deque
from typing import Any

from llmevents.outcome import ErrorInfo, ErrorKind
from llmevents.relay.entries import ALIVE, Entry, Keys, read_notice
from llmevents.relay.link import MAX_BLOCK, Command, LinkError, blocking, log
from llmevents.relay.track import BEGINNING, Patience, Track, truncated

_COUNT = 500


class Following:
    def __init__(self, track: Track, keys: Keys, timeout: float) -> None:
        self.track = track
        self.unread: deque[Entry] = deque()
        self._keys = keys
        self._run: str | None = None
        self._block = blocking(min(MAX_BLOCK, timeout / 4))
        self._silence = Patience(timeout)
        self._outage = Patience(timeout)

    def commands(self) -> list[Command]:
        read = ("XREAD", "COUNT", _COUNT, *self._block, "STREAMS")
        keys, cursor = self._keys, self.track.cursor
        if self._run is None:
            return [(*read, keys.latest(self.track.stream_id), cursor)]
        return [(*read, keys.events(self._run), cursor), ("GET", keys.pulse(self._run))]

    def absorb(self, replies: list[Any]) -> None:
        self._outage.reset()
        entries: list[Entry] = replies[0][0][1] if replies[0] else []
        if self._run is None:
            self._find_run(entries)
        elif entries or replies[1] == ALIVE:
            self._silence.reset()
            self.unread += entries
        elif self._silence.is_spent():
            self.track.fail(truncated("its producer is gone, or Redis has lost the rest"))

    def break_off(self, error: LinkError) -> None:
        # The producer needs time to reconnect too, and Redis may come back with other entry ids.
        self._silence.reset()
        self.track.cursor = BEGINNING
        if error.lasting or self._outage.is_spent():
            kind = ErrorKind.AUTH if error.denied else ErrorKind.CONNECTION
            self.track.fail(ErrorInfo(kind, str(error)))

    def _find_run(self, entries: list[Entry]) -> None:
        track = self.track
        for entry in entries:
            track.cursor = entry[0]
            try:
                self._run = read_notice(entry).run
            except ValueError as error:
                log.warning("passed over a notice of stream %r: %s", track.stream_id, error)
        if self._run:
            track.cursor = BEGINNING
            self._silence.reset()
        elif self._silence.is_spent():
            detail = (
                f"Redis had no stream {track.stream_id!r:.100} for {self._silence.seconds} s: "
                "it has not begun, has expired, or has another prefix"
            )
            track.fail(ErrorInfo(ErrorKind.TIMEOUT, detail))
