"""Recognises the values that read better in another shape: JSON, edits, task lists and images."""

import difflib
from collections.abc import Iterator
from typing import Any

import msgspec

from llmevents import Image
from llmevents.helpers import dumps, tag_text
from llmevents.subscribers.wording import one_line, printable
from llmevents.ui.markdown import block_of, leaves_of
from llmevents.ui.pieces import MAX_IMAGE_BYTES, Block, Span
from llmevents.ui.terminal import BLUE, GREEN, GREY, PLAIN, RED

_MAX_SHAPED = 20_000  # Longer text is shown as it came, since shaping it would take too long.
_MAX_DIFF_LINES = 200  # Matching lines is quadratic.
_EDITS = [(f"old{end}", f"new{end}") for end in ("", "_string", "_str", "_text", "Text", "String")]
_TASK_WORDS = ("content", "step", "title", "text", "task", "description")
_TASK_MARKS = {
    "completed": f"{GREEN}☑",
    "done": f"{GREEN}☑",
    "in_progress": f"{BLUE}▶",
    "pending": "☐",
}


def laid_out(text: str) -> str:
    """Indent a JSON object or array, unless it is short. Its numbers and keys stay as written."""
    if 60 < len(text) <= _MAX_SHAPED and text[0] in "[{" and "\n" not in text.strip():
        try:
            shaped = msgspec.json.format(text, indent=2)
        except (ValueError, RecursionError):
            return text
        return shaped if len(shaped) < 10 * len(text) else text
    return text


def checklist(tasks: Any) -> str | None:
    """A list of tasks as styled lines, or `None` if it is something else."""
    lines = []
    for task in tasks if isinstance(tasks, list) else ():
        if not (isinstance(task, dict) and isinstance(task.get("status"), str)):
            return None
        if not (key := next((word for word in _TASK_WORDS if word in task), None)):
            return None
        mark = _TASK_MARKS.get(task["status"], f"☐ ({one_line(task['status'])})")
        rest = " ".join(f"{k}={tag_text(v)}" for k, v in task.items() if k not in (key, "status"))
        details = f" {GREY}{one_line(rest)}" if rest else ""
        lines.append(f"{mark} {one_line(str(task[key]))}{details}{PLAIN}")
    return "\n".join(lines) or None


def shaped_arguments(arguments: dict[str, Any]) -> str | None:
    """Styled lines for arguments that hold an edit or tasks. No argument is left out."""
    if len(dumps(arguments)) > _MAX_SHAPED:
        return None
    lines = list(_argument_lines(arguments))
    return "\n".join(lines) if any(PLAIN in line for line in lines) else None


def _argument_lines(arguments: dict[str, Any], most_lines: int = _MAX_DIFF_LINES) -> Iterator[str]:
    edit = _edit_in(arguments)
    for name, value in arguments.items():
        if name in edit:
            continue
        if tasks := checklist(value):
            yield f"{one_line(name)}:\n{tasks}"
        elif value and isinstance(value, list) and all(map(_edit_in, value)):
            yield f"{one_line(name)}:"
            for each in value:  # The edits share the time that one may take.
                lines = _argument_lines(each, most_lines // len(value))
                yield from ("  " + line.replace("\n", "\n  ") for line in lines)
        else:
            text = printable(value if isinstance(value, str) else dumps(value))
            yield f"{one_line(name)}: " + text.replace("\n", "\n  ")
    if edit:
        yield from _diff(_lines_of(arguments[edit[0]]), _lines_of(arguments[edit[1]]), most_lines)


def _lines_of(text: str) -> list[str]:
    return printable(text.replace("\r", "␍")).split("\n")


def _edit_in(value: Any) -> tuple[str, ...]:
    pairs = _EDITS if isinstance(value, dict) else []
    return next((pair for pair in pairs if all(isinstance(value.get(n), str) for n in pair)), ())


def _diff(old: list[str], new: list[str], most_lines: int) -> Iterator[str]:
    changes = [("replace", 0, len(old), 0, len(new))]
    if max(len(old), len(new)) <= most_lines:
        changes = list(difflib.SequenceMatcher(None, old, new).get_opcodes())
    for kind, old_start, old_end, new_start, new_end in changes:
        before, after = old[old_start:old_end], new[new_start:new_end]
        if kind == "equal":
            yield from (f"{GREY}  {line}{PLAIN}" for line in before)
        else:
            yield from (f"{RED}- {line}{PLAIN}" for line in before)
            yield from (f"{GREEN}+ {line}{PLAIN}" for line in after)


def image_block(image: Image) -> Block:
    """Only bytes are ever drawn. An address would have to be fetched."""
    can_draw = image.data is not None and len(image.data) <= MAX_IMAGE_BYTES
    return Block("paragraph", (Span("[image]"),), image=image if can_draw else None)


def markdown_blocks(text: str) -> list[Block]:
    """A short, whole Markdown text, such as an application's own card."""
    text = text if len(text) <= _MAX_SHAPED else f"{text[:_MAX_SHAPED]}…"
    blocks = []
    for leaf in leaves_of(printable(text).split("\n")):
        if leaf.block.kind == "code":
            leaf.block.spans, leaf.block.source = (Span(leaf.content),), leaf.content.__str__
        blocks.append(leaf.block if leaf.block.kind == "code" else block_of(leaf))
    for first in blocks[:1]:
        first.gap = False
    return blocks
