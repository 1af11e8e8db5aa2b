"""All that `Client` and `AsyncClient` share, which is everything but the I/O."""

import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import attrs

from llmevents.bus.bus import Bus, queues_of
from llmevents.bus.queues import EventQueue
from llmevents.client import inputs
from llmevents.client.call import Call, Limits, Prepared
from llmevents.client.endpoint import resolve
from llmevents.client.hosts import azure_deployment
from llmevents.client.keywords import advising
from llmevents.client.providers import provider_named
from llmevents.client.wire import Body, format_for, give_warning, target_for
from llmevents.delivery import ThreadDelivery
from llmevents.formats import dicts
from llmevents.formats.registry import check_sent_format, encoder_for
from llmevents.runtime.current import GivenParent
from llmevents.runtime.driver import Driver
from llmevents.runtime.stream import Stream, driver_of
from llmevents.system.process import check_for_fork, new_lock
from llmevents.values.errors import ConfigError, check_count, check_seconds, check_type
from llmevents.values.jsonvalue import plain_copy
from llmevents.values.output import schema_of
from llmevents.values.policy import Policy
from llmevents.values.request import Request

_log = logging.getLogger("llmevents")


class ChatOptions(TypedDict, total=False):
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


class BaseClient(ABC):
    """The arguments are those of `Client`, but for the last two.

    Args:
        has_auth: The caller gives an auth, so no key is looked for.
        needs_no_key: The caller's session may add credentials of its own.
    """

    def __init__(
        self,
        provider: str,
        model: str | None,
        bus: Bus | None,
        base_url: str | None,
        api_key: str | None,
        format: str | None,
        headers: Mapping[str, str] | None,
        policy: Policy,
        limits: Limits,
        *,
        has_auth: bool,
        needs_no_key: bool,
    ) -> None:
        check_type("bus", bus, Bus | None, "a Bus, such as client.bus")
        check_type("policy", policy, Policy, "a Policy, such as Policy.STRICT")
        row = provider_named(provider)
        self._has_own_format = format is not None
        format = check_sent_format(format or row.format)
        check_count("max_retries", limits.max_retries, least=0)
        if needs_no_key:
            row = attrs.evolve(row, needs_key=False)
        self._endpoint = resolve(provider, row, format, base_url, api_key, headers or {}, has_auth)
        for name in ("total_timeout", "connect_timeout", "idle_timeout"):
            inputs.check_timeout(name, getattr(limits, name))
        self._model = model
        self._policy = policy
        self._limits = limits
        self._lock = new_lock()
        self._drivers: weakref.WeakSet[Driver] = weakref.WeakSet()
        self._closed = False
        self._bus = bus or Bus()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._endpoint.provider!r}, model={self._model!r})"

    @property
    def bus(self) -> Bus:
        """The bus on which every call is published."""
        return self._bus

    @property
    def model(self) -> str | None:
        """The model of a call that names none."""
        return self._model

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
            tools: `Tool`s, OpenAI-style dicts or MCP tools. Other dicts are sent as they are.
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
        inputs.check(request, self._endpoint.format)
        endpoint = self._endpoint.with_headers(headers or {})
        target = target_for(endpoint.provider, endpoint.format, model)
        format = format_for(request, target, may_change=not self._has_own_format)
        if format != target.format:
            endpoint, target = (
                attrs.evolve(endpoint, format=format),
                attrs.evolve(target, format=format),
            )
            if endpoint.provider == "azure":  # The Responses API has the deployment in its body.
                url, deployment = azure_deployment(endpoint.base_url)
                endpoint = attrs.evolve(endpoint, base_url=url)
                if deployment and deployment != model:
                    request = attrs.evolve(
                        request, extra_body={"model": deployment} | request.extra_body
                    )
        limits = self._limits
        if inputs.check_timeout("total_timeout", total_timeout):
            limits = attrs.evolve(limits, total_timeout=total_timeout)
        prepared = Prepared(
            endpoint.masker.request(request),
            endpoint.url(encoder_for(endpoint.format).path(request, target), model),
            endpoint.headers,
            Body(request, target),
            limits,
            endpoint.masker,
        )
        give_warning(target, 2 + request.buffered)  # `advising` and `chat` are each one call more.
        stream = Stream(
            self._source_for(prepared),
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
                raise ConfigError(f"this {type(self).__name__} is closed: make a new one")
            self._drivers.add(driver_of(stream))
        return stream

    @abstractmethod
    def _source_for(self, prepared: Prepared) -> Call: ...

    def _begin_closing(self, timeout: float) -> tuple[list[Driver], list[EventQueue]]:
        """Refuse new calls. Returns the streams to end, and further queues to wait for."""
        check_seconds("timeout", timeout, least=0)
        check_for_fork()
        with self._lock:
            self._closed = True
            drivers = list(self._drivers)
        # Worker threads may still have events of streams that have already ended.
        return drivers, [q for q in queues_of(self._bus) if isinstance(q.delivery, ThreadDelivery)]

    def _log_late(self, late: int, timeout: float) -> None:
        if late:
            _log.warning("%d stream(s) had not ended %g s after Client.close()", late, timeout)
