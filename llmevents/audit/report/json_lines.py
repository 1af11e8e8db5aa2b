"""`export --format jsonl`: one line for each whole turn."""

import json
from collections.abc import Iterable
from typing import Any, TextIO

import attrs

from llmevents import (
    CustomStep,
    Message,
    ModelStep,
    Step,
    ToolCall,
    ToolResult,
    ToolStep,
    Turn,
    to_dict,
)
from llmevents.audit.report.entries import ending_of
from llmevents.audit.report.history import asked_in, request_of, since_last_answer
from llmevents.audit.report.totals import Pricer

_OUTLINE = {"type", "id", "time", "ended", "is_run", "name", "outcome", "ending", "usage", "steps"}
_OUTLINE |= {"operation", "provider", "model", "server", "retries", "cost", "index", "by_provider"}


def write_json_lines(turns: Iterable[Turn], output: TextIO, pricer: Pricer) -> None:
    for turn in turns:
        output.write(json.dumps(_without_erased(_step(turn, pricer)), separators=(",", ":")) + "\n")


def _without_erased(step: dict[str, Any], erased_tags: object = None) -> dict[str, Any]:
    """A follower has read the content of a turn that was erased while it was under way."""
    if step.get("content") == "erased":
        erased_tags = step["metadata"]
    if erased_tags is not None and step.get("metadata", erased_tags) == erased_tags:
        step = {name: value if name in _OUTLINE else None for name, value in step.items()} | {
            "content": "erased"
        }
    if "steps" in step:
        step["steps"] = [_without_erased(each, erased_tags) for each in step["steps"]]
    return step


def _step(step: Step, pricer: Pricer) -> dict[str, Any]:
    match step:
        case Turn():
            return _members("turn", step, "id is_run name metadata content detail") | {
                "outcome": step.outcome,
                "ending": ending_of(step),
                "prompt": list(map(to_dict, step.prompt)),
                "usage": to_dict(Message("assistant", (), usage=step.usage))["usage"],
                "steps": _steps(step, pricer),
            }
        case ModelStep():
            request, cost = request_of(step), pricer.record(step).cost
            return _members("call", step, "id operation provider model server metadata content") | {
                "outcome": step.outcome,
                "ending": ending_of(step),
                "retries": len(step.retries),
                "cost": None if cost is None else f"{cost:f}",
                "system": request.system if request else None,
                "asked": list(map(to_dict, since_last_answer(asked_in(step)))),
                "reply": to_dict(step.message),
            }
        case ToolStep():
            return _members("tool", step, "index by_provider output") | {
                "outcome": step.state,
                "call": _part(step.call),
                "approval": step.approval and attrs.asdict(step.approval),
                "result": step.result and _part(step.result),
                "steps": _steps(step, pricer),
            }
        case CustomStep():
            return {"type": "custom", "time": step.time, "name": step.name, "data": step.data}


def _steps(holder: Turn | ToolStep, pricer: Pricer) -> list[dict[str, Any]]:
    return [
        _step(each, pricer)
        for step in holder.steps
        for each in (*(step.failed_calls if isinstance(step, ModelStep) else ()), step)
    ]


def _part(part: ToolCall | ToolResult) -> object:
    role: Any = "assistant" if isinstance(part, ToolCall) else "tool"
    return to_dict(Message(role, [part]))["parts"][0]


def _members(type: str, step: Step, names: str) -> dict[str, Any]:
    return {"type": type} | {name: getattr(step, name) for name in f"time ended {names}".split()}
