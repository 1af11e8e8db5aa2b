"""Transforms change the events that one subscriber gets. Pass them as `through=[...]`."""

from llmevents.transforms.redact import Redact
from llmevents.transforms.redaction.events import Redactor
from llmevents.transforms.sentences import Sentences
from llmevents.transforms.smooth import Smooth
from llmevents.transforms.speech import Speech
from llmevents.transforms.text import Transform

__all__ = ["Redact", "Redactor", "Sentences", "Smooth", "Speech", "Transform"]
