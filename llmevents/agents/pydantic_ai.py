"""The adapter for pydantic-ai. A wrapper gives each of the agent's runs one more capability."""

from collections.abc import AsyncIterable, Iterator
from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    ToolFailed,
    ToolReturn,
)
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability, ReinjectSystemPrompt
from pydantic_ai.messages import (
    BinaryContent,
    DocumentUrl,
    ImageUrl,
    ModelRequest,
    ModelResponse,
    RetryPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from llmevents import ConfigError, File, Image, Message, Text, ToolCall, ToolResult, current_run
from llmevents.agents.tools import (
    HAS_A_HISTORY,
    DeniedError,
    Job,
    ToolRunner,
    call_of,
    raise_if_stopped,
    report_unrun,
)

KINDS = AbstractAgent


def observe(agent: AbstractAgent[Any, Any], runner: ToolRunner) -> AbstractAgent[Any, Any]:
    if isinstance(agent, _Observed):
        return _Observed(agent.wrapped, runner | agent.runner)
    return _Observed(agent, runner)


def check(agent: Any, options: dict[str, Any]) -> None:
    if "message_history" in options:
        raise ConfigError(HAS_A_HISTORY.format("message_history="))


async def take_turn(agent: Any, messages: list[Any], options: dict[str, Any]) -> Any:
    async def read_all(context: object, events: AsyncIterable[object]) -> None:
        """The agent streams only if something reads its events."""
        async for _ in events:
            pass

    # An agent that is given a history leaves out its system prompt, unless it is told otherwise.
    capabilities = [*options.get("capabilities", ()), ReinjectSystemPrompt()]
    options = {"event_stream_handler": read_all} | options | {"capabilities": capabilities}
    result = await agent.run(message_history=messages, **options)
    return None if isinstance(result.output, DeferredToolRequests) else result.all_messages()


def convert(history: list[Message]) -> Iterator[ModelRequest | ModelResponse]:
    for message in history:
        if message.role == "assistant":
            calls = [
                ToolCallPart(call.name, call.arguments, call.id) for call in message.tool_calls
            ]
            if parts := [*[TextPart(message.text)] * bool(message.text), *calls]:
                yield ModelResponse(parts)
        elif message.role == "user":
            yield ModelRequest([UserPromptPart(list(map(_content_of, message.parts)))])
        elif results := [part for part in message.parts if isinstance(part, ToolResult)]:
            yield ModelRequest(list(map(_return_of, results)))


def _return_of(result: ToolResult) -> ToolReturnPart:
    content = list(map(_content_of, result.content))
    value = content[0] if len(content) == 1 else content
    return ToolReturnPart(result.name, value, result.call_id)


def _content_of(part: object) -> Any:
    match part:
        case Text():
            return part.text
        case Image(data=bytes()) | File(data=bytes()):
            return BinaryContent(part.data, media_type=part.media_type)
        case Image(url=str()):
            return ImageUrl(part.url, media_type=part.media_type)
        case File(url=str()):
            return DocumentUrl(part.url, media_type=part.media_type)
    raise ConfigError("a pydantic-ai agent takes text, and images and files as bytes or by URL")


class _Observed(WrapperAgent[Any, Any]):
    def __init__(self, wrapped: AbstractAgent[Any, Any], runner: ToolRunner) -> None:
        super().__init__(wrapped)
        self.runner, self._capability = runner, _Capability(runner)

    def __getattr__(self, name: str) -> Any:
        """A wrapper lacks the decorators of `Agent`, such as `tool`."""
        return getattr(vars(self).get("wrapped"), name)

    def iter(self, *args: Any, capabilities: Any = None, **options: Any) -> Any:
        """Every way to run an agent comes through here."""
        return self.wrapped.iter(
            *args, capabilities=[*(capabilities or ()), self._capability], **options
        )


class _Capability(AbstractCapability[Any]):
    def __init__(self, runner: ToolRunner) -> None:
        super().__init__()
        self._runner = runner

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        tool: Any = ((ctx.tool_manager and ctx.tool_manager.tools) or {}).get(call.tool_name)
        while hasattr(tool, "source_tool"):  # A toolset that combines others wraps their tools.
            tool = tool.source_tool
        job = Job(
            _call_of(call),
            lambda: handler(args),
            lambda result: (
                "ok",
                result.return_value if isinstance(result, ToolReturn) else result,
            ),
            pauses=(ApprovalRequired, CallDeferred),
            is_on_thread=not getattr(tool, "is_async", True),
        )
        try:
            return await self._runner.arun(job)
        except DeniedError as denial:
            raise ToolFailed(str(denial)) from None

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: Any, output: Any, handler: Any
    ) -> Any:
        """An `output_type` is a tool too, and no later request shows its result."""
        if (call := output_context.tool_call) is None or ctx.partial_output:
            raise_if_stopped()
            if call and current_run() and self._runner.needs_approval(_call_of(call)):
                # A partial output is then passed over.
                raise ModelRetry("It needs approval first.")
            return await handler(output)
        try:
            return await self._runner.arun(Job(_call_of(call), lambda: handler(output)))
        except DeniedError as denial:
            raise ModelRetry(str(denial)) from None

    async def before_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        """Report the calls that had bad arguments, or that the application has denied."""
        raise_if_stopped()
        messages = request_context.messages
        reply = next((m for m in reversed(messages) if isinstance(m, ModelResponse)), None)
        calls = {call.tool_call_id: call for call in (reply.tool_calls if reply else ())}
        for part in messages[-1].parts:
            if (call := calls.get(getattr(part, "tool_call_id", None))) is None:
                continue
            if isinstance(part, RetryPromptPart):
                report_unrun(_call_of(call), "error", part.model_response())
            elif part.outcome in ("denied", "failed", "retried"):
                is_denied = part.outcome == "denied"
                report_unrun(_call_of(call), "denied" if is_denied else "error", part.content)
        return request_context


def _call_of(part: ToolCallPart) -> ToolCall:
    return call_of(part.tool_call_id, part.tool_name, part.args)
