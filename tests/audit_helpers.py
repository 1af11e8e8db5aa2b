"""Shorthands for the tests of the audit log and the other observers."""

from helpers import (
    CLAUDE_START,
    block,
    claude_call,
    claude_end,
    outcome_of,
    rich_reply,
)

from llmevents import Bus, Run, Stream, ToolCall
from llmevents.audit import AuditLog, replay
from llmevents.testing import EventRecorder, Reply, check_grammar


def events_of(stream):
    stream.subscribe(recorder := EventRecorder())
    outcome_of(stream)
    return recorder.events


def rich_events(stream_id="s", **options):
    return events_of(rich_reply(**options).stream(stream_id=stream_id))


def cited_events(word="tides"):
    """Every kind of block, with `word` in each, split over deltas where there are any."""
    head, tail = word[:3], word[3:]
    source = {
        "type": "web",
        "url": f"https://example.org/{word}",
        "title": word,
        "cited_text": word,
    }
    body = CLAUDE_START + block(
        0,
        {"type": "thinking", "thinking": ""},
        {"type": "thinking_delta", "thinking": f"Hm, {head}"},
        {"type": "thinking_delta", "thinking": tail},
        {"type": "signature_delta", "signature": f"signed {word}"},
    )
    body += block(1, {"type": "web_search_tool_result", "content": [{word: word}]})
    body += block(
        2,
        {"type": "text", "text": ""},
        {"type": "citations_delta", "citation": source},
        {"type": "text_delta", "text": f"About {head}"},
        {"type": "text_delta", "text": f"{tail}.\r\n"},
    )
    body += claude_call(3, '{"q": "' + head, tail + '"}') + claude_end("tool_use")
    return events_of(Stream(body, "anthropic", stream_id="cited", raw_frames=True))


def play_turn(bus, word="tides"):
    """A turn with a sub-agent and tools that overlap. `word` is in all content, and split up."""
    shell, delete, fetch = (ToolCall(name, name, {"q": word}) for name in ("shell", "rm", "fetch"))
    with Run("answer", bus=bus, run_id="turn", metadata={"user": "u1"}) as run:
        Reply(word, shell).stream(stream_id="first").run()
        with run.tool(shell) as tool:
            tool.progress(f"found {word[:4]}")
            run.emit("approved", {"by": word})
            with run.tool(delete) as denied:
                denied.deny(f"Not {word}")
            tool.progress(f"{word[4:]}\nand more\n")
            with Run("helper", run_id="helper"):
                Reply(word, stop_reason="length").stream(stream_id="inner").run()
            tool.result(f"Exit 0, {word}")
        with run.tool(fetch, catch=OSError):
            raise OSError(word)


def turn_events(word="tides"):
    (bus := Bus()).subscribe(recorder := EventRecorder())
    play_turn(bus, word)
    return recorder.events


def write(path, events, **options):
    with AuditLog(path, **options) as log:
        for event in events:
            log.on_any(event)
    return log


def replayed(path, *args, **options):
    """The events of a replay, having checked their grammar."""
    bus = Bus(on_error="raise")
    bus.subscribe(recorder := EventRecorder())
    replay(path, bus, *args, **options)
    check_grammar(recorder.events)
    return recorder.events
