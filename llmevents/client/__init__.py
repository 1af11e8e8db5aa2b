"""Calls providers over `requests`."""

from llmevents.client import http  # noqa: F401  It teaches `Stream` to read a `requests.Response`.
