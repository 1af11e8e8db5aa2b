"""The adapter for pydantic-ai. A wrapper gives each of the agent's runs one more capability."""

from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    RunContext,
    ToolFailed,
    ToolReturn,
)
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelResponse, RetryPromptPart, ToolCallPart

from llmevents import ToolCall, current_run
from llmevents.agents.tools import (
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
