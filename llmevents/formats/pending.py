"""Provider parts that arrive in pieces. Subscribers hear of each once, whole."""

from collections.abc import Hashable
from typing import Any

import attrs

from llmevents.grammar.assembler import Assembler
from llmevents.grammar.blocks import Block
from llmevents.jsonvalue import loads


@attrs.define
class _Part:
    kind: str
    data: dict[str, Any]
    known: bool
    input: Block = attrs.Factory(lambda: Block("input"))
    strings: dict[str, Block] = attrs.Factory(dict)


class PendingParts(dict[Hashable, _Part]):
    """By wire index. What a broken stream leaves here is never announced."""

    def __init__(self, assembler: Assembler) -> None:
        super().__init__()
        self._assembler = assembler

    def open(self, key: Hashable, kind: str, data: dict[str, Any], *, known: bool = True) -> None:
        self._assembler.expect_block(len(self))
        self[key] = _Part(kind, self._assembler.keep(data), known)

    def add_input(self, key: Hashable, fragment: str) -> None:
        """More JSON text for the part's `input`."""
        self._assembler.append(self[key].input, fragment)

    def merge(self, key: Hashable, fields: dict[str, Any]) -> None:
        """Strings and lists grow; other values are replaced."""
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
        part = self.pop(key, None)
        if part is None or withdrawn:
            return
        part.data.update({name: block.text() for name, block in part.strings.items()})
        if text := part.input.text().strip():
            try:
                part.data["input"] = loads(text)
            except ValueError:
                part.data["partial_json"] = text  # Cut off: kept to read, never sent back.
        self._assembler.part(part.kind, part.data, known=part.known)

    def close_all(self) -> None:
        for key in list(self):
            self.close(key)
