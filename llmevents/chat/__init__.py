"""A conversation that a window can hold."""

from llmevents.chat.chat import Chat
from llmevents.chat.pending import PendingTurn

__all__ = ["Chat", "PendingTurn"]
