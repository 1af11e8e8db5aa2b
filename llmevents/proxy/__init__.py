"""Puts the model calls of a program in any language on a bus, by standing between them."""

from llmevents.proxy.proxy import Proxy

__all__ = ["Proxy"]
