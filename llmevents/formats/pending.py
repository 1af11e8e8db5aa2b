"""Collects provider parts that arrive in pieces, such as a tool call that the server runs.

A `ProviderPart` has no delta events: subscribers get it once, whole, in `part_added`. A decoder
therefore holds it here until the provider closes its block.

1. `open` stores the fields of the frame that starts the block.
2. `add_input` and `merge` add the contents of each delta.
3. `close` removes the part and passes it to the assembler, unless the provider withdrew it.

A part that is still open when the stream breaks is never emitted. What is held here counts towards
the policy's limits.
"""

from collections.abc import Hashable
from typing import Any

import attrs

from llmevents.engine.assembler import Assembler
from llmevents.engine.blocks import Block
from llmevents.values.jsonvalue import loads


@attrs.define
class _Part:
    """A provider part that is still open.

    Attributes:
        known: Whether the decoder knows this kind. `Policy.strict_blocks` rejects unknown kinds.
        input: The JSON text of the `input` field so far, which is parsed when the part closes.
        strings: The string fields that deltas have added to, by name.
    """

    kind: str
    data: dict[str, Any]
    known: bool
    input: Block = attrs.Factory(lambda: Block("input"))
    strings: dict[str, Block] = attrs.Factory(dict)


class PendingParts(dict[Hashable, _Part]):
    """The open provider parts of one reply, keyed by the provider's block index."""

    def __init__(self, assembler: Assembler) -> None:
        super().__init__()
        self._assembler = assembler

    def open(self, key: Hashable, kind: str, data: dict[str, Any], *, known: bool) -> None:
        self._assembler.expect_block(len(self))
        self._assembler.held_content()
        self[key] = _Part(kind, self._assembler.keep(data), known)

    def add_input(self, key: Hashable, fragment: str) -> None:
        """Append a fragment of JSON text to the part's `input`."""
        self._assembler.append(self[key].input, fragment)

    def merge(self, key: Hashable, fields: dict[str, Any]) -> None:
        """Merge a delta's fields into the part.

        Strings and lists are appended to. Other values are replaced, except by `None`.
        """
        part = self[key]
        for name, value in fields.items():
            name, held = self._assembler.keep(name), part.data.get(name)
            if isinstance(value, str):
                if name not in part.strings:
                    part.strings[name] = Block(name)
                    value = held + value if isinstance(held, str) else value
                self._assembler.append(part.strings[name], value)
            elif isinstance(value, list) and isinstance(held, list):
                held += self._assembler.keep(value)
            elif value is not None or name not in part.data:
                part.data[name] = self._assembler.keep(value)

    def close(self, key: Hashable, *, withdrawn: bool = False) -> None:
        """Emit the part, or discard it if it is `withdrawn`. An unknown key is ignored."""
        part = self.pop(key, None)
        if part is None or withdrawn:
            return
        part.data.update({name: block.text() for name, block in part.strings.items()})
        if text := part.input.text().strip():
            try:
                part.data["input"] = loads(text)
            except ValueError:
                # The input was cut off. Its text is kept for the caller to read, and the encoders
                # never send back a part that has this key.
                part.data["partial_json"] = text
        self._assembler.part(part.kind, part.data, known=part.known)

    def close_all(self) -> None:
        for key in list(self):
            self.close(key)
