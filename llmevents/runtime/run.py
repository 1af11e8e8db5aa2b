"""`Run` and `ToolRun`, which users hold. Their work is done by their scopes."""

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self, TypeVar, cast

from llmevents.bus.bus import Bus, open_channel
from llmevents.bus.pipeline import Stage
from llmevents.bus.subscriber import Registrar, find_handlers
from llmevents.bus.subscription import Subscription, open_logs, unsubscribe
from llmevents.bus.where import Where
from llmevents.delivery import Delivery
from llmevents.engine.engine import new_stream_id
from llmevents.runtime.approval import PendingApproval
from llmevents.runtime.blocks import BlockScope, block_in_context
from llmevents.runtime.current import (
    GivenParent,
    HasChildren,
    inherited_metadata,
    parent_for,
)
from llmevents.runtime.run_scope import RunScope
from llmevents.runtime.scope import POLL_INTERVAL
from llmevents.runtime.sender import Sender
from llmevents.runtime.tool_scope import ToolScope
from llmevents.transcript.runs import DENIED
from llmevents.values import events as ev
from llmevents.values.errors import ConfigError, ConfigTypeError, check_seconds, check_type
from llmevents.values.jsonvalue import check_depth, fix_surrogates, plain_value
from llmevents.values.message import Message, ToolCall, ToolResult

_R = TypeVar("_R")
_F = TypeVar("_F", bound=Callable[[], object])
_H = TypeVar("_H", bound=HasChildren)
_Catch = type[Exception] | tuple[type[Exception], ...]


class _ContextManager(HasChildren):
    """The `with` and `async with` methods of `Run` and `ToolRun`.

    Each has its `try` at the top, so that Ctrl-C is unlikely to come before it.
    """

    @property
    def cancelled(self) -> bool:
        """Whether this run or tool run has been cancelled. Check it during long work."""
        return self._scope.cancelled.is_set

    def on_cancel(self, function: _F) -> _F:
        """Call `function()` once if this is cancelled, or at once if it has been.

        It is called on the thread that cancels, so it must not block. `process.kill` is typical.
        """
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise ConfigTypeError(f"on_cancel takes a plain function, not {function!r:.80}")
        self._scope.on_cancel(function)
        return function

    def raise_if_cancelled(self) -> None:
        """Raise `Stopped` if the run has been cancelled. Use it in another library's hooks."""
        if self._scope.is_in_cancelled_run:
            raise self._scope.stop_signal()

    def __enter__(self) -> Self:
        if self._scope.thread:
            raise RuntimeError(f"a {type(self).__name__} is entered once: make a new one")
        self._scope.handle = weakref.ref(self)
        try:
            self._scope.enter()
        except BaseException as error:
            self._scope.abort(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        try:
            self._scope.leave(error)
            while child_ended := self._scope.step():
                child_ended.wait(POLL_INTERVAL)
        except BaseException as interrupt:
            self._scope.abort(error or interrupt)
            raise
        return self._swallow_or_raise(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        try:
            from llmevents.runtime.on_loop import wait_for_backlog
            from llmevents.system.aio import wait_for_latch

            # A coroutine that is being closed must not await.
            may_await = not isinstance(error, GeneratorExit)
            self._scope.leave(error)
            while child_ended := self._scope.step(awaiting=may_await, force=not may_await):
                if may_await:
                    await wait_for_latch(child_ended, POLL_INTERVAL)
                else:
                    child_ended.wait(POLL_INTERVAL)
        except BaseException as interrupt:
            self._scope.abort(error or interrupt)
            raise
        if may_await and self._scope.backlog:
            briefly = not isinstance(error, Exception | None)
            await wait_for_backlog(self._scope.backlog, briefly=briefly)
        return self._swallow_or_raise(error)

    def _swallow_or_raise(self, error: BaseException | None) -> bool:
        """A handler's fatal error is raised, unless the block's own exception is on its way."""
        swallowed = error is not None and self._scope.swallows(error)
        fatal, self._scope.to_raise, self._scope.error = self._scope.to_raise, None, None
        if fatal and (error is None or swallowed or not isinstance(fatal, Exception)):
            raise fatal
        if error and swallowed:
            self._scope.raise_lost_cancel(error)
        return swallowed


class Run(_ContextManager, Registrar):
    """One turn of your own loop, as a `with` or `async with` block that publishes its events.

    The streams and runs that are made inside it are its children. Leaving the block, by any route,
    cancels those that are unfinished and waits for their ends, and then publishes `run_end`.

    - A stream that was made in it and never driven ends as `cancelled`. What a tool reports after
      it has been ended as `unknown` is dropped.
    - If a critical subscriber raises on `run_start` or `tool_run_start`, the block does not run,
      and the `with` statement raises that. On any other event, the run is stopped and ends as
      `error`, and the call that published the event raises, even in a tool run with `catch=`.
    - A call that is made by an `async def` handler, or by one with `via=`, has no parent. A handler
      may call `emit`, but cannot begin a tool run while it handles one of that run's own events.
    - On an event loop, `progress` and `emit` never wait for a subscriber that has fallen behind.
    - A generator shares its reader's context. So while one is paused inside a block, that block is
      also the parent of its reader's calls. Pass `parent=run` inside it, and `parent=None` outside.
    - Python can raise Ctrl-C's exception just as a block is being left, before any llmevents code
      runs. That block then ends with its parent, or at exit.
    - In a forked process, runs that were open before the fork publish nothing.

    Args:
        name: What the run is for, such as an agent's name.
        bus: Where to publish. By default, the parent's bus, or else a new one.
        metadata: Your own JSON tags, on top of the parent's. Its children inherit them.
        parent: A run, a tool run or `None`, in place of the block that this is made in.
        run_id: The `stream_id` on its events. By default, a new random one.
        prompt: What the user said. By default, a transcript takes that from the first request.
    """

    _scope: RunScope

    def __init__(
        self,
        name: str | None = None,
        *,
        bus: Bus | None = None,
        metadata: Mapping[str, Any] | None = None,
        parent: GivenParent = ...,
        run_id: str | None = None,
        prompt: str | Message | None = None,
    ) -> None:
        if not isinstance(name, str | None):
            hint = ". Pass the bus as bus=" if isinstance(name, Bus) else ""
            raise ConfigTypeError(f"a run's name is a string, not {type(name).__name__}{hint}")
        check_type("bus", bus, Bus | None, "a Bus, such as client.bus")
        check_type("prompt", prompt, str | Message | None, "a string or a Message")
        said = Message.user(prompt) if isinstance(prompt, str) else prompt
        above = parent_for(parent)
        was_given_bus = bool(bus or (above and above.was_given_bus))
        bus = bus or (above.bus if above else Bus())
        channel = open_channel(bus, new_stream_id(run_id, "run_id"))
        tags, name = inherited_metadata(above, metadata), name and fix_surrogates(name)
        self._scope = RunScope(bus, Sender(channel), tags, name, (said,) if said else ())
        self._scope.above, self._scope.was_given_bus = above, was_given_bus

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    @property
    def id(self) -> str:
        """The `stream_id` of its events, and the `parent_id` of its children."""
        return self._scope.channel.stream_id

    @property
    def bus(self) -> Bus:
        """The bus that its events are published on."""
        return self._scope.bus

    @property
    def has_begun(self) -> bool:
        """Whether its `with` block has been entered."""
        return self._scope.state != "new"

    @property
    def has_ended(self) -> bool:
        """Whether its `with` block has been left."""
        return self._scope.state in ("closing", "closed")

    def tool(self, call: ToolCall, *, catch: _Catch = ()) -> "ToolRun":
        """The block in which to run one call. Any thread or task may use it, and they may overlap.

        Args:
            call: One of a reply's `tool_calls`.
            catch: The exceptions that only make the result an error, and do not propagate.

        Raises:
            RunCancelled: The run has been cancelled, or has ended.
            ConfigError: The run has no `bus=`, and an audit log would miss the tool.
        """
        if not isinstance(call, ToolCall):
            raise ConfigTypeError("pass the ToolCall itself, from message.tool_calls")
        if not call.complete:
            raise ConfigError(
                f"the call of {call.name!r:.80} is not complete: run those in message.tool_calls"
            )
        check_depth("a tool call's arguments", call.arguments)
        kinds = catch if isinstance(catch, tuple) else (catch,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise ConfigTypeError(
                f"catch= is an exception class or a tuple of them, not {catch!r:.80}"
            )
        block = ToolScope(self._scope, call, kinds)
        block.check_run_is_open()
        if not self._scope.was_given_bus:
            self._check_who_would_miss_tools()
        return ToolRun(block)

    def _check_who_would_miss_tools(self) -> None:
        """A call goes to its client's bus, so a forgotten `bus=` matters only to the tools."""
        own = {id(each.owner) for each in self._scope.channel.audience()}
        buses = list(self._scope.buses_of_calls)
        of_calls = [each for bus in buses for each in open_channel(bus, "").audience()]
        critical = [each for each in of_calls if each.critical]
        advice = "this run has no bus=, so {} would miss its tools: pass Run(bus=client.bus)"
        for each in (*critical, *open_logs()):
            if id(each.owner) not in own and any(
                r.event_type == "tool_run_start" for r in each.receivers
            ):
                raise ConfigError(advice.format(type(each.owner).__name__))
        if of_calls and not own:
            warnings.warn(
                advice.format("the subscribers of its calls"), RuntimeWarning, stacklevel=3
            )

    def emit(self, name: str, data: object = None) -> None:
        """Publish a `custom` event with your own JSON, such as a plan or a status."""
        if not (isinstance(name, str) and name):
            raise ConfigTypeError(f"a custom event's name is a non-empty string, not {name!r:.80}")
        if self._scope.sender.fold.start is None or self._scope.state == "closed":
            raise RuntimeError("emit() works only inside the run's `with` block")
        event = partial(ev.Custom, name=fix_surrogates(name), data=plain_value("data", data))
        self._scope.publish(event, self._scope.cancelled)

    def give_up(self, reason: str) -> None:
        """Have the run end as `incomplete`, as when a loop has reached its limit of steps."""
        check_type("reason", reason, str, "a string")
        self._scope.why_incomplete = fix_surrogates(reason)

    def cancel(self) -> None:
        """Stop the run and all under it. Safe from any thread or handler; it never blocks."""
        self._scope.cancel()

    def subscribe(
        self,
        subscriber: object,
        *,
        via: Delivery | None = None,
        critical: bool | None = None,
        where: Where = None,
        through: Iterable[Stage] = (),
    ) -> Subscription:
        """As `Bus.subscribe`, for this run and all under it, on whichever bus."""
        handlers = find_handlers(subscriber)
        return self._scope.channel.subscribe(subscriber, handlers, via, critical, where, through)

    def off(self, subscriber: object) -> None:
        """Undo every `on_<type>` and `subscribe` of this function or object on this run."""
        unsubscribe(self._scope.channel.registrations, subscriber)

    def _on(self, name: str, handler: Callable[[Any], _R]) -> Callable[[Any], _R]:
        self._scope.channel.subscribe(handler, [(name, handler)])
        return handler


class ToolRun(_ContextManager):
    """The running of one call, as a `with` or `async with` block. `Run.tool` makes it.

    Settle it once, with `result`, `fail` or `deny`. A block that does not is `ok` with an empty
    result, or `cancelled` if it was cancelled. An exception ends it as `error`. If it is still at
    work when its run has to end, it is `unknown`.
    """

    _scope: ToolScope

    def __init__(self, block: ToolScope) -> None:
        self._scope = block
        self._interrupter: Any = None

    def __repr__(self) -> str:
        return f"<ToolRun of {self.call.name!r}>"

    @property
    def call(self) -> ToolCall:
        """The call that is being run."""
        return self._scope.call

    @property
    def run(self) -> Run:
        """The run that it is in."""
        return _handle_of(self._scope.run, Run)

    @property
    def message(self) -> Message:
        """The answer to the call, for the history. After the block there always is one."""
        if not (ending := self._scope.final or self._scope.settled):
            raise RuntimeError("the tool run has no result yet: read message after its block")
        return Message("tool", [ending[1]])

    def ask(self, reason: str | None = None, *, timeout: float | None = None) -> PendingApproval:
        """Publish `approval_start`. Run the tool only if `wait()` or `await` then gives true.

        Args:
            reason: Why approval is needed, for whoever decides.
            timeout: The seconds after which the call is denied. By default there is no limit.
        """
        check_type("reason", reason, str | None, "a string")
        seconds = None if timeout is None else check_seconds("timeout", timeout, least=0)
        self._check_unsettled()
        question = self._scope.ask(reason and fix_surrogates(reason), seconds)
        return PendingApproval(question, self._scope.conclude_approval)

    def progress(self, text: str) -> None:
        """Publish more of the tool's output, from any thread. After the block it is ignored."""
        if not isinstance(text, str):
            raise ConfigTypeError(f"progress is text, not {type(text).__name__}")
        if self._scope.tool is None:
            raise RuntimeError("progress() works only inside the tool run's `with` block")
        if text := fix_surrogates(text):
            self._scope.publish_output(text)

    def result(self, content: object) -> None:
        """Settle it as `ok`, or as `error` if it is an MCP result that says so.

        The content is what `Message.tool_result` takes.
        """
        self._settle("ok", content)

    def fail(self, content: object) -> None:
        """Settle it as `error`, with what the model is to be told."""
        self._settle("error", content)

    def deny(self, reason: object = DENIED) -> None:
        """Settle it as `denied`: the tool was not allowed to run, and the model is told why."""
        self._settle("denied", reason)

    def give_up(self, reason: object, *, may_go_on: bool = False) -> None:
        """Settle it as `cancelled`, or as `unknown` if its work may go on or have been done."""
        self._settle("unknown" if may_go_on else "cancelled", reason)

    async def __aenter__(self) -> Self:
        from llmevents.runtime.on_loop import Interrupter

        self._interrupter = Interrupter(lambda: not self._scope.is_abandoned)
        self.__enter__()
        self._scope.on_cancel(self._interrupter.request)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        """The `CancelledError` that a cancel caused ends this block, and goes no further."""
        is_ours = self._interrupter.finish(error)
        self._scope.goes_on = self._interrupter.left_a_thread
        return await super().__aexit__(kind, None if is_ours else error, traceback) or is_ours

    def _check_unsettled(self) -> None:
        if self._scope.is_asking:
            raise RuntimeError("the tool run has asked for approval: wait for that first")
        if self._scope.settled:
            raise RuntimeError(f"the tool run is already settled, as {self._scope.settled[0]!r}")
        # A cancelled block may have been ended from outside, and its code cannot know that.
        if self._scope.state != "open" and not self.cancelled:
            raise RuntimeError("a tool run is settled inside its `with` block")

    def _settle(self, outcome: ev.ToolOutcome, content: object) -> None:
        self._check_unsettled()
        (result,) = Message.tool_result(self.call, content, outcome != "ok").parts
        assert isinstance(result, ToolResult)
        self._scope.settled = "error" if outcome == "ok" and result.is_error else outcome, result


def current_run() -> Run | None:
    """The innermost run that this code is in. In a task that has outlived it, it may have ended."""
    block = block_in_context()
    if block and not block.is_in_cancelled_run:
        block = block.open_outer() or block
    if block is None:
        return None
    return _handle_of(block.run, Run)


def current_tool() -> ToolRun | None:
    """The innermost tool run that this code is in. A tool can use it for progress and for Stop."""
    block = block_in_context()
    while block and not isinstance(block, ToolScope):
        block = block.outer
    return _handle_of(block, ToolRun) if block else None


def _handle_of(scope: BlockScope, kind: type[_H]) -> _H:
    if (handle := scope.handle()) is None:  # The application has let go of its own.
        handle = kind.__new__(kind)
        handle._scope, scope.handle = scope, weakref.ref(handle)  # noqa: SLF001
    return cast(_H, handle)
