"""`load` shows nothing of the conversation that it replaces."""

import asyncio
import io

from audit_helpers import events_of, turn_events
from rich.console import Console

from llmevents import Bus, Message
from llmevents.delivery import AsyncioDelivery
from llmevents.testing import Reply
from llmevents.ui.rich import RichRenderer

HISTORY = [Message.user("other chat"), Message.assistant("other answer")]


def shown_after_load(before, after):
    async def main():
        view = RichRenderer(Console(file=screen))
        bus.subscribe(view, via=AsyncioDelivery())
        for event in before:
            bus.publish(event)
        view.load(HISTORY)
        for event in (*after, *events_of(Reply("NEW").stream())):
            bus.publish(event)
        while "NEW" not in screen.getvalue():
            await asyncio.sleep(0)

    screen, bus = io.StringIO(), Bus(on_error="raise")
    asyncio.run(main())
    return screen.getvalue()


def test_nothing_that_was_queued_or_under_way_is_shown():
    events = turn_events("OLD")
    for place in range(1, len(events) + 1, 3):
        shown = shown_after_load(events[:place], events[place:])
        assert "other answer" in shown and "OLD" not in shown and "shell" not in shown, place
