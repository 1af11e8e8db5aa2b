"""Bytes in, events out, with no I/O. `Parser` is the public face of `engine.py`."""

from llmevents.parser.parser import Parser as Parser
