"""Streaming LLM responses as bracketed events on a blinker bus.

Whatever the provider and however a stream ends, every start gets its end, one `message_end` comes
last, and a cut-off answer is never passed off as whole.
"""

import importlib
from typing import TYPE_CHECKING, Any

from llmevents.bus.bus import Bus
from llmevents.bus.pipeline import Pipeline, Stage
from llmevents.bus.reader import EventReader
from llmevents.bus.subscriber import Subscriber
from llmevents.bus.subscription import Subscription
from llmevents.client.async_client import AsyncClient
from llmevents.client.client import Client
from llmevents.client.wire import to_wire
from llmevents.engine.parser import Parser
from llmevents.formats.wire_request import from_wire
from llmevents.runtime.approval import PendingApproval
from llmevents.runtime.feed import Feed, PushFeed
from llmevents.runtime.run import Run, ToolRun, current_run, current_tool
from llmevents.runtime.stream import Stream
from llmevents.transcript.steps import Approval, CustomStep, ModelStep, Step, ToolStep, Turn, Update
from llmevents.transcript.transcript import Transcript
from llmevents.values import events
from llmevents.values.errors import (
    ConfigError,
    LLMEventsError,
    OutputError,
    RunCancelled,
    Stopped,
    StreamError,
    TranscriptError,
)
from llmevents.values.events import (
    ApprovalEnd,
    ApprovalStart,
    CitationAdded,
    Custom,
    Event,
    MessageEnd,
    MessageStart,
    PartAdded,
    RawFrame,
    RequestEnd,
    RequestStart,
    Retry,
    RunEnd,
    RunStart,
    TextDelta,
    TextEnd,
    TextStart,
    ThinkingDelta,
    ThinkingEnd,
    ThinkingStart,
    ToolCallDelta,
    ToolCallEnd,
    ToolCallStart,
    ToolRunEnd,
    ToolRunProgress,
    ToolRunStart,
)
from llmevents.values.message import (
    Citation,
    File,
    Image,
    Message,
    Part,
    ProviderPart,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
)
from llmevents.values.outcome import (
    AdvisorUsage,
    ErrorInfo,
    ErrorKind,
    Observation,
    StopReason,
    Usage,
)
from llmevents.values.partial_json import JsonChange, PartialJson
from llmevents.values.policy import Policy
from llmevents.values.request import FunctionTool, Request, Tool
from llmevents.values.serialize import event_from_dict, message_from_dict, to_dict

__version__ = "0.1.0"

if TYPE_CHECKING:
    from llmevents.chat import Chat, PendingTurn

__all__ = [
    "AdvisorUsage",
    "Approval",
    "ApprovalEnd",
    "ApprovalStart",
    "AsyncClient",
    "Bus",
    "Chat",
    "Citation",
    "CitationAdded",
    "Client",
    "ConfigError",
    "Custom",
    "CustomStep",
    "ErrorInfo",
    "ErrorKind",
    "Event",
    "EventReader",
    "Feed",
    "File",
    "FunctionTool",
    "Image",
    "JsonChange",
    "LLMEventsError",
    "Message",
    "MessageEnd",
    "MessageStart",
    "ModelStep",
    "Observation",
    "OutputError",
    "Parser",
    "Part",
    "PartAdded",
    "PartialJson",
    "PendingApproval",
    "PendingTurn",
    "Pipeline",
    "Policy",
    "ProviderPart",
    "PushFeed",
    "RawFrame",
    "Request",
    "RequestEnd",
    "RequestStart",
    "Retry",
    "Run",
    "RunCancelled",
    "RunEnd",
    "RunStart",
    "Stage",
    "Step",
    "StopReason",
    "Stopped",
    "Stream",
    "StreamError",
    "Subscriber",
    "Subscription",
    "Text",
    "TextDelta",
    "TextEnd",
    "TextStart",
    "Thinking",
    "ThinkingDelta",
    "ThinkingEnd",
    "ThinkingStart",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolCallEnd",
    "ToolCallStart",
    "ToolResult",
    "ToolRun",
    "ToolRunEnd",
    "ToolRunProgress",
    "ToolRunStart",
    "ToolStep",
    "Transcript",
    "TranscriptError",
    "Turn",
    "Update",
    "Usage",
    "current_run",
    "current_tool",
    "event_from_dict",
    "events",
    "from_wire",
    "message_from_dict",
    "to_dict",
    "to_wire",
]


def __getattr__(name: str) -> Any:
    if name not in ("Chat", "PendingTurn"):
        raise AttributeError(f"module 'llmevents' has no attribute {name!r}")
    return getattr(importlib.import_module("llmevents.chat"), name)  # It imports asyncio, slowly.
