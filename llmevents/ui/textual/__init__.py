"""A whole chat, a conversation view and a delivery for Textual."""

# This import says what to install, so it comes first.
from llmevents.ui.textual.view import StreamView, TextualDelivery

# isort: split
from llmevents.ui.textual.chat_view import ChatView

__all__ = ["ChatView", "StreamView", "TextualDelivery"]
