"""Vertex streams a call's arguments as values at JSON paths. This writes them as JSON text."""

import re
from typing import Any

from llmevents.errors import malformed, over_limit
from llmevents.formats.decoder import Json
from llmevents.jsonvalue import dumps

Path = tuple[str | int, ...]
_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\['([^']*)'\]|\["([^"]*)"\]""")
_VALUES = ("stringValue", "numberValue", "boolValue")


class _Pieces(list[str]):
    """A string that is still growing."""


class ArgumentWriter:
    """Text can be written as it comes while values arrive in document order, as they do.

    Should one not, the members that it touches are written again, whole, at the end: of two
    members with one name, JSON parsers keep the last.
    """

    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        self._root: Json = {}
        self._written: Path = ()
        self._in_string = False
        self._growing: set[Path] = set()
        self._redo: dict[Any, None] = {}

    def add(self, entry: Json) -> str:
        path = self._parse(entry.get("jsonPath"))
        value = next((entry[name] for name in _VALUES if name in entry), None)
        continued = isinstance(value, str) and path in self._growing
        fresh_from = self._store(path, value, continued)
        self._growing.discard(path)
        if isinstance(value, str) and entry.get("willContinue"):
            self._growing.add(path)
        if continued and path == self._written and not self._redo:
            return dumps(value)[1:-1]
        pairs = enumerate(zip(path, self._written, strict=False))
        shared = next((depth for depth, (new, old) in pairs if new != old), len(self._written))
        if self._redo or fresh_from != shared or shared == len(self._written) > 0:
            self._redo[path[0]] = None
            return ""
        text = (self._close_to(shared) + ",") if self._written else "{"
        for depth in range(shared, len(path)):
            step = path[depth]
            opening = "" if depth == shared else "[" if isinstance(step, int) else "{"
            text += opening + ("" if isinstance(step, int) else f"{dumps(step)}:")
        self._written, self._in_string = path, isinstance(value, str)
        return text + (dumps(value)[:-1] if isinstance(value, str) else dumps(value))

    def close(self) -> str:
        """The rest of the text. If a string was left unfinished, the JSON stays broken."""
        if not self._written or self._growing:
            return ""
        again = "".join(f",{dumps(key)}:{dumps(_plain(self._root[key]))}" for key in self._redo)
        return f"{self._close_to(0)}{again}}}"

    def _close_to(self, depth: int) -> str:
        inner = reversed(self._written[depth + 1 :])
        quote = '"' if self._in_string else ""
        return quote + "".join("]" if isinstance(step, int) else "}" for step in inner)

    def _parse(self, text: object) -> Path:
        steps = list(_STEP.finditer(text, 1)) if isinstance(text, str) else []
        if not steps or "$" + "".join(step[0] for step in steps) != text:
            raise malformed(f"partialArgs has a path that cannot be read: {text!r:.100}")
        if len(steps) > self._max_depth:
            raise over_limit("the nesting of arguments", "max_json_depth", self._max_depth)
        return tuple(int(step[2]) if step[2] else step[step.lastindex or 0] for step in steps)

    def _store(self, path: Path, value: object, continued: bool) -> int:
        """Put the value in the tree. Returns the depth of the first step that is new."""
        node: Any = self._root
        fresh_from = len(path)
        for depth, step in enumerate(path):
            if not _fits(node, step):
                raise malformed(f"partialArgs has a path that contradicts another: {path!r:.100}")
            if step == len(node) if isinstance(step, int) else step not in node:
                fresh_from = min(fresh_from, depth)
                child: Any = [] if isinstance((*path, "")[depth + 1], int) else {}
                node.append(child) if isinstance(step, int) else node.update({step: child})
            holder, node = node, node[step]
        if continued and isinstance(node, _Pieces):
            node.append(str(value))
        else:
            holder[path[-1]] = _Pieces([value]) if isinstance(value, str) else value
        return fresh_from


def _fits(node: Any, step: str | int) -> bool:
    """An index may extend a list by one, and no more."""
    return type(node) is dict if isinstance(step, str) else type(node) is list and step <= len(node)


def _plain(node: Any) -> Any:
    if isinstance(node, _Pieces):
        return "".join(node)
    if isinstance(node, dict):
        return {key: _plain(value) for key, value in node.items()}
    return list(map(_plain, node)) if isinstance(node, list) else node
