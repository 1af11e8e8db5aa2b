"""Stop from another process: `cancel` leaves a key in Redis, and the publisher's thread finds it.

The key holds the token of the id's latest log, so that it cannot stop a later use of the id. If the
id has not begun it holds `ANY_LOG`, and the first write of a log puts that log's token there.
"""

import contextlib

from llmevents.helpers import check_seconds, fix_surrogates
from llmevents.relay.connection import (
    CommandError,
    Connection,
    RelayError,
    Server,
    logger,
    succeeded,
)
from llmevents.relay.entries import ANY_LOG, Announcement, Keys, check_name, latest_announcement
from llmevents.relay.outbox import Log


def cancel(url: str, id: str, *, prefix: str = "llmevents", timeout: float = 15) -> None:
    """Cancel a relayed run or stream, in whichever process publishes it.

    It returns once Redis has the request, and does not wait for the end. It has no effect on a run
    or stream that has ended.

    Args:
        url: As for `RedisPublisher`.
        id: The run or the stream, which need not have begun.
        prefix: The same as the publisher's.
        timeout: Seconds for which the request waits for an id that has not begun.

    Raises:
        RelayError: Redis could not be reached, or refused the request.
    """
    server, id, keys = Server(url), check_name("id", id), Keys(prefix)
    keep = round(check_seconds("timeout", timeout) * 1000)
    try:
        with contextlib.closing(Connection(server)) as connection:
            latest = latest_log(connection, keys, id)
            token, keep = (latest.token, max(keep, latest.keep)) if latest else (ANY_LOG, keep)
            connection.ask("SET", keys.cancel(id), token, "PX", keep)
    except CommandError as error:
        raise RelayError(str(error)) from None


def latest_log(connection: Connection, keys: Keys, id: str) -> Announcement | None:
    kinds = False, True
    reads = [("XRANGE", keys.latest(id, old_runs), "-", "+") for old_runs in kinds]
    replies = succeeded(connection.exchange(reads))
    return latest_announcement(id, [(entry, old) for old in kinds for entry in replies[old]])


def requested(connection: Connection, keys: Keys, logs: list[Log]) -> list[Log]:
    """Those of `logs` whose stream or run is to be cancelled. It takes one command."""
    names = [keys.cancel(fix_surrogates(each.stream_id)) for each in logs]
    pairs = zip(logs, connection.ask("MGET", *names) if names else (), strict=True)
    return [each for each, token in pairs if token in (ANY_LOG, each.token.encode())]


def cancel_here(wanted: Log) -> None:
    try:
        if wanted.bus:
            wanted.bus.cancel(wanted.stream_id)
    except BaseException:  # An `on_cancel` function that exits must not end all relaying.
        logger.exception("cancelling %r raised", wanted.stream_id)
