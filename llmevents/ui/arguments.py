"""Shows a tool call's arguments as `name: value` lines that grow while the call streams."""

from typing import Any

from llmevents import JsonChange, PartialJson, ToolCallEnd
from llmevents.helpers import dumps, settled_arguments
from llmevents.subscribers import wording
from llmevents.ui.plain import PlainText
from llmevents.ui.shapes import shaped_arguments


class ArgumentLines:
    """Parses one call's argument text as it arrives, and writes a line for each value.

    Input that does not start as a JSON object is shown unchanged. If the JSON turns out to be
    invalid, the delta with the error and all later ones are shown unchanged too.
    """

    def __init__(self, section: PlainText) -> None:
        self._section = section
        self._parser = PartialJson()
        self._is_object: bool | None = None
        # The latest value that is not a string. It is shown only provisionally, because a number
        # may get more digits and an empty list or object may get members.
        self._provisional: JsonChange | None = None

    def write(self, delta: str) -> None:
        if self._is_object is None and delta.strip():
            self._is_object = delta.lstrip().startswith("{")
        if not self._is_object or self._parser.error:
            self._section.write(self._flush_provisional() + delta)
            return
        text = "".join(map(self._describe, self._parser.feed(delta)))
        if self._parser.error:
            self._section.write(f"{text}{self._flush_provisional()}\n{delta}")
        else:
            self._section.write(text, provisional=_line(self._provisional))

    def restart(self, end: ToolCallEnd) -> str | None:
        """Start over if the call's final arguments differ from those parsed from its deltas.

        Returns the final arguments as JSON, for the caller to `write`, or `None` if the text that
        is already shown can stay.
        """
        if settled := settled_arguments(end, self._parser):
            self._section.erase()
            self._parser, self._is_object, self._provisional = PartialJson(), None, None
        return settled

    def close(self, *, complete: bool, arguments: dict[str, Any] | None = None) -> None:
        """With the final `arguments`, an edit or a list of tasks is redrawn in its shape."""
        if arguments and (shaped := shaped_arguments(arguments)) and self._section.can_erase:
            self._section.erase()
            self._section.write_styled(shaped)
            self._provisional = None
        self._section.write(
            self._flush_provisional() + ("" if complete else f" {wording.INCOMPLETE}")
        )
        self._section.close()

    def _describe(self, change: JsonChange) -> str:
        """Return the permanent text for `change`, holding back a value that may still change."""
        if change.op == "append":
            return _indented(change.value)
        if (last := self._provisional) and change.path[: len(last.path)] == last.path:
            self._provisional = None
        text = self._flush_provisional()
        if isinstance(change.value, str):
            return text + _line(change)
        self._provisional = change
        return text

    def _flush_provisional(self) -> str:
        """Stop holding back the provisional value, and return its line, or "" if there is none."""
        line, self._provisional = _line(self._provisional), None
        return line


def _line(change: JsonChange | None) -> str:
    if not (change and change.path):
        return ""
    value = _indented(change.value) if isinstance(change.value, str) else dumps(change.value)
    return f"\n{_name(change.path)}: {value}"


def _indented(text: str) -> str:
    """Indent the later lines of a value, so that they cannot be mistaken for other arguments."""
    return text.replace("\n", "\n  ")


def _name(path: tuple[str | int, ...]) -> str:
    """Format a path such as `("stops", 0, "city")` as `stops[0].city`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path)
    return wording.one_line("".join(steps)[1:])
