"""The client on aiohttp, for an event loop."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack

from llmevents.bus.bus import Bus
from llmevents.client.base import BaseClient, ChatOptions
from llmevents.client.call import Call, Limits, Prepared
from llmevents.client.keywords import advising
from llmevents.formats import dicts
from llmevents.runtime.scope import stop_and_await
from llmevents.values.message import Message
from llmevents.values.policy import Policy

if TYPE_CHECKING:
    import aiohttp


class AsyncClient(BaseClient):
    """As `Client`, on aiohttp. Its streams take no thread. Drive them with `await`.

    It may be made outside an event loop, and used in several. It takes `Client`'s arguments
    other than `pool_size`, and differs in these ways.

    - It reads the proxy and CA variables of `requests` when it is made. For a SOCKS proxy, pass a
      `session=`.
    - aiohttp keeps each idle connection for 15 seconds, and reuses one even if the server has sent
      stray bytes after a body.
    - aiohttp looks up names in the loop's default executor, unless `aiodns` is installed.
    - In a body that has no length and is not chunked, aiohttp takes a reset for the end. The error
      is then `truncated`.

    Args:
        auth: A `requests` auth or an `aiohttp.BasicAuth`. It is called on the event loop.
        session: Your own `aiohttp.ClientSession`, with its proxy, certificates and limit on
            connections. It is not closed.
    """

    @advising("Timeouts are connect_timeout, idle_timeout and total_timeout; see help(Client)")
    def __init__(
        self,
        provider: str,
        *,
        model: str | None = None,
        bus: Bus | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        format: str | None = None,
        headers: Mapping[str, str] | None = None,
        auth: Any = None,
        session: "aiohttp.ClientSession | None" = None,
        policy: Policy = Policy.DEFAULT,
        max_retries: int = 2,
        connect_timeout: float | None = 10,
        idle_timeout: float | None = 300,
        total_timeout: float | None = None,
    ) -> None:
        # Imported here so that only its users need aiohttp.
        from llmevents.client.http.async_transport import AsyncTransport

        super().__init__(
            provider,
            model,
            bus,
            base_url,
            api_key,
            format,
            headers,
            policy,
            Limits(max_retries, connect_timeout, idle_timeout, total_timeout),
            has_auth=bool(auth or getattr(session, "auth", None)),
            needs_no_key="Authorization" in getattr(session, "headers", ()),
        )
        self._transport = AsyncTransport(
            self._endpoint.base_url, session, auth or self._endpoint.auth
        )

    async def chat(self, messages: dicts.Messages, **options: Unpack[ChatOptions]) -> Message:
        """Make the non-streaming call: short for `await stream(..., buffered=True)`."""
        return await self.stream(messages, buffered=True, **options)

    async def aclose(self, timeout: float = 5) -> None:
        """As `Client.close`, without blocking the loop. It also waits for `async def` handlers."""
        drivers, queues = self._begin_closing(timeout)
        try:
            self._log_late(await stop_and_await(drivers, timeout, queues), timeout)
        finally:
            await self._transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __enter__(self) -> NoReturn:
        raise TypeError("use `async with AsyncClient(...)`. Outside an event loop, use Client")

    def __exit__(self, *exc_info: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    def _source_for(self, prepared: Prepared) -> Call:
        from llmevents.client.http.async_transport import AsyncCallSource

        return AsyncCallSource(self._transport, prepared)
