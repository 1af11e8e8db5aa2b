"""Approval from another process: `decide` leaves a key in Redis, for the publisher to find.

The key is named after the run's log, so it cannot answer a later use of the id. It is set only for
an approval that the log shows as open, so no call is approved before anyone could have seen it.
"""

import contextlib

import msgspec

from llmevents import events as ev
from llmevents.helpers import check_decision, encode
from llmevents.relay.cancellation import latest_log
from llmevents.relay.connection import CommandError, Connection, RelayError, Server, logger
from llmevents.relay.entries import Keys, check_name, read_event_entry
from llmevents.relay.outbox import Log

_PAGE = 200


class _Decision(msgspec.Struct):
    allowed: bool
    by: str | None = None
    reason: str | None = None


def decide(
    url: str,
    run_id: str,
    index: int,
    allowed: bool,
    *,
    by: str | None = None,
    reason: str | None = None,
    prefix: str = "llmevents",
) -> bool:
    """As `Bus.decide`, for a relayed run in whichever process publishes it.

    Returns:
        Whether Redis had that approval as open and undecided. A decision or a timeout in the run's
        own process may still come first, so `approval_end` has the last word.

    Raises:
        RelayError: Redis could not be reached, or refused the request.
    """
    check_decision(index, allowed, by, reason)
    server, run_id, keys = Server(url), check_name("run_id", run_id), Keys(prefix)
    value = encode({"allowed": allowed, "by": by, "reason": reason})
    try:
        with contextlib.closing(Connection(server)) as connection:
            log = latest_log(connection, keys, run_id)
            if not (
                log and log.is_run and _is_open(connection, keys.events(log.token), run_id, index)
            ):
                return False
            return bool(
                connection.ask("SET", keys.decision(log.token, index), value, "PX", log.keep, "NX")
            )
    except CommandError as error:
        raise RelayError(str(error)) from None


def _is_open(connection: Connection, key: str, run_id: str, index: int) -> bool:
    """Read a run's log backwards, as far as the latest news of one tool run's approval."""
    before = b"+"
    while page := connection.ask("XREVRANGE", key, before, "-", "COUNT", _PAGE):
        for entry in page:
            with contextlib.suppress(ValueError):  # It is a stranger's entry.
                event = read_event_entry(entry, run_id, is_run=True).event
                is_news = isinstance(event, ev.ToolRunStart | ev.ApprovalStart | ev.ApprovalEnd)
                if (
                    event
                    and is_news
                    and (event.stream_id, getattr(event, "index", None)) == (run_id, index)
                ):
                    return isinstance(event, ev.ApprovalStart)
        before = b"(" + page[-1][0]
    return False


def pass_on_decisions(connection: Connection, keys: Keys, asking: list[tuple[Log, int]]) -> None:
    """Give this process's runs the decisions that Redis has for them. It takes one command."""
    names = [keys.decision(log.token, index) for log, index in asking]
    for (log, index), value in zip(
        asking, connection.ask("MGET", *names) if names else (), strict=True
    ):
        if value and (bus := log.bus):
            try:
                found = msgspec.json.decode(value, type=_Decision)
            except ValueError:
                logger.error(
                    "a decision for run %r cannot be read, so it is a denial", log.stream_id
                )
                found = _Decision(allowed=False)
            bus.decide(log.stream_id, index, found.allowed, by=found.by, reason=found.reason)
