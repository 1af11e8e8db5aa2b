"""Streaming LLM responses as bracketed events on a blinker bus.

Whatever the provider and however a stream ends, every start gets its end, one `message_end` comes
last, and a cut-off answer is never passed off as whole.
"""

from llmevents.bus.bus import Bus
from llmevents.bus.subscriber import Subscriber
from llmevents.bus.subscription import Subscription
from llmevents.client.async_client import AsyncClient
from llmevents.client.client import Client
from llmevents.client.wire import to_wire
from llmevents.errors import ConfigError, LLMEventsError, OutputError, RunCancelled, StreamError
from llmevents.events import (
    CitationAdded,
    Custom,
    Event,
    MessageEnd,
    MessageStart,
    PartAdded,
    RawFrame,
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
from llmevents.formats.reading import from_wire
from llmevents.message import (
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
from llmevents.outcome import ErrorInfo, ErrorKind, Observation, StopReason, Usage
from llmevents.parser.parser import Parser
from llmevents.partial_json import JsonChange, PartialJson
from llmevents.policy import Policy
from llmevents.request import Request, Tool
from llmevents.run.run import Run, ToolRun
from llmevents.serialize import event_from_dict, message_from_dict, to_dict
from llmevents.stream.stream import Stream

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "Bus",
    "Citation",
    "CitationAdded",
    "Client",
    "ConfigError",
    "Custom",
    "ErrorInfo",
    "ErrorKind",
    "Event",
    "File",
    "Image",
    "JsonChange",
    "LLMEventsError",
    "Message",
    "MessageEnd",
    "MessageStart",
    "Observation",
    "OutputError",
    "Parser",
    "Part",
    "PartAdded",
    "PartialJson",
    "Policy",
    "ProviderPart",
    "RawFrame",
    "Request",
    "Retry",
    "Run",
    "RunCancelled",
    "RunEnd",
    "RunStart",
    "StopReason",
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
    "Usage",
    "event_from_dict",
    "from_wire",
    "message_from_dict",
    "to_dict",
    "to_wire",
]
