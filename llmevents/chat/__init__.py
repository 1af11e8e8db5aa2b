"""A conversation that a window can hold. Users import these two from `llmevents` itself."""

from llmevents.chat.chat import Chat as Chat
from llmevents.chat.pending import PendingTurn as PendingTurn
