"""A whole chat, a conversation view and a delivery for Textual."""

from llmevents.ui.textual.view import (
    StreamView,
    TextualDelivery,
)  # This says what to install, so it is first.

# isort: split
from llmevents.ui.textual.chat_view import ChatView

__all__ = ["ChatView", "StreamView", "TextualDelivery"]
