"""Replies and tools that could pass for something that they are not."""

import base64
import json

import pytest
from audit_helpers import events_of
from helpers import CLAUDE_START, block, failure_of
from mcp import types

from llmevents import (
    ConfigError,
    File,
    Image,
    Message,
    Policy,
    Run,
    Stream,
    Text,
    ToolCall,
    from_wire,
    to_wire,
)
from llmevents.subscribers import LiveJson
from llmevents.testing import Reply, check_grammar

CALL = ToolCall("c", "shot")
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


def responses(*events):
    frames = [{"type": f"response.{kind}", "output_index": 0, **rest} for kind, rest in events]
    frames.append({"type": "response.completed", "response": {"status": "completed"}})
    return b"".join(b"data: %s\n\n" % json.dumps(frame).encode() for frame in frames)


@pytest.mark.parametrize("stem", ["output_text", "reasoning_text"])
@pytest.mark.parametrize("announced", [[], [0]])
def test_a_content_index_that_counts_deltas(stem, announced):
    item = {"type": "message" if stem == "output_text" else "reasoning"}
    body = responses(
        ("output_item.added", {"item": item}),
        *(("content_part.added", {"content_index": index}) for index in announced),
        *((f"{stem}.delta", {"content_index": n, "delta": d}) for n, d in enumerate("abc", 1)),
        (f"{stem}.done", {"content_index": 4, "text": "abc"}),
        ("output_item.done", {"item": item | {"content": [{"type": stem, "text": "abc"}]}}),
    )
    assert [part.text for part in Stream(body).run().parts] == ["abc"]


def test_parts_that_are_announced_stay_apart():
    events = [("output_item.added", {"item": {"type": "message"}})]
    for index, text in enumerate("ab"):
        events.append(("content_part.added", {"content_index": index}))
        events.append(("output_text.delta", {"content_index": index, "delta": text}))
    assert [part.text for part in Stream(responses(*events)).run().parts] == ["a", "b"]


@pytest.mark.parametrize("buffered", [False, True])
def test_commentary_is_not_the_answer(llm_server, buffered):
    llm_server.add(
        Reply(Text('```json\n{"city": "Draft"}\n```', commentary=True), '{"city": "Porto"}')
    )
    stream, shown = llm_server.client("openai").stream("Hi", buffered=buffered), []
    stream.subscribe(LiveJson(lambda update: shown.append(json.dumps(update.value))))
    events = events_of(stream)
    check_grammar(events)
    assert [event.commentary for event in events if event.type == "text_start"] == [True, False]
    assert stream.message.parse() == json.loads(shown[-1]) == {"city": "Porto"}
    assert "Dr" not in "".join(shown)
    sent = to_wire([Message.user("Hi"), stream.message], "openai")
    again = from_wire(sent, "openai-responses").messages
    assert [part.commentary for message in again[1:] for part in message.parts] == [True, False]


def test_commentary_that_is_marked_only_at_its_end():
    item = {"type": "message", "phase": "commentary"}
    body = responses(("output_text.delta", {"delta": "Hm"}), ("output_item.done", {"item": item}))
    check_grammar(events := events_of(Stream(body)))
    assert events[-1].message.parts[0].commentary


def test_claudes_end_marker_is_no_stop_reason():
    body = CLAUDE_START + block(0, {"type": "text", "text": "Half an ans"})
    body += b'data: {"type": "message_stop"}\n\n'
    assert failure_of(Stream(body)).error.kind == "truncated"
    assert Stream(body, policy=Policy.LENIENT).run().complete


def forms_of(value):
    dumped = (value.model_dump(mode="json", by_alias=each) for each in (True, False))
    short = (value.model_dump(mode="json", by_alias=b, exclude_none=True) for b in (True, False))
    return [value, *dumped, *short]


@pytest.mark.parametrize(
    "tool", forms_of(types.Tool(name="f", description="d", input_schema=SCHEMA))
)
@pytest.mark.parametrize("provider", ["anthropic", "openai", "gemini"])
def test_an_mcp_tool_keeps_its_schema(llm_server, provider, tool):
    llm_server.add("Hi")
    (start, *_) = events_of(llm_server.client(provider).stream("Hi", tools=[tool]))
    assert start.request.tools[0].parameters == SCHEMA
    assert "city" in json.dumps(llm_server.requests[0].json["tools"])


@pytest.mark.parametrize("name", ["schema", "args_schema", "parametersJsonSchema", "params"])
def test_a_schema_under_another_name_is_refused(llm_server, name):
    with pytest.raises(ConfigError, match=f"has '{name}'"):
        llm_server.client().stream("Hi", tools=[{"name": "f", name: SCHEMA}])


ENCODED = base64.b64encode(PNG).decode()
BLOCKS = [
    types.TextContent(text="boom"),
    types.ImageContent(data=ENCODED, mime_type="image/png"),
    types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///a", text="notes")),
    types.EmbeddedResource(
        resource=types.BlobResourceContents(
            uri="file:///b", blob=ENCODED, mime_type="application/pdf"
        )
    ),
]
PARTS = Text("boom"), Image(data=PNG), Text("notes"), File(data=PNG, media_type="application/pdf")


@pytest.mark.parametrize("result", forms_of(types.CallToolResult(content=BLOCKS, is_error=True)))
def test_an_mcp_result_keeps_its_error_and_its_image(bus, event_recorder, result):
    with Run(bus=bus) as run, run.tool(CALL) as tool:
        tool.result(result)
    end = event_recorder.events[-2]
    assert (end.outcome, end.result.is_error, end.result.content) == ("error", True, PARTS)


def test_other_forms_of_an_mcp_result_and_data_that_is_none():
    def content_of(value):
        return Message.tool_result(CALL, value).parts[0].content

    assert content_of(BLOCKS) == PARTS
    structured = types.CallToolResult(content=[], structured_content={"a": 1})
    assert content_of(structured) == (Text('{"a": 1}'),)
    for data in ({"content": []}, {"content": "a"}, [{"type": "text", "text": "a"}], []):
        assert content_of(data) == (Text(json.dumps(data)),)
