"""A whole chat, a conversation view and a delivery for Tk."""

# This import says what to install, so it comes first.
from llmevents.ui.tk.view import StreamView, TkDelivery

# isort: split
from llmevents.ui.tk.chat_view import ChatView

__all__ = ["ChatView", "StreamView", "TkDelivery"]
