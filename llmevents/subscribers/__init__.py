"""Ready-made subscribers. Each uses only the events, as a subscriber of your own would.

`OpenTelemetry` is in `llmevents.subscribers.otel`, which needs the `otel` extra.
"""

from llmevents.subscribers import wording
from llmevents.subscribers.aggregator import Aggregator
from llmevents.subscribers.calls import CallRecord, CallRecorder, Totals
from llmevents.subscribers.console import ConsoleRenderer
from llmevents.subscribers.live_arguments import ArgumentsUpdate, LiveArguments
from llmevents.subscribers.live_json import JsonUpdate, LiveJson
from llmevents.subscribers.logger import EventLogger
from llmevents.subscribers.speaker import Speaker

__all__ = [
    "Aggregator",
    "ArgumentsUpdate",
    "CallRecord",
    "CallRecorder",
    "ConsoleRenderer",
    "EventLogger",
    "JsonUpdate",
    "LiveArguments",
    "LiveJson",
    "Speaker",
    "Totals",
    "wording",
]
