"""Brings other people's agents onto the bus: their tools, approval and Stop."""

from llmevents.agents.frameworks import observe
from llmevents.agents.tools import Approve

__all__ = ["Approve", "observe"]
