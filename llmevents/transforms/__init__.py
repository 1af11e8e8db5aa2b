"""Transforms change the events that one subscriber gets. Pass them as `through=[...]`."""

from llmevents.transforms.redaction.events import Redact
from llmevents.transforms.sentences import Sentences
from llmevents.transforms.smooth import Smooth
from llmevents.transforms.speech import Speech
from llmevents.transforms.text import Transform

__all__ = ["Redact", "Sentences", "Smooth", "Speech", "Transform"]
