"""Tools for testing code that handles events. They need nothing beyond llmevents itself.

The syrupy extension is in `llmevents.testing.snapshots`, which needs syrupy.
"""

from llmevents.testing.grammar import GrammarError, check_grammar
from llmevents.testing.playback import RecordedRequest
from llmevents.testing.recorder import EventRecorder
from llmevents.testing.reply import Fault, Reply
from llmevents.testing.server import FakeServer

__all__ = [
    "EventRecorder",
    "FakeServer",
    "Fault",
    "GrammarError",
    "RecordedRequest",
    "Reply",
    "check_grammar",
]
