"""Puts the model calls that other clients make on a bus."""

from llmevents.tap.tap import Tap

__all__ = ["Tap"]
