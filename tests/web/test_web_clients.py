"""What the real AG-UI and AI SDK clients make of each kind of ending."""

import functools
import json
import subprocess

import pytest
from helpers import DONE, ROOT, chunk, feed, fragment, need_program, sse, unavailable
from web_helpers import QUIRKS, SyncEvents, with_fastapi

from llmevents.testing import FakeServer, Fault, Reply
from llmevents.web import SSEBody

pytestmark = pytest.mark.browser

FOLDER = ROOT / "tests/web_clients"
SOURCES = [{"url_citation": {"url": url}} for url in ("https://example.com/a", "javascript:x()")]
# Two calls that interleave with each other and with text, and are both whole; then a third begins.
BEGINNING = b"".join(
    [
        chunk(reasoning_content="Two cities."),
        chunk(content="Looking ", annotations=[{"type": "url_citation", **s} for s in SOURCES]),
        fragment('{"city":', "weather", "call_a", 0),
        fragment('{"city":', "weather", "call_b", 1),
        chunk(content="up ☕"),
        fragment('"Oslo"}', index=0),
        fragment('"Lima"}', index=1),
        fragment('{"zone":', "time", "call_c", 2),
    ]
)
REST = fragment('"UTC"}', index=2)
USAGE = {"prompt_tokens": 7, "completion_tokens": 3}
WHOLE = BEGINNING + REST + chunk("tool_calls", USAGE) + DONE
CALLS = [["call_a", {"city": "Oslo"}], ["call_b", {"city": "Lima"}], ["call_c", {"zone": "UTC"}]]
STALLED = Reply.capture(WHOLE, fault=Fault.stall(at=len(BEGINNING)))
ODD_ARGUMENTS = [
    fragment('{"a":1}', "f", "resent"),
    fragment('{"a":1}'),
    fragment("", "g", "bare", 1),
]
REPLIES = {
    "whole": Reply.capture(WHOLE),
    "odd-arguments": Reply.capture(b"".join(ODD_ARGUMENTS) + chunk("tool_calls") + DONE),
    "dropped": Reply.capture(WHOLE, fault=Fault.drop(at=len(BEGINNING))),
    "late-error": Reply.capture(BEGINNING + REST + sse({"error": {"message": "SECRET"}})),
    "length": Reply.capture(BEGINNING + REST + chunk("length") + DONE),
    "filtered": Reply.capture(BEGINNING + REST + chunk("content_filter") + DONE),
    "unauthorized": Reply.http_error(401, "SECRET"),
    "cancelled": STALLED,
    "stopped": STALLED,
}
EVENTS = {"joined-late": feed([WHOLE])[9:], "no-end": feed([WHOLE])[:-1], "nothing": []}
FREE_TEXT = {"index": 0, "id": "c", "type": "custom", "custom": {"name": "sh", "input": "ls -l"}}
EVENTS["free-text"] = feed([chunk(tool_calls=[FREE_TEXT]) + chunk("tool_calls") + DONE])
QUIRK_EVENTS = {f"{p.parent.name}-{p.stem}": feed([p.read_bytes()], p.parent.name) for p in QUIRKS}
EVENTS |= QUIRK_EVENTS
# AG-UI's ending, the AI SDK's finish reason, and what the user is told.
NOT_WHOLE = {
    "dropped": ("error: connection", "error", "Failed: connection"),
    "late-error": ("error: provider", "error", "Failed: provider"),
    "length": ("error: length", "length", "Cut off: the token limit was reached"),
    "filtered": ("error: content_filter", "content-filter", "Cut off by a content filter"),
    "unauthorized": ("error: auth", "error", "Failed: auth"),
    "cancelled": ("cancelled", "other", "Stopped"),
    "no-end": ("error: truncated", "error", "Failed: truncated"),
    "nothing": ("error: truncated", "error", "Failed: truncated"),
}
WORDLESS = ("unauthorized", "nothing")
each_sdk = pytest.mark.parametrize("sdk", ["ai", "ai6"])


@functools.cache
def seen_by(client):
    node = need_program("node")
    if not (FOLDER / "node_modules").is_dir():
        unavailable("the npm clients are not installed. Run: npm ci --prefix tests/web_clients")

    def make_body(path):
        protocol, scene = path.split("/")
        ids = {"thread_id": "thread", "run_id": "run"} if protocol == "ag-ui" else {}
        if scene in EVENTS:
            return SSEBody(SyncEvents(EVENTS[scene]), protocol, **ids)
        stream = llm.stream(scene)
        if scene == "cancelled":
            stream.on_tool_call_delta(lambda event: event.id == "call_c" and stream.cancel())
        return SSEBody(stream, protocol, **ids)

    with FakeServer(lambda request: REPLIES[request.json["messages"][0]["content"]]) as model:
        llm = model.client(max_retries=0)
        with with_fastapi(make_body) as url:
            command = [node, FOLDER / "read.mjs", client, url, *REPLIES, *EVENTS]
            done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=100)
    assert done.returncode == 0, done.stderr
    assert "SECRET" not in done.stdout
    seen = json.loads(done.stdout)
    assert not [warning for scene in seen.values() for warning in scene["warnings"]]
    return seen


def ag_ui_text(seen, role="assistant"):
    return "".join(m.get("content", "") for m in seen["messages"] if m["role"] == role)


def ag_ui_calls(seen):
    calls = [call for message in seen["messages"] for call in message.get("toolCalls", [])]
    return [[call["id"], json.loads(call["function"]["arguments"])] for call in calls]


def sdk_parts(seen, kind):
    return [part for part in seen["message"]["parts"] if part["type"].startswith(kind)]


def sdk_text(seen, kind="text"):
    return "".join(part["text"] for part in sdk_parts(seen, kind))


@pytest.mark.parametrize("scene", ["whole", "joined-late"])
def test_ag_ui_whole(scene):
    seen = seen_by("ag-ui")[scene]
    assert (seen["endings"], seen["run"]) == (["success"], ["thread", "run"])
    assert (ag_ui_text(seen, "reasoning"), ag_ui_text(seen)) == ("Two cities.", "Looking up ☕")
    assert seen["offered"] == ag_ui_calls(seen) == CALLS
    assert seen["pending"] == ["call_a", "call_b", "call_c"]
    assert (seen["usage"][0]["inputTokens"], seen["usage"][0]["outputTokens"]) == (7, 3)
    assert {"tool_call_delta", "citation_added"} <= set(seen["custom"])


@pytest.mark.parametrize("scene", NOT_WHOLE)
def test_ag_ui_not_whole(scene):
    seen, (ending, _, words) = seen_by("ag-ui")[scene], NOT_WHOLE[scene]
    assert seen["endings"] == [ending]
    assert seen.get("error") == (None if scene == "cancelled" else words)
    assert ag_ui_text(seen) == ("" if scene in WORDLESS else "Looking up ☕")
    assert seen["offered"] == ag_ui_calls(seen) == []


def test_ag_ui_stopped_in_the_browser():
    seen = seen_by("ag-ui")["stopped"]
    assert seen["endings"] == ["error: abort"]
    assert seen["offered"] == ag_ui_calls(seen) == []


@each_sdk
@pytest.mark.parametrize("scene", ["whole", "joined-late"])
def test_ai_sdk_whole(sdk, scene):
    seen = seen_by(sdk)[scene]
    assert (seen["status"], seen["finishReason"]) == ("ready", "tool-calls")
    assert (sdk_text(seen, "reasoning"), sdk_text(seen)) == ("Two cities.", "Looking up ☕")
    assert seen["offered"] == CALLS
    assert [part["state"] for part in sdk_parts(seen, "tool-")] == ["input-available"] * 3
    assert [part["url"] for part in sdk_parts(seen, "source-url")] == ["https://example.com/a"]
    assert seen["custom"] == ["data-citation_added"]
    metadata = seen["message"]["metadata"]
    assert (metadata["complete"], metadata["usage"]["inputTokens"]) == (True, 7)


@each_sdk
@pytest.mark.parametrize("scene", NOT_WHOLE)
def test_ai_sdk_not_whole(sdk, scene):
    seen, (_, reason, words) = seen_by(sdk)[scene], NOT_WHOLE[scene]
    assert (seen["status"], seen["finishReason"], seen["error"]) == ("error", reason, words)
    assert seen["message"]["metadata"]["complete"] is False
    assert (seen["offered"], seen["requests"]) == ([], 1)  # And it is not resent automatically.
    if scene not in WORDLESS:
        assert sdk_text(seen) == "Looking up ☕"
        assert [part["state"] for part in sdk_parts(seen, "tool-")] == ["output-error"] * 3


@each_sdk
def test_ai_sdk_stopped_in_the_browser(sdk):
    seen = seen_by(sdk)["stopped"]
    assert seen["isAbort"] and seen["message"]["metadata"]["complete"] is False
    assert seen["offered"] == []
    assert [part["state"] for part in sdk_parts(seen, "tool-")] == ["input-streaming"] * 3


@pytest.mark.parametrize("client", ["ag-ui", "ai", "ai6"])
def test_resent_and_empty_arguments_arrive_parsed(client):
    assert seen_by(client)["odd-arguments"]["offered"] == [["resent", {"a": 1}], ["bare", {}]]


def test_a_free_text_call_arrives_as_text():
    assert seen_by("ai")["free-text"]["offered"] == [["c", "ls -l"]]
    (message,) = seen_by("ag-ui")["free-text"]["messages"]
    assert message["toolCalls"][0]["function"]["arguments"] == "ls -l"


@pytest.mark.parametrize("client", ["ag-ui", "ai", "ai6"])
def test_the_client_agrees_with_the_message_on_every_quirk(client):
    for name, events in QUIRK_EVENTS.items():
        seen, message = seen_by(client)[name], events[-1].message
        if client == "ag-ui":
            whole, text = seen["endings"] == ["success"], ag_ui_text(seen)
        else:
            whole, text = seen["status"] == "ready", sdk_text(seen)
        assert (whole, text) == (message.complete, message.text), name
        assert [id for id, _ in seen["offered"]] == [call.id for call in message.tool_calls], name
