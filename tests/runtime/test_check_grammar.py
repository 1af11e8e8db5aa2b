"""`check_grammar` refuses each way in which a run's events can be wrong."""

import attrs
import pytest

from llmevents import Run, ToolCall
from llmevents.helpers import OpenTree
from llmevents.testing import GrammarError, Reply, check_grammar
from llmevents.values.outcome import ErrorInfo


@pytest.fixture
def events():
    heard, run = [], Run()
    run.subscribe(heard.append)
    with run, run.tool(ToolCall("c", "f")) as tool:
        tool.progress("Output")
        with Run():
            Reply("Hi").stream().run()
    return heard


def moved(events, source, target):
    events.insert(target, events.pop(source))


def changed(events, place, **fields):
    events[place] = attrs.evolve(events[place], **fields)


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (lambda e: e.pop(), "a run ends with run_end"),
        (lambda e: e.pop(0), "run_start comes first"),
        (lambda e: [e.pop(-2), changed(e, -1, seq=3)], "every start has an end"),
        (lambda e: moved(e, -2, -3), "a parent ends after its children"),
        (lambda e: moved(e, -3, -4), "a parent ends after its children"),
        (lambda e: moved(e, 3, 1), "a child begins inside its tool run"),
        (lambda e: moved(e, 3, 0), "a parent begins before its children"),
        (lambda e: changed(e, 1, index=1), "count from 0"),
        (lambda e: changed(e, 2, index=1), "for an open tool run"),
        (lambda e: changed(e, 2, delta=""), "no delta is empty"),
        (lambda e: changed(e, -2, outcome="denied"), "only an ok result"),
    ],
)
def test_a_broken_rule_is_named(events, damage, rule):
    check_grammar(events)
    damage(events)
    with pytest.raises(GrammarError, match=rule):
        check_grammar(events)


@pytest.mark.parametrize("error", [None, ErrorInfo("truncated")])
def test_any_beginning_of_a_turn_can_be_closed(events, error):
    for count in range(1, len(events)):
        tree = OpenTree()
        for event in events[:count]:
            tree.add(event)
        closed = events[:count] + tree.close(error, "unfinished")
        check_grammar(closed)
        assert closed[-1].outcome == ("error" if error else "cancelled") and not tree.open
