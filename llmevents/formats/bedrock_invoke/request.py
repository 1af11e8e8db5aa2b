"""Reads a request to Claude through InvokeModel, which is Anthropic's own without the model."""

from llmevents.formats.anthropic.request import read as read
