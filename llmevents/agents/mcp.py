"""A Model Context Protocol server's tools, through the official `mcp` package.

That package wants a connection to be opened and closed by one task. So each server has an event
loop of its own, where one task holds the connection, and any thread's chat sends its calls.
"""

import asyncio
import contextlib
import contextvars
import os
import weakref
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from llmevents import ConfigError, Tool, current_tool
from llmevents.agents.program import AgentError, Command, ErrorOutput, masker_of, words_of
from llmevents.helpers import check_seconds, needs
from llmevents.system.loop_thread import LoopThread

_MAX_PAGES = 1000


class McpServer:
    """Stands for all of a server's tools in a `Chat`. It starts when it is first needed.

    If the server dies, its calls fail, and it is started again for the next one.

    Args:
        server: A command, or the URL of a server that speaks Streamable HTTP.
        name: Put before the name of a tool that another has too. By default, the server's own.
        env: Variables for the command. It gets only these, and a few such as `PATH` and `HOME`.
        cwd: The command's working folder.
        headers: For each request to the URL.
        timeout: The seconds for which it may be silent, while starting or in a call.
    """

    def __init__(
        self,
        server: Command,
        *,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 60,
    ) -> None:
        with needs("'mcp>=2'", "McpServer"):
            from mcp.client import Client  # noqa: F401
        is_url = isinstance(server, str) and server.startswith(("http://", "https://"))
        if (env or cwd) if is_url else headers:
            raise ConfigError("env= and cwd= are for a command, and headers= is for a URL")
        self._url, self._words = (str(server), []) if is_url else ("", words_of(server))
        self._env, self._cwd, self._headers = dict(env or {}), cwd, dict(headers or {})
        self._masker = masker_of(
            self._env | self._headers | dict(parse_qsl(urlsplit(self._url).query))
        )
        self._name = name
        self._label = name or urlsplit(self._url).hostname or Path(self._words[0]).name
        self._timeout = check_seconds("timeout", timeout)
        self._loop = LoopThread("llmevents-mcp")
        self._connection: _Connection | None = None
        self._users: weakref.WeakSet[Any] = weakref.WeakSet()

    def __repr__(self) -> str:
        return f"<McpServer {self._label}>"

    @property
    def name(self) -> str:
        """The name that it was given, or else its own once it has started."""
        return self._label

    async def list_tools(self) -> list[Tool]:
        """All of its tools. Raises `AgentError` if it cannot be started or reached."""
        return await self._loop.run(self._list_tools())

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        """Return MCP's `CallToolResult`. Progress goes to `current_tool()`."""
        return await self._loop.run(self._call_tool(name, arguments))

    def hold(self, user: object) -> None:
        """Keep the server running until `close(user)`, so that chats can share it."""
        self._users.add(user)

    def close(self, user: object = None) -> None:
        """End the server's process. With `user`, only if nobody else holds it."""
        if user is not None:
            self._users.discard(user)
        if user is None or not self._users:
            self._loop.close()

    async def _list_tools(self) -> list[Tool]:
        if self._connection and self._connection.is_open:
            with contextlib.suppress(AgentError):  # It may have died since the last turn.
                return await self._read_pages()
        return await self._read_pages()

    async def _read_pages(self) -> list[Tool]:
        tools: dict[str, Tool] = {}
        cursor = None
        async with self._talking("did not list its tools", is_vital=True) as (client, _):
            for _page in range(_MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                tools |= {
                    t.name: Tool(t.name, t.description or t.title or "", t.input_schema)
                    for t in page.tools
                }
                if not (cursor := page.next_cursor):
                    return list(tools.values())
            raise ValueError(f"the list has more than {_MAX_PAGES} pages")

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        tool = current_tool()

        async def on_progress(done: float, total: float | None, message: str | None) -> None:
            with contextlib.suppress(RuntimeError):  # The time has run out.
                deadline.reschedule(asyncio.get_running_loop().time() + self._timeout)
            if tool:
                count = f"{done:g}" if total is None else f"{done:g}/{total:g}"
                tool.progress(f"{message or count}\n")

        async with self._talking(f"did not finish {name}") as (client, deadline):
            return await client.call_tool(name, arguments, progress_callback=on_progress)

    @contextlib.asynccontextmanager
    async def _talking(
        self, failure: str, *, is_vital: bool = False
    ) -> AsyncIterator[tuple[Any, asyncio.Timeout]]:
        """Yield the client and a deadline. A failure that `is_vital` ends the connection."""
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED

        if not (self._connection and self._connection.is_open):
            self._connection = _Connection(self._transport)
        connection, what = self._connection, "could not be started"
        try:
            async with asyncio.timeout(self._timeout):
                client = await asyncio.shield(connection.client)
            self._label, what = (
                self._name or getattr(client.server_info, "name", "") or self._label,
                failure,
            )
            async with asyncio.timeout(self._timeout) as deadline:
                yield client, deadline
        except Exception as error:
            is_refusal = isinstance(error, MCPError) and error.code != CONNECTION_CLOSED
            is_lost = (
                is_vital or what != failure or not (is_refusal or isinstance(error, TimeoutError))
            )
            said = connection.errors.quote(self._masker) if is_lost else ""
            if is_lost:
                connection.close()
            cause = (
                f"it was silent for {self._timeout:g} s"
                if isinstance(error, TimeoutError)
                else _describe(error)
            )
            raise AgentError(
                f"the MCP server {self._label} {what}: {self._masker.text(cause)}{said}"
            ) from None

    @contextlib.asynccontextmanager
    async def _transport(self, errors: ErrorOutput) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        if self._url:
            async with httpx2.AsyncClient(
                headers=self._headers, timeout=httpx2.Timeout(self._timeout, read=None)
            ) as http:
                yield streamable_http_client(self._url, http_client=http)
        else:
            command, *args = self._words
            cwd = self._cwd and os.fspath(self._cwd)
            program = StdioServerParameters(
                command=command, args=args, env=self._env, cwd=cwd or None
            )
            yield stdio_client(program, errors.file)


class _Connection:
    """The task that holds one connection open. `client` is a future of the package's client."""

    def __init__(self, transport: Any) -> None:
        self.errors = ErrorOutput()
        self.client: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.is_open = True
        self._task = asyncio.get_running_loop().create_task(
            self._hold(transport), context=contextvars.Context()
        )

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._task.cancel()

    async def _hold(self, transport: Any) -> None:
        from mcp.client import Client

        failure: Exception = ConnectionError("it was closed")
        try:
            async with transport(self.errors) as streams, Client(streams, cache=None) as client:
                self.client.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            failure = error
        finally:
            self.is_open = False
            if not self.client.done():
                self.client.set_exception(failure)
                self.client.exception()  # Everyone may have stopped waiting.


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
