"""A tamper-evident log of every call, which can be read, checked and replayed."""

from llmevents.audit.log import AuditLog
from llmevents.audit.reading import read
from llmevents.audit.records import AuditError
from llmevents.audit.replaying import replay
from llmevents.audit.verifying import Report, verify

__all__ = ["AuditError", "AuditLog", "Report", "read", "replay", "verify"]
