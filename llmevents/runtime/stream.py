"""`Stream`, which users hold. Its work is done by a `Driver`."""

from collections.abc import (
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from typing import Any, Self, TypeVar

from llmevents.bus.bus import Bus, open_channel
from llmevents.bus.pipeline import Stage
from llmevents.bus.subscriber import Registrar, find_handlers
from llmevents.bus.subscription import Subscription, unsubscribe
from llmevents.bus.where import Where
from llmevents.delivery import Delivery
from llmevents.engine.engine import Engine
from llmevents.runtime.current import (
    GivenParent,
    adoption_lock,
    inherited_metadata,
    parent_for,
)
from llmevents.runtime.driver import Driver
from llmevents.runtime.foreign import as_source
from llmevents.runtime.text import TextDeltas
from llmevents.values.errors import ConfigTypeError, check_type
from llmevents.values.events import Event
from llmevents.values.message import Message
from llmevents.values.policy import Policy
from llmevents.values.request import Request

_R = TypeVar("_R")


def driver_of(stream: "Stream") -> Driver:
    """Return a stream's driver. It is a function, not a method, as drivers are not public."""
    return stream._driver  # noqa: SLF001


class Stream(Registrar):
    """Reads one response and publishes its events. It does nothing until driven, and runs once.

    Drive it with `run()`, `start()`, `for`, `async for` or `await`. The source is closed at
    the end.

    Args:
        source: Bytes, a `Path`, a binary file, a `requests.Response`, or a sync or async iterable
            of bytes or of the chunks that an official SDK has decoded. Also an SDK's whole reply,
            as its object or a dict, or the context manager that its `stream()` returns.
        format: The wire format, or `None` to tell it from the first frames.
        bus: Where to publish. By default, the parent's bus.
        policy: How strictly to read.
        stream_id: The id on every event. By default, a new random one.
        metadata: Your own JSON tags, repeated on `message_start` and `message_end`.
        provider: Reported on `message_start`, and marks whose signatures the reply holds.
        model: Reported on `message_start`.
        raw_frames: Publish a `raw_frame` event for each frame too.
        parent: A run, a tool run or `None`, in place of the block that the stream is made in.
        request: What you sent, reported on `message_start`. `from_wire` makes one from its JSON.
    """

    def __init__(
        self,
        source: object,
        format: str | None = None,
        *,
        bus: Bus | None = None,
        policy: Policy = Policy.DEFAULT,
        stream_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        provider: str | None = None,
        model: str | None = None,
        raw_frames: bool = False,
        parent: GivenParent = ...,
        request: Request | None = None,
    ) -> None:
        check_type("bus", bus, Bus | None, "a Bus, such as client.bus")
        if not isinstance(request, Request | None):
            raise ConfigTypeError("request= is a Request. For a body, pass from_wire(body, format)")
        opened = as_source(source)
        if request:
            opened.call_info.request = opened.call_info.masker.request(request)
            model = model or request.model or None
        with adoption_lock(wanted := parent_for(parent)):
            above = wanted and wanted.open_ancestor()
            self._engine = Engine(
                format,
                policy,
                stream_id,
                call=opened.call_info,
                provider=provider,
                model=model,
                metadata=inherited_metadata(above, metadata) if above else metadata,
                raw_frames=raw_frames,
                parent_id=above.channel.stream_id if above else None,
                parent_tool=above.tool if above else None,
            )
            bus = bus or (above.bus if above else Bus())
            self._channel = open_channel(bus, self.id, opened.call_info.masker)
            self._driver = Driver(opened, self._engine, self._channel)
            if above:
                self._driver.parent = above
                above.adopt(self._driver)
        if above:
            above.note_bus(bus)

    def __repr__(self) -> str:
        # A notebook keeps a cell's value, so there `Driver.__del__` does not get to warn.
        hint = ", not started: call run() or start()" if self._driver.is_unstarted else ""
        return f"<Stream {self.id}{hint}>"

    @property
    def id(self) -> str:
        """The `stream_id` of its events."""
        return self._engine.stream_id

    @property
    def message(self) -> Message:
        """What has been published so far. Its `stop_reason` is `None` until the end."""
        end = self._channel.end
        return self._engine.with_keys(end.message) if end else self._engine.message()

    def subscribe(
        self,
        subscriber: object,
        *,
        via: Delivery | None = None,
        critical: bool | None = None,
        where: Where = None,
        through: Iterable[Stage] = (),
    ) -> Subscription:
        """As `Bus.subscribe`, for this stream alone. The subscriber is let go at its end."""
        handlers = find_handlers(subscriber)
        return self._channel.subscribe(subscriber, handlers, via, critical, where, through)

    def off(self, subscriber: object) -> None:
        """Undo every `on_<type>` and `subscribe` of this function or object on this stream."""
        unsubscribe(self._channel.registrations, subscriber)

    def run(self) -> Message:
        """Drive the stream in this thread. A cancelled one returns its partial message.

        Raises:
            StreamError: It failed. `message_end` has been published.
        """
        return self._driver.run()

    def start(self) -> Self:
        """Drive the stream in a background thread. If the program exits first, it is cancelled."""
        self._driver.start(self)
        return self

    def result(self, timeout: float | None = None) -> Message:
        """Wait for the end, then return or raise as `run` does. Starts the stream if need be.

        Raises:
            TimeoutError: It is still running. It has not been cancelled.
        """
        return self._driver.wait(timeout, self)

    def cancel(self) -> None:
        """Stop the stream. Safe from any thread or handler, at any time; it never blocks.

        It takes effect after the events of the current frame. If `message_end` is ready but has not
        been published, a cancelled ending replaces it. A client's stream is woken whether it is
        connecting, waiting for headers, reading or waiting to retry. Where the system cannot wake a
        read, as on Windows, that takes up to a quarter of a second.
        """
        self._driver.cancel()

    def text_deltas(self) -> TextDeltas:
        """The text alone, as an iterable and async iterable. Closing that cancels the stream."""
        return TextDeltas(self._driver, self)

    def __iter__(self) -> Iterator[Event]:
        return self._driver.iterate(self)

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._driver.aiterate(self)

    def __await__(self) -> Generator[Any, None, Message]:
        return self._driver.arun(self).__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Cancel the stream if it is unfinished, and wait for its `message_end`."""
        self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        await self._driver.aclose(briefly=kind is not None and not issubclass(kind, Exception))

    def _on(self, name: str, handler: Callable[[Any], _R]) -> Callable[[Any], _R]:
        """Every `on_<type>` method of `Registrar` comes here."""
        self._channel.subscribe(handler, [(name, handler)])
        return handler
