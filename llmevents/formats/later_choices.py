"""Collects the second and later choices of a reply, each of which becomes a `choice` part.

They are not the answer, so they are never sent back. But the application was given them, and paid.
"""

from llmevents.engine.assembler import Assembler
from llmevents.engine.blocks import Block
from llmevents.values.jsonvalue import Json

KIND = "choice"
_OVERHEAD = 300  # Each text counts as this much longer, so that empty ones cannot fill the memory.


class LaterChoices:
    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        # These are by the choice's index, the number of a tool call or `None`, and a field's name.
        self._texts: dict[tuple[int, int | None, str], Block] = {}

    def add(self, index: int, call: int | None = None, **texts: object) -> None:
        """Append to the fields of a choice, or of one of its tool calls."""
        self._assembler.attempt.multiple_choices = True
        for name, text in texts.items():
            if text and isinstance(text, str):
                if (index, call, name) not in self._texts:
                    self._assembler.retain(_OVERHEAD)
                    self._texts[index, call, name] = Block(name)
                self._assembler.append(self._texts[index, call, name], text)

    def emit(self) -> None:
        choices: dict[int, Json] = {}
        calls: dict[tuple[int, int], Json] = {}
        for (index, call, name), block in self._texts.items():
            fields = choices.setdefault(index, {"index": index})
            if call is not None and (index, call) not in calls:
                fields.setdefault("tool_calls", []).append(calls.setdefault((index, call), {}))
            (fields if call is None else calls[index, call])[name] = block.text()
        self._texts = {}
        for _, fields in sorted(choices.items()):
            self._assembler.part(KIND, fields, is_metadata=True)
