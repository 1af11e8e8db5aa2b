"""Drives an engine from a source onto the bus, sync or async. Begin with `stream.py`."""

from llmevents.stream import shutdown as shutdown  # Importing it registers the exit and fork steps.
from llmevents.stream.stream import Stream as Stream
