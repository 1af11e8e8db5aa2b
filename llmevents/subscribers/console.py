"""Streams a reply to a terminal or a pipe."""

import hashlib
import os
import re
import sys
from typing import Any, TextIO

import attrs

from llmevents import Approval, ModelStep, ToolStep, Transcript, Turn, Update
from llmevents import events as ev
from llmevents.helpers import describe, encodable
from llmevents.subscribers import wording
from llmevents.system.process import new_lock

# The ANSI codes of the text styles.
_DIM, _CYAN, _YELLOW, _RED, _GREEN = "2", "36", "33", "31", "32"
_OUTCOME_STYLES = {"ok": _GREEN, "error": _RED}
# A result is shown up to these sizes.
_RESULT_LINES, _RESULT_WIDTH = 10, 500


def wants_color(file: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return file.isatty()


@attrs.define
class _Reply:
    """What has been printed of an open stream. `call_names` is by block."""

    call_names: dict[int, str] = attrs.Factory(dict)
    sources: dict[str, None] = attrs.Factory(dict)
    in_commentary: bool = False


class ConsoleRenderer:
    """Prints a reply as it streams: dimmed thinking, text, tool calls and a closing line.

    In a run it also prints the state, the output and the result of each tool.

    Control characters in the model's text are made visible, so they cannot control the terminal.

    Args:
        file: Where the answer's text is written. By default, standard output.
        notes: Where everything else is written. By default, `file`.
        color: Whether to colour the notes. By default, on for a terminal unless `NO_COLOR` is set.
    """

    def __init__(
        self, file: TextIO | None = None, *, notes: TextIO | None = None, color: bool | None = None
    ) -> None:
        self._file = file or sys.stdout
        self._notes = notes or self._file
        self._color = wants_color(self._notes) if color is None else color
        # Whether the answer and the notes appear together, and so must not share a line.
        self._one_screen = self._notes is self._file or (
            self._file.isatty() and self._notes.isatty()
        )
        self._lock = new_lock()
        # For each file whose last line is unfinished, the owner of that line. See `_write`.
        self._open_lines: dict[TextIO, object] = {}
        self._last_writer: object = None
        self._transcript = Transcript(keep=False)
        self._replies: dict[str, _Reply] = {}
        # The hash of each running tool's output tells whether its result only repeats that.
        self._outputs: dict[tuple[str, int], Any] = {}

    def on_any(self, event: ev.Event) -> None:
        if isinstance(event, ev.RequestEvent):
            return
        with self._lock:
            if isinstance(event, ev.Delta) and event.stream_id in self._replies:
                self._show_part(self._replies[event.stream_id], event)
                return
            last = self._transcript.add(event)
            for update in (*last.abandoned, last):
                self._show(update)

    def _show(self, update: Update) -> None:
        match update.event, update.step:
            case ev.MessageEnd() as end, ModelStep() as step:
                self._close(self._replies.pop(step.id, _Reply()), step, end)
            case event, ModelStep() as step:
                self._show_part(self._replies.setdefault(step.id, _Reply()), event)
            case ev.ToolRunStart() as start, _:
                self._outputs[start.stream_id, start.index] = hashlib.sha256()
                self._note(wording.tool_state(start.call.name, "running"), _CYAN)
            case ev.ApprovalStart() as asked, ToolStep() as tool:
                why = f": {wording.one_line(asked.reason)}" if asked.reason else ""
                self._note(wording.tool_state(tool.call.name, "asking") + why, _YELLOW)
            case ev.ApprovalEnd(), ToolStep(approval=Approval() as approval) as tool:
                name = wording.one_line(tool.call.name)
                self._note(f"  {name} {wording.decision_text(approval)}", _DIM)
            case ev.ToolRunProgress() as progress, ToolStep() as tool:
                self._show_output(tool, progress)
            case ev.ToolRunEnd() as end, ToolStep() as tool:
                self._close_tool(tool, end)
            case ev.RunEnd() as end, Turn() as turn:
                self._outputs = {key: h for key, h in self._outputs.items() if key[0] != turn.id}
                is_said = end.outcome == "cancelled" and wording.has_said_stopped(turn)
                if not is_said and (mark := wording.run_mark(end)):
                    self._note(f"[{mark}]", _RED if end.outcome == "error" else _YELLOW)

    def _show_part(self, state: _Reply, event: ev.Event) -> None:
        stream = event.stream_id
        match event:
            case ev.TextDelta():
                self._write(self._file, stream, event.delta)
            case ev.TextStart():
                if event.commentary or state.in_commentary:
                    self._end_line(self._file)
                state.in_commentary = event.commentary
            case ev.ThinkingDelta():
                self._continue((stream, event.block), "thinking: ", event.delta, _DIM)
            case ev.ToolCallStart():
                state.call_names[event.block] = wording.one_line(event.name)
                self._continue_call(state, stream, event.block, "")
            case ev.ToolCallDelta():
                self._continue_call(state, stream, event.block, event.delta)
            case ev.ToolCallEnd():
                if not event.complete:
                    self._continue_call(state, stream, event.block, f" {wording.INCOMPLETE}")
                state.call_names.pop(event.block, None)
            case ev.CitationAdded():
                state.sources[wording.citation_label(event.citation)] = None
            case ev.PartAdded():
                self._note(wording.part_label(event.part), _DIM)
            case ev.Retry():
                cause = describe(event.error)
                self._note(f"Retrying in {event.delay:.1f} s after {cause}", _YELLOW)

    def _show_output(self, tool: ToolStep, event: ev.ToolRunProgress) -> None:
        """Each line is indented, so that a tool cannot forge one of ours."""
        owner = event.stream_id, event.index
        self._outputs.setdefault(owner, hashlib.sha256()).update(
            event.delta.encode(errors="replace")
        )
        margin = f"  {wording.one_line(tool.call.name)} | " if len(self._outputs) > 1 else "  | "
        for line in re.findall(r".*\n|.+", event.delta):
            continues = self._open_lines.get(self._notes) == owner
            self._write(self._notes, owner, line if continues else margin + line, _DIM)

    def _close_tool(self, tool: ToolStep, event: ev.ToolRunEnd) -> None:
        output = self._outputs.pop((event.stream_id, event.index), hashlib.sha256())
        seconds = None if tool.started is None else event.time - tool.started
        state = wording.tool_state(event.result.name, event.outcome, seconds)
        self._note(state, _OUTCOME_STYLES.get(event.outcome, _YELLOW))
        text = wording.result_text(event.result)
        if hashlib.sha256(text.encode(errors="replace")).digest() == output.digest():
            return
        lines = text.splitlines()
        for line in lines[:_RESULT_LINES]:
            self._note(f"  {line[:_RESULT_WIDTH]}{'…' * (len(line) > _RESULT_WIDTH)}", "")
        if len(lines) > _RESULT_LINES:
            self._note(f"  … and {len(lines) - _RESULT_LINES:,} more lines", _DIM)

    def _close(self, state: _Reply, step: ModelStep, event: ev.MessageEnd) -> None:
        if wording.is_silent(step):
            return
        self._end_line(self._file)
        for label in state.sources:
            self._note(f"source: {label}", _DIM)
        message, line = event.message, wording.printed_ending(step, event.message)
        self._note(f"[{line}]", _RED if message.error else _DIM if message.complete else _YELLOW)

    def _continue_call(self, state: _Reply, stream: str, block: int, text: str) -> None:
        label = f"-> {state.call_names.get(block, '')} "
        self._continue((stream, block), label, text, _CYAN)

    def _continue(self, owner: object, label: str, text: str, style: str) -> None:
        """Write `text` to the notes, with `label` first unless `owner` was the last to write."""
        self._write(self._notes, owner, text if self._last_writer == owner else label + text, style)

    def _note(self, line: str, style: str) -> None:
        self._write(self._notes, object(), line, style)
        self._end_line(self._notes)

    def _write(self, file: TextIO, owner: object, text: str, style: str = "") -> None:
        """Write `text`, first ending any unfinished line that has a different owner.

        `owner` identifies where the text comes from: a stream's id for its answer, a pair of stream
        id and block for thinking or a tool call, or a new object for a single note.
        """
        for used in (self._file, self._notes) if self._one_screen else (file,):
            if self._open_lines.get(used, owner) != owner:
                self._end_line(used)
        if file is self._notes or self._one_screen:
            self._last_writer = owner
        if text := wording.printable(text):
            self._open_lines[file] = owner
            if text.endswith("\n"):
                del self._open_lines[file]
            _print(file, f"\x1b[{style}m{text}\x1b[0m" if style and self._color else text)

    def _end_line(self, file: TextIO) -> None:
        if self._open_lines.pop(file, None) is not None:
            _print(file, "\n")


def _print(file: TextIO, text: str) -> None:
    try:
        file.write(text)
    except UnicodeEncodeError:
        file.write(encodable(text, file.encoding))
    file.flush()
