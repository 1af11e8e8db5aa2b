"""Streams and runs to browsers, as Server-Sent Events, under any WSGI or ASGI framework."""

from llmevents.web.body import SSEBody

__all__ = ["SSEBody"]
