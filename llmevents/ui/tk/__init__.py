"""A whole chat, a conversation view and a delivery for Tk."""

from llmevents.ui.tk.view import (
    StreamView,
    TkDelivery,
)  # This says what to install, so it is first.

# isort: split
from llmevents.ui.tk.chat_view import ChatView

__all__ = ["ChatView", "StreamView", "TkDelivery"]
