"""Conversations that show all that a view can show, as events."""

from helpers import CLAUDE_START, block, claude_end, claude_text, outcome_of

from llmevents import Bus, Message, Run, Thinking, ToolCall
from llmevents.cli.coding_turn import QUESTION, CodingTurn
from llmevents.testing import EventRecorder, FakeServer, Fault, Reply

MARKDOWN = """\
## Getting to the harbour

Take the **tram**: rain starts at *18:30*. See [the timetable](https://example.com/t) or run `tram`.

1. Walk to the stop
2. Board line 4
   - sit on the left

```python
def leave(at):
    return at - 5  # minutes
```

| Way | Minutes |
|---|---|
| Tram | 12 |
| Bicycle | 19 |

> Bring a coat."""

HOSTILE = (
    "[bold red]markup[/] [@click=app.quit]act[/] <b>html</b> <img src='pixel.png'> "
    "![alt](pixel.png) \x1b[2J\x1b]0;title\x07 &#27;[31m &#x202e;end"
)


def cited_reply():
    citation = {"type": "web_search_result_location", "url": "https://example.com/rain"}
    cite = {"type": "citations_delta", "citation": citation | {"title": "Harbour forecast"}}
    said = {"type": "text_delta", "text": "rain starts at 18:30"}
    body = block(0, {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}})
    body += claude_text(1, "The forecast says that ")
    body += block(2, {"type": "text", "text": ""}, cite, said)
    return Reply.capture(CLAUDE_START + body + claude_text(3, ", so go early.") + claude_end())


def record(*turns, provider="anthropic"):
    """The events of a conversation. A turn is a prompt, then a reply for each attempt."""
    recorder, history = EventRecorder(), []
    with FakeServer() as server:
        client = server.client(provider)
        client.bus.subscribe(recorder)
        for prompt, *replies in turns:
            server.add(*replies)
            history.append(Message.user(prompt))
            stream = client.stream(history)
            if prompt == "Stop this one":
                stream.on_text_delta(lambda event, stream=stream: stream.cancel())
            history.append(outcome_of(stream))
    return recorder.events


def tour():
    busy = Reply.http_error(529, "Overloaded", headers={"retry-after": "0"})
    note = {"title": "Tonight", "tags": ["tram", "rain"], "text": "Leave at 18:05.\nTake a coat."}
    call = ToolCall("call_1", "draft_note", note)
    return record(
        ("How do I get there?", busy, Reply(Thinking("It depends on the weather."), MARKDOWN)),
        ("Says who?", cited_reply()),
        ("Stop this one", Reply("Once upon a time", delta_size=11)),
        ("Go on", Reply("There was a", stop_reason="length")),
        ("Be nasty", Reply(HOSTILE, stop_reason="refusal")),
        ("Make a note", Reply(call, fault=Fault.drop(at="Take a"))),
    )


def coding_turn():
    """The events and the history of a long run: tools that succeed, fail and are denied, output
    that folds, a sub-agent, and an answer with every kind of Markdown."""
    script, recorder = CodingTurn(pace=0), EventRecorder()
    history = [Message.user(QUESTION)]
    with FakeServer(script.reply) as server:
        client = server.client("anthropic")
        client.bus.subscribe(recorder)
        with Run("turn", bus=client.bus) as run:
            script.play(client, run, history)
    return recorder.events, history


def tool_that_prints(lines, *, stop=False):
    """The events of a run with one tool, which prints `lines` lines and may then be stopped."""
    bus, recorder = Bus(), EventRecorder()
    bus.subscribe(recorder)
    with Run(bus=bus) as run, run.tool(ToolCall("c", "build", {"target": "all"})) as tool:
        for number in range(lines):
            tool.progress(f"line {number}\n")
        run.cancel() if stop else tool.result("Built.")
    return recorder.events
