"""The client on requests, for threads."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

from llmevents.bus.bus import Bus
from llmevents.client.base import BaseClient, ChatOptions
from llmevents.client.call import Call, Limits, Prepared
from llmevents.client.keywords import advising
from llmevents.formats import dicts
from llmevents.runtime.scope import stop_and_wait
from llmevents.values.errors import ConfigTypeError, check_count
from llmevents.values.message import Message
from llmevents.values.policy import Policy

if TYPE_CHECKING:
    import requests


class Client(BaseClient):
    """Calls one provider, and publishes every reply on `bus`. Threads and forks may share it.

    A call that is started or awaited takes one thread and one file descriptor, and a second thread
    during a name lookup. It keeps a second thread until the headers arrive if it has `session=` or
    `auth=`, is on Windows, or is on the main thread of a program that handles signals, as one does
    inside `asyncio.run`.

    A connection is reused only if a final response has been read to its end. So the body is read
    for up to 0.1 s after the end marker, but `message_end` does not wait for that. A stream that is
    discarded without being driven gives a `RuntimeWarning`.

    Args:
        provider: A name from the provider table, such as `"anthropic"` or `"openai-compatible"`.
        model: The model for calls that name none.
        bus: Where to publish. By default, a new one.
        base_url: As in the provider's own SDK.
        api_key: By default, from the provider's environment variable.
        format: The wire format, for a server that speaks several.
        headers: Added to every request, and replacing ours.
        auth: A `requests` auth, in place of a key.
        session: Your own `requests.Session`, for proxies or certificates. It is not closed.
        policy: How strictly replies are read.
        max_retries: Further attempts after a temporary failure, before the first block only.
        connect_timeout: Seconds to connect, for each attempt.
        idle_timeout: Seconds that the server may be silent.
        total_timeout: Seconds for a whole call, retries included.
        pool_size: Connections kept for reuse. It does not limit concurrent streams.

    Raises:
        ConfigError: The provider is unknown, or its key or address is missing or unusable.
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
        session: "requests.Session | None" = None,
        policy: Policy = Policy.DEFAULT,
        max_retries: int = 2,
        connect_timeout: float | None = 10,
        idle_timeout: float | None = 300,
        total_timeout: float | None = None,
        pool_size: int = 100,
    ) -> None:
        # Imported here so that programs which only parse never pay for `requests`.
        from llmevents.client.http.transport import Transport, new_session, overrides_request

        if session and not hasattr(session, "adapters"):  # A proxy for a session is accepted too.
            raise ConfigTypeError(f"session= is a requests.Session, not {type(session).__name__}")
        check_count("pool_size", pool_size)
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
            has_auth=bool(auth or (session and session.auth)),
            needs_no_key=overrides_request(session),
        )
        self._owns_session = session is None
        auth = auth or self._endpoint.auth
        is_plain = session is None and auth is None
        self._transport = Transport(session or new_session(pool_size), auth, is_plain)

    def chat(self, messages: dicts.Messages, **options: Unpack[ChatOptions]) -> Message:
        """Make the non-streaming call: short for `stream(..., buffered=True).run()`."""
        return self.stream(messages, buffered=True, **options).run()

    def close(self, timeout: float = 5) -> None:
        """Cancel this client's unfinished streams, wait for their ends, and close its connections.

        When it returns, subscribers have had each stream's `message_end`, so an audit log can be
        closed next. A handler may call it: the streams on its thread then end after it has
        returned.

        If the calling thread drives a stream, on an event loop or in a `for` loop, this publishes
        that stream's ending at once. The loop still receives it, and async handlers run afterwards.
        If another thread is stuck in the body of such a `for` loop, this does so after half of
        `timeout`.

        Args:
            timeout: The most seconds to wait, should a subscriber be stuck. That is logged.
        """
        drivers, queues = self._begin_closing(timeout)
        self._log_late(stop_and_wait(drivers, timeout, queues), timeout)
        if self._owns_session:
            self._transport.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _source_for(self, prepared: Prepared) -> Call:
        from llmevents.client.http.transport import CallSource

        return CallSource(self._transport, prepared)
