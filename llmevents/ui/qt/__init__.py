"""A whole chat, a conversation view and a delivery for Qt."""

# This import says what to install, so it comes first.
from llmevents.ui.qt.view import QtDelivery, StreamView

# isort: split
from llmevents.ui.qt.chat_view import ChatView

__all__ = ["ChatView", "QtDelivery", "StreamView"]
