"""Drives an engine from a source onto the bus, sync or async. Begin with `stream.py`."""

from llmevents.stream.stream import Stream as Stream
