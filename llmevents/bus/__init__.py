"""Carries events to subscribers, on blinker. Begin with `channel.py`."""

from llmevents.bus.bus import Bus as Bus
