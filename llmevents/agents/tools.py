"""Runs one of a framework's tools as a tool run. It is all that the adapters have in common.

An adapter describes one execution as a `Job`. `ToolRunner` asks for approval, executes it, and
settles the tool run with what really happened. The framework then gets the tool's own result or
exception, or else `DeniedError` or `Stopped`.
"""

import asyncio
import contextlib
import inspect
import json
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal

import attrs

from llmevents import Message, Run, ToolCall, ToolRun, current_run, current_tool
from llmevents.helpers import ConfigTypeError, loads, plain_copy
from llmevents.subscribers.wording import result_text

# This has the names of the tools that need approval, or a function that says whether a call does.
Approve = Collection[str] | Callable[[ToolCall], bool]
Report = tuple[Literal["ok", "error", "paused"], object]

STOPPED = "The tool was stopped, and may not have finished."
HAS_A_HISTORY = "a chat holds the history, so give it an agent with no {}"
_PAUSED = "The tool has paused. It runs again if the agent is resumed."
_STILL_AT_WORK = "The tool was told to stop, but was still at work. It may have finished."
_NOBODY_TO_ASK = "The run has ended, so the call could not be approved."
_THREAD_TIMEOUT = 0.25  # After a Stop, a tool on a thread has this long to return.
_ids_by_run: weakref.WeakKeyDictionary[Run, set[str]] = weakref.WeakKeyDictionary()


class DeniedError(Exception):
    """The tool was not allowed to run. The text is for the model."""


@attrs.frozen
class Job:
    """One execution of a tool.

    Attributes:
        call: What the model asked for.
        execute: Runs the tool. For `ToolRunner.arun`, it returns an awaitable.
        read: Turns what `execute` returned into `"ok"`, `"error"` or `"paused"`, and the content.
        pauses: The exceptions with which the framework suspends a tool, as for its own approval.
        returns: The exceptions that carry a tool's result.
        is_on_thread: Cancelling the await does not stop the tool.
    """

    call: ToolCall
    execute: Callable[[], Any]
    read: Callable[[Any], Report] = lambda result: ("ok", result)
    pauses: tuple[type[Exception], ...] = ()
    returns: tuple[type[Exception], ...] = ()
    is_on_thread: bool = False


@attrs.define
class _Attempt:
    """A tool run, and what its job has given."""

    tool: ToolRun
    job: Job
    has_returned: bool = False
    result: Any = None
    error: Exception | None = None

    @contextlib.contextmanager
    def executing(self) -> Iterator[None]:
        try:
            yield
        except self.job.pauses as pause:
            self.error = pause
            self.tool.give_up(_PAUSED)
        except self.job.returns as result:
            self.error = result
            self.tool.result(str(result))
        except Exception as error:
            self.error = error
            raise

    def returned(self, result: Any) -> None:
        self.has_returned, self.result = True, result
        kind, content = self.job.read(result)
        if self.tool.cancelled:  # A tool that heeds a Stop returns too, with half of its work done.
            self.tool.give_up(f"{STOPPED} It returned: {content}")
        elif kind == "paused":
            self.tool.give_up(_PAUSED)
        else:
            _settle(self.tool.result if kind == "ok" else self.tool.fail, content)

    def outcome(self, run: Run) -> Any:
        run.raise_if_cancelled()
        if self.error:
            raise self.error
        if not self.has_returned:
            raise DeniedError("".join(map(result_text, self.tool.message.parts)))  # type: ignore[arg-type]
        return self.result


class ToolRunner:
    """Runs jobs as tool runs of the current run. It keeps nothing of any run.

    Args:
        rules: Each is as `approve=`. A call needs approval if any of them says so.
    """

    def __init__(self, *rules: Approve) -> None:
        self.rules = tuple(dict.fromkeys(filter(None, map(_checked, rules))))

    def __or__(self, other: "ToolRunner") -> "ToolRunner":
        return ToolRunner(*self.rules, *other.rules)

    def needs_approval(self, call: ToolCall) -> bool:
        """Whether any rule holds this call back."""
        return any(rule(call) if callable(rule) else call.name in rule for rule in self.rules)

    def run(self, job: Job) -> Any:
        """Return or raise what the job does. It raises `DeniedError` or `Stopped` in its place."""
        if (run := self._run_for(job.call)) is None:
            return job.execute()
        with _around(run) as holder, holder.tool(job.call, catch=Exception) as tool:
            attempt = _Attempt(tool, job)
            with attempt.executing():
                if not self.needs_approval(job.call) or tool.ask().wait():
                    tool.raise_if_cancelled()
                    attempt.returned(job.execute())
        return attempt.outcome(run)

    async def arun(self, job: Job) -> Any:
        """As `run`, for a job whose `execute` returns an awaitable."""
        if (run := self._run_for(job.call)) is None:
            return await job.execute()
        return (await self._attempt(run, job)).outcome(run)

    async def answer(self, run: Run, job: Job) -> Message:
        """As `arun`, for a loop of your own: it returns the tool's message, however that ended."""
        return (await self._attempt(run, job)).tool.message

    async def _attempt(self, run: Run, job: Job) -> _Attempt:
        async with _around(run) as holder, holder.tool(job.call, catch=Exception) as tool:
            attempt = _Attempt(tool, job)
            with attempt.executing():
                if not self.needs_approval(job.call) or await tool.ask():
                    tool.raise_if_cancelled()
                    work = _wait_for_thread(job, tool) if job.is_on_thread else job.execute()
                    attempt.returned(await work)
        return attempt

    def _run_for(self, call: ToolCall) -> Run | None:
        raise_if_stopped()
        if (run := current_run()) and run.has_ended:  # This task has outlived its run.
            if self.needs_approval(call):
                raise DeniedError(_NOBODY_TO_ASK)
            return None
        if run:
            _ids_by_run.setdefault(run, set()).add(call.id)
        return run


def _checked(rule: Approve) -> Approve:
    if inspect.iscoroutinefunction(rule):
        raise ConfigTypeError("approve= says which calls need approval, so it is not async")
    if callable(rule):
        return rule
    is_many = isinstance(rule, Iterable) and not isinstance(rule, str)
    names = list(rule) if is_many else []
    if not (is_many and all(isinstance(name, str) for name in names)):
        raise ConfigTypeError("approve= is a set of tools' names, or a function of the call")
    return frozenset(names)


def call_of(id: str, name: str, arguments: object) -> ToolCall:
    """Arguments that are no JSON object are kept as text, since the framework may yet take them."""
    text = (
        arguments
        if isinstance(arguments, str)
        else json.dumps(arguments or {}, default=str, ensure_ascii=False)
    )
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := loads(text or "{}"), dict):
            return ToolCall(id, name, plain_copy("arguments", parsed), raw_arguments=text)
    return ToolCall(id, name, kind="custom", raw_arguments=text)


def raise_if_stopped() -> None:
    if run := current_run():
        run.raise_if_cancelled()


def report_unrun(call: ToolCall, outcome: Literal["ok", "error", "denied"], text: object) -> None:
    """Publish a result that the framework gave without running a tool, unless a tool did run."""
    raise_if_stopped()
    run = current_run()
    if run and not run.has_ended and call.id not in (ids := _ids_by_run.setdefault(run, set())):
        ids.add(call.id)
        with _around(run) as holder, holder.tool(call) as tool:
            _settle({"ok": tool.result, "error": tool.fail, "denied": tool.deny}[outcome], text)


def _around(run: Run) -> Run | contextlib.nullcontext[Run]:
    """The run to hold a tool. A sub-agent's needs one of its own, to be under the outer tool."""
    outer = current_tool()
    return Run(outer.call.name) if outer and outer.run is run else contextlib.nullcontext(run)


def _settle(settle: Callable[[object], None], content: object) -> None:
    try:
        settle(content)
    except (TypeError, ValueError):  # Frameworks take results that have no JSON form.
        settle(str(content))


async def _wait_for_thread(job: Job, tool: ToolRun) -> Any:
    work = asyncio.ensure_future(job.execute())
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        try:
            await asyncio.wait([work], timeout=_THREAD_TIMEOUT if tool.cancelled else 0)
        finally:
            if work.cancel():
                tool.give_up(_STILL_AT_WORK, may_go_on=True)
            elif not work.cancelled() and work.exception() is None:
                tool.give_up(f"{STOPPED} It returned: {job.read(work.result())[1]}")
        raise
