"""Turns the `partialArgs` of a Vertex AI tool call into JSON text, fragment by fragment.

Vertex AI streams a call's arguments as entries such as `{"jsonPath": "$.a[0]", "numberValue": 1}`.
A string may span several entries, all but the last of which have `willContinue`. The assembler
expects fragments of JSON text, so `ArgumentWriter` converts each entry to one. It also stores every
value in a tree, and treats an entry in one of three ways:

- If the entry continues the string that was written last, its characters are written.
- If it comes next in document order, as entries normally do, the writer closes the string and the
  containers that the new path leaves, opens those that it enters, and writes the value.
- If it is out of order, the text that it should change has already been emitted. From then on,
  entries only update the tree, and `close` writes each top-level member that they touched again,
  whole. This works because JSON parsers keep the last of two members with the same name.
"""

import re
from typing import Any

from llmevents.values.errors import malformed, over_limit
from llmevents.values.jsonvalue import Json, dumps

Path = tuple[str | int, ...]
_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\['([^']*)'\]|\["([^"]*)"\]""")
_VALUES = ("stringValue", "numberValue", "boolValue")


class _Pieces(list[str]):
    """The fragments of a string value. The type tells them apart from a JSON array in the tree."""


class ArgumentWriter:
    """Writes one call's arguments. Join the results of every `add` and of `close` to get them."""

    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        self._root: Json = {}
        # This is the path of the last value that was written.
        self._written: Path = ()
        # This is true if that value is a string, whose closing quote has not been written yet.
        self._in_string = False
        # These are the paths of the strings that a later entry will continue.
        self._unfinished_strings: set[Path] = set()
        # This is an ordered set of the top-level keys that `close` must write again.
        self._keys_to_rewrite: dict[Any, None] = {}

    def add(self, entry: Json) -> str:
        """Take one `partialArgs` entry, and return the JSON text that it adds, which may be ""."""
        path = self._parse(entry.get("jsonPath"))
        value = next((entry[name] for name in _VALUES if name in entry), None)
        continued = isinstance(value, str) and path in self._unfinished_strings
        fresh_from = self._store(path, value, continued)
        self._unfinished_strings.discard(path)
        if isinstance(value, str) and entry.get("willContinue"):
            self._unfinished_strings.add(path)
        if continued and path == self._written and not self._keys_to_rewrite:
            return dumps(value)[1:-1]
        pairs = enumerate(zip(path, self._written, strict=False))
        shared = next((depth for depth, (new, old) in pairs if new != old), len(self._written))
        # The first `shared` steps of the path are the same as in the last one written. An entry is
        # in order if its path is new from exactly that depth, and does not repeat or extend the
        # last one.
        if self._keys_to_rewrite or fresh_from != shared or shared == len(self._written) > 0:
            self._keys_to_rewrite[path[0]] = None
            return ""
        text = (self._close_to(shared) + ",") if self._written else "{"
        for depth in range(shared, len(path)):
            step = path[depth]
            opening = "" if depth == shared else "[" if isinstance(step, int) else "{"
            text += opening + ("" if isinstance(step, int) else f"{dumps(step)}:")
        self._written, self._in_string = path, isinstance(value, str)
        return text + (dumps(value)[:-1] if isinstance(value, str) else dumps(value))

    def close(self) -> str:
        """Return the rest of the text.

        If a string is unfinished, this returns "" and leaves the JSON invalid, so that a call that
        was cut off cannot pass for a whole one.
        """
        if not self._written or self._unfinished_strings:
            return ""
        again = "".join(
            f",{dumps(key)}:{dumps(_plain(self._root[key]))}" for key in self._keys_to_rewrite
        )
        return f"{self._close_to(0)}{again}}}"

    def _close_to(self, depth: int) -> str:
        """Return the text that closes any open string, and the containers deeper than `depth`."""
        inner = reversed(self._written[depth + 1 :])
        quote = '"' if self._in_string else ""
        return quote + "".join("]" if isinstance(step, int) else "}" for step in inner)

    def _parse(self, text: object) -> Path:
        """Split a JSON path such as `$.a[0]['b']` into its keys and indexes."""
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
    """Whether `step` can be applied to `node`. An index may extend a list by one item at most."""
    return type(node) is dict if isinstance(step, str) else type(node) is list and step <= len(node)


def _plain(node: Any) -> Any:
    """Return a copy of the tree with each `_Pieces` joined into a string."""
    if isinstance(node, _Pieces):
        return "".join(node)
    if isinstance(node, dict):
        return {key: _plain(value) for key, value in node.items()}
    return list(map(_plain, node)) if isinstance(node, list) else node
