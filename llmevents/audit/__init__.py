"""A tamper-evident log of every call, which can be read, checked and replayed."""

from llmevents.audit.log import AuditLog
from llmevents.audit.playback import replay
from llmevents.audit.reader import read
from llmevents.audit.records import AuditError
from llmevents.audit.signing import checkpoint
from llmevents.audit.turn_reader import turns
from llmevents.audit.verification import PastErasure, Report, verify

__all__ = [
    "AuditError",
    "AuditLog",
    "PastErasure",
    "Report",
    "checkpoint",
    "read",
    "replay",
    "turns",
    "verify",
]
