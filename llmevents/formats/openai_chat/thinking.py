"""Collects the `thinking_blocks` of a LiteLLM proxy, which Claude behind it needs back unchanged.

A non-streamed reply has whole blocks. A stream has a fragment for each piece of text, and then one
with the signature, which ends the block. A redacted block always comes whole. A block that never
gets a signature is not kept, because Claude would refuse it.
"""

from llmevents.engine.assembler import Assembler
from llmevents.engine.blocks import Block
from llmevents.formats.decoder import string
from llmevents.values.jsonvalue import Json


class ThinkingBlocks:
    """Keeps the whole blocks in the reply's provider data, under "thinking_blocks"."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._open = Block(None)  # Its key is the `index` of its fragments, if they have one.
        self.blocks: list[Json] = []

    def read(self, entries: object, *, shown: bool) -> None:
        """Read one delta's entries. `shown` means that another field supplies their text."""
        for position, entry in enumerate(entries if isinstance(entries, list) else ()):
            if not isinstance(entry, dict):
                continue
            if entry.get("type") != "redacted_thinking":
                self._read_thinking(entry, shown=shown, is_first=position == 0)
            elif data := string(entry.get("data")):
                self._keep({"type": "redacted_thinking", "data": data})

    def _read_thinking(self, entry: Json, *, shown: bool, is_first: bool) -> None:
        text, signature = string(entry.get("thinking")), string(entry.get("signature"))
        index = entry.get("index")
        if isinstance(index, int) and index != self._open.key:
            self._open = Block(index)
        if text and signature:
            if text == self._open.text():
                text = ""  # The fragment with the signature may repeat all of the text.
            elif not is_first:
                self._open = Block(self._open.key)  # The list holds whole blocks.
        self._assembler.append(self._open, text)
        if not shown:
            self._assembler.prose("thinking", text)
        if signature:
            self._keep({"type": "thinking", "thinking": self._open.text(), "signature": signature})

    def _keep(self, block: Json) -> None:
        self._open = Block(None)
        self.blocks.append(self._assembler.keep(block))
        self._assembler.annotate_reply().setdefault("thinking_blocks", self.blocks)
