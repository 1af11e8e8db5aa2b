"""A whole chat, a conversation view and a delivery for Qt."""

from llmevents.ui.qt.view import (
    QtDelivery,
    StreamView,
)  # This says what to install, so it is first.

# isort: split
from llmevents.ui.qt.chat_view import ChatView

__all__ = ["ChatView", "QtDelivery", "StreamView"]
