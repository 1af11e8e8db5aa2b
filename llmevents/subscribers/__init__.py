"""Ready-made subscribers. Each is built on events alone, as your own could be."""

from llmevents.subscribers.console import ConsoleRenderer

__all__ = ["ConsoleRenderer"]
