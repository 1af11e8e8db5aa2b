"""Spreads a layout over a notebook's outputs, and sends those that have changed.

Jupyter can only replace an output as a whole. So each turn starts a new output, in the cell that
began it, and a long turn goes on in another, which keeps an update small. An earlier output is
still updated, as when a later cell gives the result of a call that it shows.
"""

import uuid
from collections.abc import Callable

import attrs

from llmevents.ui.html.markup import Row, catch_up, page_html, page_text, rows_of
from llmevents.ui.layout import Layout
from llmevents.ui.pieces import Piece

_MAX_HTML = 20_000  # An output with this many characters gets no further paragraph or card.


@attrs.define(eq=False)
class _Output:
    id: str = attrs.Factory(lambda: uuid.uuid4().hex)
    sent: list[Row] | None = None


class Outputs:
    """The outputs that may still change. `display` is IPython's function of that name."""

    def __init__(self, layout: Layout, display: Callable[..., object]) -> None:
        self._layout, self._display = layout, display
        self.forget()

    def forget(self) -> None:
        """Leave all outputs as they are now."""
        self._outputs: list[_Output] = []
        self._output_of: dict[Piece, _Output] = {}
        self._finished: dict[Piece, Row] = {}
        self._begin_another = True

    def begin_another(self) -> None:
        """Put what is added from now on into a new output."""
        self._begin_another = True

    def catch_up(self) -> None:
        catch_up(self._layout, self._finished)

    def send(self) -> int:
        """Bring the notebook up to date, and return the number of characters that were sent."""
        size = 0
        for output, rows in self._assign(rows_of(self._layout, self._finished)).items():
            if rows != output.sent:
                data = {"text/html": page_html(rows), "text/plain": page_text(rows)}
                self._display(data, raw=True, display_id=output.id, update=output.sent is not None)
                output.sent = rows
                size += len(data["text/html"])
        return size

    def release(self) -> None:
        """Free the pieces if none can change any more. Call this after `send`, between turns."""
        if all(piece.final for piece in self._layout.pieces):
            self._layout.take_finished()
            self.forget()

    def _assign(self, rows: list[Row]) -> dict[_Output, list[Row]]:
        """Return each output's rows. A paragraph, a list or a card stays where it first was."""
        sections: list[list[Row]] = []
        for row in rows:
            if not sections or (row.gap and not row.piece.depth):
                sections.append([])
            sections[-1].append(row)
        known = [
            next(filter(None, (self._output_of.get(r.piece) for r in s)), None) for s in sections
        ]
        last_known = max((index for index, output in enumerate(known) if output), default=-1)
        contents: dict[_Output, list[Row]] = {output: [] for output in self._outputs}
        sizes = dict.fromkeys(self._outputs, 0)
        output = next(filter(None, known), None)
        for index, section in enumerate(sections):
            if index > last_known and (self._begin_another or sizes[self._outputs[-1]] > _MAX_HTML):
                self._outputs.append(_Output())
                self._begin_another = False
            output = known[index] or (output if index < last_known else None) or self._outputs[-1]
            contents.setdefault(output, []).extend(section)
            sizes[output] = sizes.get(output, 0) + sum(len(row.html) for row in section)
        self._output_of = {row.piece: output for output, held in contents.items() for row in held}
        return contents
