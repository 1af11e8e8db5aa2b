"""One connection to Redis, sync or async. Its errors never hold a password.

It is a bare redis-py connection. redis-py's `Redis` class would repeat a failed command by itself,
and it shapes its replies differently from one release to the next.
"""

import asyncio
import codecs
import contextlib
import logging
import math
from collections.abc import Sequence
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

from llmevents import ConfigError, LLMEventsError
from llmevents.helpers import Masker, needs
from llmevents.system.threads import Latch

with needs("redis", "llmevents.relay"):
    import redis
    import redis.asyncio

logger = logging.getLogger("llmevents.relay")

# The first connection would import this, and a fork in mid-import leaves the child without it.
codecs.lookup("idna")

Command = Sequence[str | bytes | int]
RETRY_DELAY = 0.2
MAX_BLOCK = 1.0  # Redis is asked to block a read for at most this many seconds.
_POLL_INTERVAL = 0.05  # A blocked read checks this often whether it was interrupted.
_DEFAULTS = {"socket_timeout": 5, "socket_connect_timeout": 2}
_FIXED = {"protocol": 2, "decode_responses": False}
# These are phrases of Redis's errors, in lower case. Inside a script, errors have no code.
_PERMANENT = ("wrongtype", "unknown command", "unknown redis command", "db index")
_DENIED_IN_SCRIPT = ("user executing the script", "acl failure in script")
_IN_CLUSTER = ("crossslot", "same slot", "cluster mode", "hash slot", "the cluster is down")
COMMANDS = (
    "script|load evalsha time exists get mget set pexpire "
    "xadd xtrim xrange xrevrange xread xgroup|create xreadgroup xautoclaim xclaim xack xinfo|groups"
)


class RelayError(LLMEventsError):
    """Events cannot be relayed. The message says why, and never holds a password."""


class CommandError(RelayError):
    """Redis could not be reached, or it refused a command.

    Attributes:
        denied: The password or the user's permissions are the cause.
        permanent: Trying again will not help.
    """

    def __init__(self, message: str, denied: bool = False, permanent: bool = False) -> None:
        super().__init__(message)
        self.denied = denied
        self.permanent = permanent or denied


class Server:
    """Where Redis is. Nothing connects until a `Connection` is used."""

    def __init__(self, url: str) -> None:
        if not isinstance(url, str):
            raise ConfigError(
                f"url is a string such as redis://host:6379, not {type(url).__name__}"
            )
        self._url = url
        options = self._options()
        if options is None:
            raise ConfigError(
                "url must be redis://[[user]:password@]host[:port][/db], the same with rediss://, "
                "or unix:///path, with only options that redis-py knows. "
                "Percent-encode any / ? # or @ in a password"
            )
        self._masker = Masker([options.get("password", ""), options.get("ssl_password", "")])
        host, port = options.get("host", "localhost"), options.get("port", 6379)
        self.name = f"Redis at {options.get('path') or f'{host}:{port}'}"

    def new_connection(self, module: Any) -> Any:
        """A redis-py connection. `module` is `redis` or `redis.asyncio`."""
        options = _DEFAULTS | module.connection.parse_url(self._url) | _FIXED
        options["socket_timeout"] = max(options["socket_timeout"], 2 * MAX_BLOCK)
        return module.ConnectionPool(**options).make_connection()

    def failure(self, error: Exception) -> CommandError:
        words = self._masker.text(str(error)) or type(error).__name__
        said, errors = str(error).lower(), redis.exceptions
        if isinstance(error, errors.AskError) or any(phrase in said for phrase in _IN_CLUSTER):
            advice = "Redis Cluster is not supported: use a single Redis"
            return CommandError(f"{self.name}: {words}. {advice}", permanent=True)
        if isinstance(error, errors.NoPermissionError) or any(p in said for p in _DENIED_IN_SCRIPT):
            advice = f"The user's ACL must allow the keys under the prefix, and: {COMMANDS}"
            return CommandError(f"{self.name}: {words}. {advice}", denied=True)
        permanent = any(phrase in said for phrase in _PERMANENT)
        denied = isinstance(error, redis.AuthenticationError)
        return CommandError(f"{self.name}: {words}", denied, permanent)

    def checked(self, replies: list[Any]) -> list[Any]:
        return [self.failure(r) if isinstance(r, Exception) else r for r in replies]

    def _options(self) -> dict[str, Any] | None:
        """The URL's options, or `None` if it is bad. redis-py's error could quote the password."""
        with contextlib.suppress(ValueError, TypeError, redis.RedisError):
            parts = urlsplit(self._url)
            ends_early = "@" in self._url and not (parts.path and parts.scheme == "unix")
            if ends_early and "@" not in parts.netloc and "password=" not in parts.query:
                return None
            self.new_connection(redis)
            return dict(redis.connection.parse_url(self._url))  # type: ignore[no-untyped-call]
        return None


class Connection:
    """Connects when it is used, and again after a failure. Only one thread may use it."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection = server.new_connection(redis)

    def ask(self, *command: str | bytes | int) -> Any:
        return succeeded(self.exchange([command]))[0]

    def exchange(self, commands: Sequence[Command], interrupted: Latch | None = None) -> list[Any]:
        """Send a pipeline. A refused command has a `CommandError` for its reply.

        Raises:
            CommandError: The connection failed, or `interrupted` was set before the first reply.
        """
        connection = self._connection
        try:
            connection.send_packed_command(connection.pack_commands(commands))
            deadline = monotonic() + connection.socket_timeout
            while interrupted and not connection.can_read(_POLL_INTERVAL):
                if interrupted.is_set or monotonic() > deadline:
                    raise TimeoutError("no reply")
            return self._server.checked([self._read() for _ in commands])
        except BaseException as error:
            self.close()  # Replies that were not read must not be taken for later ones.
            if not isinstance(error, Exception):
                raise
            failure = self._server.failure(error)
        raise failure  # Raised outside `except`, it has no context that could show the password.

    def close(self) -> None:
        self._connection.disconnect()

    def _read(self) -> Any:
        try:
            return self._connection.read_response()
        except redis.ResponseError as error:
            return error


class AsyncConnection:
    """As `Connection`. Close it after a cancelled exchange."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection = server.new_connection(redis.asyncio)

    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        try:
            await self._send(commands)
            return self._server.checked([await self._read() for _ in commands])
        except Exception as error:
            failure = self._server.failure(error)
        await self.close()
        raise failure

    async def close(self) -> None:
        with contextlib.suppress(Exception):
            await self._connection.disconnect(nowait=True)

    async def _send(self, commands: Sequence[Command]) -> None:
        """redis-py sends with `asyncio.wait_for`, which in Python 3.11 can swallow a cancel."""
        task = asyncio.current_task()
        earlier_cancels = task.cancelling() if task else 0
        await self._connection.send_packed_command(self._connection.pack_commands(commands))
        if task and task.cancelling() > earlier_cancels:
            raise asyncio.CancelledError

    async def _read(self) -> Any:
        try:
            return await self._connection.read_response()
        except redis.ResponseError as error:
            return error


def blocking(seconds: float) -> Command:
    """Return the BLOCK option of a read, or nothing for 0, which Redis takes to mean for ever."""
    return ("BLOCK", math.ceil(seconds * 1000)) if seconds else ()


def succeeded(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, CommandError):
            raise reply
    return replies


class Timer:
    """Measures how long a condition, such as silence, has lasted without a break."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: float | None = None

    def reset(self) -> None:
        self._since = None

    def has_run_out(self) -> bool:
        """Call it while the condition holds. The first call after `reset` starts the clock."""
        self._since = self._since or monotonic()
        return monotonic() - self._since >= self._seconds


class Outage:
    """Logs the first of a series of failures, and the recovery, and not each one."""

    def __init__(self) -> None:
        self.error: CommandError | None = None

    def note(self, error: CommandError) -> None:
        if error.permanent and not (self.error and self.error.permanent):
            logger.error("%s (nothing is relayed until that is put right)", error)
        elif self.error is None:
            logger.warning("%s (trying again)", error)
        self.error = error

    def end(self) -> None:
        if self.error:
            logger.info("Redis answers again")
        self.error = None
