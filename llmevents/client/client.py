"""The client that users hold."""

import logging
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import attrs

from llmevents.bus.bus import Bus, queues_of
from llmevents.client import dicts, inputs
from llmevents.client.endpoint import resolve
from llmevents.client.keywords import advising
from llmevents.client.providers import provider_named
from llmevents.client.wire import Body, give_warning, target_for
from llmevents.delivery import ThreadDelivery
from llmevents.errors import ConfigError, check_seconds
from llmevents.formats.registry import check_format, encoder_for
from llmevents.jsonvalue import plain_copy
from llmevents.message import Message
from llmevents.output import schema_of
from llmevents.policy import Policy
from llmevents.process import check_for_fork, new_lock
from llmevents.request import Request
from llmevents.stream.parents import GivenParent
from llmevents.stream.shutdown import cancel_and_wait
from llmevents.stream.stream import Driver, Stream, driver_of

if TYPE_CHECKING:
    import requests

_log = logging.getLogger("llmevents")


class _ChatOptions(TypedDict, total=False):
    model: str | None
    system: str | None
    tools: dicts.Tools | None
    tool_choice: str | Mapping[str, Any] | None
    max_tokens: int | None
    temperature: float | None
    thinking: bool | int | str | None
    output: Any
    stop: str | Iterable[str] | None
    cache: bool
    headers: Mapping[str, str] | None
    extra_body: Mapping[str, Any] | None
    metadata: Mapping[str, Any] | None
    stream_id: str | None
    total_timeout: float | None
    raw_frames: bool
    parent: GivenParent


class Client:
    """Calls one provider, and publishes every reply on `bus`. Threads and forks may share it.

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
        from llmevents.client.connections import prepare_adapters
        from llmevents.client.transport import Transport, new_session, overrides_request

        row = provider_named(provider)
        format = check_format(format or row.format)
        if type(max_retries) is not int or max_retries < 0:
            raise ConfigError(f"max_retries must be 0 or more, not {max_retries!r}")
        if type(pool_size) is not int or pool_size < 1:
            raise ConfigError(f"pool_size must be 1 or more, not {pool_size!r}")
        if overrides_request(session):
            row = attrs.evolve(row, needs_key=False)
        has_auth = bool(auth or (session and session.auth))
        self._endpoint = resolve(provider, row, format, base_url, api_key, headers or {}, has_auth)
        self._model = model
        self._policy = policy
        self._total_timeout = inputs.check_timeout("total_timeout", total_timeout)
        self._owns_session = session is None
        self._transport = Transport(
            connect_timeout=inputs.check_timeout("connect_timeout", connect_timeout),
            idle_timeout=inputs.check_timeout("idle_timeout", idle_timeout),
            session=session or new_session(pool_size),
            auth=auth or self._endpoint.auth,
            max_retries=max_retries,
        )
        prepare_adapters(*self._transport.session.adapters.values())  # In time for a fork.
        self._lock = new_lock()
        self._drivers: weakref.WeakSet[Driver] = weakref.WeakSet()
        self._closed = False
        self._bus = bus or Bus()

    def __repr__(self) -> str:
        return f"Client({self._endpoint.provider!r}, model={self._model!r})"

    @property
    def bus(self) -> Bus:
        """The bus that hears every call."""
        return self._bus

    @advising('A provider\'s own field goes in extra_body={"{}": ...}')
    def stream(
        self,
        messages: dicts.Messages,
        *,
        model: str | None = None,
        system: str | None = None,
        tools: dicts.Tools | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        thinking: bool | int | str | None = None,
        output: Any = None,
        stop: str | Iterable[str] | None = None,
        cache: bool = False,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        stream_id: str | None = None,
        total_timeout: float | None = None,
        raw_frames: bool = False,
        buffered: bool = False,
        parent: GivenParent = ...,
    ) -> Stream:
        """Prepare a call. Nothing is sent until the stream is driven.

        Args:
            messages: A string, or a list of `Message`s or OpenAI-style dicts.
            model: In place of the client's.
            system: The system prompt.
            tools: `Tool`s or OpenAI-style dicts. Other dicts are sent as they are.
            tool_choice: `"auto"`, `"none"`, `"required"` or the name of a tool.
            max_tokens: The most tokens to generate.
            temperature: The sampling temperature.
            thinking: On or off, an effort such as `"high"`, or a token budget. It becomes the
                nearest setting that the model takes.
            output: A JSON Schema, or a dataclass, attrs, `TypedDict` or pydantic type, that the
                answer must fit. `Message.parse` gives the value.
            stop: Text at which the model stops, or a list of such.
            cache: Mark the prompt for caching, where the provider must be asked for that.
            headers: For this call, on top of the client's.
            extra_body: Laid over the request's JSON. `None` removes a field.
            metadata: Your own JSON tags for subscribers. They are not sent.
            stream_id: The id on every event.
            total_timeout: In place of the client's.
            raw_frames: Publish a `raw_frame` event for each frame too.
            buffered: Make the non-streaming call. Each block then has one delta.
            parent: A run, a tool run or `None`, in place of the block that the call is made in.

        Raises:
            ConfigError: A mistake that can be seen before sending.
        """
        from llmevents.client.transport import CallSource

        model = model or self._model
        if not model or not isinstance(model, str):
            raise ConfigError("no model is set: pass model= to Client(...) or to this call")
        request = Request(
            model=model,
            messages=dicts.read_messages(messages),
            system=system,
            tools=dicts.read_tools(tools),
            tool_choice=dicts.read_tool_choice(tool_choice),
            max_tokens=max_tokens,
            temperature=temperature,
            thinking=thinking,
            extra_body=plain_copy("extra_body", extra_body),
            buffered=buffered,
            output=None if output is None else schema_of(output),
            stop=inputs.read_stop(stop),
            cache=cache,
        )
        inputs.check(request)
        endpoint = self._endpoint.with_headers(headers or {})
        target = target_for(endpoint.provider, endpoint.format, model)
        source = CallSource(
            self._transport,
            endpoint.masker.request(request),
            endpoint.url(encoder_for(endpoint.format).path(request, target), model),
            endpoint.headers,
            Body(request, target),
            inputs.check_timeout("total_timeout", total_timeout) or self._total_timeout,
            endpoint.masker,
        )
        give_warning(target)
        stream = Stream(
            source,
            endpoint.format,
            bus=self._bus,
            policy=self._policy,
            stream_id=stream_id,
            metadata=metadata,
            provider=endpoint.provider,
            model=model,
            raw_frames=raw_frames,
            parent=parent,
        )
        with self._lock:
            if self._closed:
                stream.cancel()
                raise ConfigError("this Client is closed: make a new one")
            self._drivers.add(driver_of(stream))
        return stream

    def chat(self, messages: dicts.Messages, **options: Unpack[_ChatOptions]) -> Message:
        """Make the non-streaming call: short for `stream(..., buffered=True).run()`."""
        return self.stream(messages, buffered=True, **options).run()

    def close(self, timeout: float = 5) -> None:
        """Cancel this client's unfinished streams, wait for their ends, and close its connections.

        When it returns, subscribers have had each stream's `message_end`, so an audit log can be
        closed next. A handler may call it: its own stream then ends after the handler has returned.

        Args:
            timeout: The most seconds to wait, should a subscriber be stuck. That is logged.
        """
        check_seconds("timeout", timeout, least=0)
        check_for_fork()
        with self._lock:
            self._closed = True
            drivers = list(self._drivers)
        # Worker threads may still have events of streams that have already ended.
        workers = [q for q in queues_of(self._bus) if isinstance(q.delivery, ThreadDelivery)]
        if late := cancel_and_wait(drivers, timeout, workers):
            _log.warning("%d stream(s) had not ended %g s after Client.close()", late, timeout)
        if self._owns_session:
            self._transport.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
