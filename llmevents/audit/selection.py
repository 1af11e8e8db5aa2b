"""Which turns, or which events, a command takes of some logs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import attrs

from llmevents import ModelStep, ProviderPart, Step, ToolCall, ToolStep, Turn
from llmevents import events as ev
from llmevents.audit.logged import Logged, only
from llmevents.audit.merged import Logs
from llmevents.audit.report.entries import entries, has_failed
from llmevents.audit.scratch import scratch
from llmevents.audit.turn_reader import Fits, narrowed, turns_in


@attrs.frozen
class Selection:
    """`fits` chooses each call and run. `tools` and `failed` then choose whole turns.

    Attributes:
        options: The options as they were given, for a report to quote.
        period: The times between which `fits` takes a call to begin.
    """

    fits: Fits
    tools: frozenset[str]
    failed: bool
    options: tuple[str, ...]
    period: tuple[float, float]

    def turns_of(self, logs: Logs, *, brief: bool = False) -> Iterator[Turn]:
        """With `brief`, the tools have no output."""
        events: Iterable[Logged] = logs.events()
        if brief:
            events = only(lambda event: not isinstance(event, ev.ToolRunProgress), events)
        return self.among(turns_in(events))

    def among(self, turns: Iterable[Turn]) -> Iterator[Turn]:
        for turn in (each for whole in turns for each in narrowed(whole, self.fits)):
            steps = [turn, *(step for _, step in turn.walk())]
            has_tool = not self.tools or any(self.tools & _tools_of(step) for step in steps)
            if has_tool and (not self.failed or any(map(has_failed, steps))):
                yield turn

    @contextlib.contextmanager
    def events_of(self, logs: Logs) -> Iterator[Callable[[], Iterator[Logged]]]:
        """Read the logs once to choose, and yield a function that reads the chosen events."""
        if not self.options:
            yield logs.events
            return
        with scratch("chosen (id, time, PRIMARY KEY (id, time))") as database:
            for turn in self.turns_of(logs, brief=True):
                rows = [(e.id, e.time) for _, e in entries(turn) if isinstance(e, ModelStep | Turn)]
                database.executemany("INSERT OR IGNORE INTO chosen VALUES (?, ?)", rows)

            def events() -> Iterator[Logged]:
                open_ids: set[str] = set()

                def is_chosen(event: ev.Event) -> bool:
                    id = event.stream_id
                    if isinstance(event, ev.Start):
                        open_ids.discard(id)
                    query = "SELECT 1 FROM chosen WHERE id = ? AND time = ?"
                    if (
                        id not in open_ids
                        and not database.execute(query, (id, event.time)).fetchone()
                    ):
                        return False
                    (open_ids.discard if isinstance(event, ev.End) else open_ids.add)(id)
                    return True

                return only(is_chosen, logs.events())

            yield events


def _tools_of(step: Step) -> set[str]:
    """The calls of a reply that was cut off count too, and those that await a hosted approval."""
    if isinstance(step, ModelStep):
        parts = step.message.parts
        asked = (
            p for p in parts if isinstance(p, ProviderPart) and p.kind == "mcp_approval_request"
        )
        return {p.name for p in parts if isinstance(p, ToolCall)} | {
            str(p.data.get("name")) for p in asked
        }
    return {step.call.name} if isinstance(step, ToolStep) else set()
