"""What the real AG-UI and AI SDK clients make of a whole run."""

import functools
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
from helpers import ROOT, WAIT, need_program, unavailable
from web_helpers import SyncEvents, with_fastapi

from llmevents import Run, Thinking, ToolCall
from llmevents.testing import EventRecorder, Fault, Reply
from llmevents.web import SSEBody

pytestmark = pytest.mark.browser

FOLDER = ROOT / "tests/web_clients"
A, B, C = (ToolCall(id, "weather", {"city": id}) for id in "abc")
each_client = pytest.mark.parametrize("client", ["ag-ui", "ai", "ai6"])
each_sdk = pytest.mark.parametrize("client", ["ai", "ai6"])
STOPPED_IN_THE_BROWSER = []


def say(*content, **options):
    return Reply(*content, **options).stream().run()


def whole(run):
    """Two tools overlap and end in reverse order. The third is denied."""
    a, b, c = say(Thinking("Hm."), "Looking. ", A, B, C).tool_calls
    run.emit("approved", {"by": "ada"})
    run.emit("bare")

    def fail():
        with run.tool(b, catch=OSError):
            raise OSError("SECRET")

    with run.tool(a) as tool, ThreadPoolExecutor() as pool:
        tool.progress("50%")
        pool.submit(fail).result()
        tool.result({"degrees": 3})
    with run.tool(c) as tool:
        run.on_approval_start(
            lambda e: run.bus.decide(e.stream_id, e.index, False, by="SECRET", reason="Not there.")
        )
        tool.ask().wait()
    say("Cold.")


def sub_agents(run):
    with run.tool(say(A).tool_calls[0]) as tool:
        with Run("researcher") as inner:
            with inner.tool(say("INNER", A).tool_calls[0], catch=OSError), Run("deeper"):
                raise OSError("SECRET")
            inner.emit("approved")
        say("INNER")
        tool.result("Found.")
    with Run("guard"):
        say("INNER", stop_reason="length")
    say("Done.")


def reused_ids(run):
    for number in "12":
        with run.tool(say(A).tool_calls[0]) as tool:
            tool.result(number)


def unusual_calls(run):
    """One is from an earlier turn, one is run late, and one is changed and run twice."""
    with run.tool(C) as tool:
        tool.result("earlier")
    late = say(A).tool_calls[0]
    changed = attrs.evolve(say(B).tool_calls[0], arguments={"city": "changed"})
    for call, result in [(late, "late"), (changed, "once"), (changed, "twice")]:
        with run.tool(call) as tool:
            tool.result(result)


def for_the_browser(run):
    say(C)
    with run.tool(say(A, B).tool_calls[0]) as tool:
        tool.result("3")


def fallback(run):
    say("Half", A, stop_reason="length")
    say("Whole")


def broken_off(run):
    first = Reply("Half of it", delta_size=4).stream()
    first.on_text_delta(lambda event: first.cancel())
    first.run()
    say("Whole")


def overlapping_steps(run):
    for event in Reply("One", delta_size=1).stream():
        if getattr(event, "delta", "") == "O":
            say("Two")
            say("Three")


def raises(run):
    with run.tool(say(A, B).tool_calls[0]):
        raise OSError("SECRET")


def cancelled(run):
    with run.tool(say(A, B).tool_calls[0]):
        run.cancel()


def stopped(run):
    STOPPED_IN_THE_BROWSER.append(heard := EventRecorder())
    run.subscribe(heard)
    with run.tool(say(A, B).tool_calls[0]) as tool:
        tool.on_cancel((stop := threading.Event()).set)
        tool.progress("working")
        stop.wait(WAIT)


LOOPS = {
    "whole": whole,
    "sub-agents": sub_agents,
    "reused-ids": reused_ids,
    "unusual-calls": unusual_calls,
    "for-the-browser": for_the_browser,
    "fallback": fallback,
    "broken-off": broken_off,
    "overlapping-steps": overlapping_steps,
    "empty": lambda run: None,
    "raises": raises,
    "cancelled": cancelled,
    "length": lambda run: say("Half", A, stop_reason="length"),
    "dropped": lambda run: say("Half", " of it", fault=Fault.drop(at="Half")),
    "run-stopped": stopped,
}
# AG-UI's ending, the AI SDK's finish reason, and what the user is told.
NOT_OK = {
    "raises": ("error: error", "error", "Run failed"),
    "cancelled": ("cancelled", "other", "Run stopped"),
    "length": ("error: length", "length", "Cut off: the token limit was reached"),
    "dropped": ("error: connection", "error", "Run failed"),
    "joined-late": ("error: error", "error", "Run failed"),
}


def recorded(loop):
    (run := Run()).subscribe(heard := EventRecorder())
    with run:
        loop(run)
    return heard.events


@functools.cache
def sources():
    found = {"joined-late": (events := recorded(whole))[[e.type for e in events].index("custom") :]}
    for events in (recorded(whole), recorded(sub_agents)):
        found |= {f"cut-{len(found) + n}": events[:n] for n in range(1, len(events))}
    return found


@functools.cache
def seen_by(client):
    node = need_program("node")
    if not (FOLDER / "node_modules").is_dir():
        unavailable("the npm clients are not installed. Run: npm ci --prefix tests/web_clients")

    def make_body(path):
        protocol, scene = path.split("/")
        ids = {"thread_id": "thread", "run_id": "run"} if protocol == "ag-ui" else {}
        if scene in LOOPS:
            return SSEBody(Run(), protocol, loop=LOOPS[scene], custom=["approved", "bare"], **ids)
        return SSEBody(SyncEvents(sources()[scene]), protocol, custom=["approved", "bare"], **ids)

    with with_fastapi(make_body) as url:
        command = [node, FOLDER / "read.mjs", client, url, *LOOPS, *sources()]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=100)
    assert done.returncode == 0, done.stderr
    assert "SECRET" not in done.stdout
    seen = json.loads(done.stdout)
    assert not [warning for scene in seen.values() for warning in scene["warnings"]]
    assert {scene.get("requests", 1) for scene in seen.values()} == {1}  # None is sent again.
    return seen


def succeeded(seen):
    if "endings" in seen:
        return seen["endings"] == ["success"]
    assert seen["message"]["metadata"]["complete"] == (seen["status"] == "ready")
    return seen["status"] == "ready"


def texts(seen):
    if "endings" in seen:
        said = [m.get("content") for m in seen["messages"] if m["role"] == "assistant"]
        return list(filter(None, said))
    return [part["text"] for part in seen["message"]["parts"] if part["type"] == "text"]


def calls(seen):
    """By id, the city of each call that the client holds, and what came of it."""
    if "endings" in seen:
        results = {m["toolCallId"]: m for m in seen["messages"] if m["role"] == "tool"}
        rows = [
            (
                call["id"],
                json.loads(call["function"]["arguments"])["city"],
                results.get(call["id"], {}).get("metadata", {}).get("outcome"),
                results.get(call["id"], {}).get("content"),
            )
            for message in seen["messages"]
            for call in message.get("toolCalls", [])
        ]
    else:
        outcomes = {"output-available": "ok", "output-error": "error", "output-denied": "denied"}
        rows = [
            (
                part["toolCallId"],
                part.get("input", {}).get("city"),
                outcomes.get(part["state"]),
                part.get("output") or part.get("errorText"),
            )
            for part in seen["message"]["parts"]
            if "toolCallId" in part
        ]
    assert len({row[0] for row in rows}) == len(rows)
    return {row[0]: row[1:] for row in rows}


def data(seen, name):
    return [row[1] for row in seen["data"] if row[0] == name]


@each_client
def test_a_whole_run(client):
    seen = seen_by(client)["whole"]
    assert succeeded(seen) and texts(seen) == ["Looking. ", "Cold."]
    assert calls(seen) == {
        "a": ("a", "ok", '{"degrees": 3}'),
        "b": ("b", "error", "The tool failed."),
        "c": ("c", "denied", "Not there." if client == "ag-ui" else None),
    }
    assert (data(seen, "approved"), data(seen, "bare")) == ([{"by": "ada"}], [None])
    assert data(seen, "tool_run_progress") == [{"toolCallId": "a", "delta": "50%"}]


def test_ag_ui_has_steps_and_usage():
    seen = seen_by("ag-ui")["whole"]
    roles = ["reasoning", "assistant", "tool", "tool", "tool", "assistant"]
    assert [message["role"] for message in seen["messages"]] == roles
    assert (seen["steps"], seen["pending"]) == (["step-1", "step-2"], [])
    assert seen["run"] == ["thread", "run"]
    assert [usage["inputTokens"] for usage in seen["usage"]] == [20]


@each_sdk
def test_the_ai_sdk_has_one_message_of_steps_and_runs_no_tool(client):
    seen = seen_by(client)["whole"]
    first = ["step-start", "reasoning", "text", *["tool-weather"] * 3]
    first += ["data-approval", "data-tool_run_denied"]
    assert seen["message"]["parts"][6]["data"]["decision"] == "denied"
    assert [part["type"] for part in seen["message"]["parts"]] == [*first, "step-start", "text"]
    assert (seen["offered"], seen["finishReason"]) == ([], "stop")
    assert seen["message"]["metadata"]["usage"]["inputTokens"] == 20
    assert data(seen, "tool_run_denied") == [{"toolCallId": "c", "reason": "Not there."}]


@each_client
def test_nothing_nested_passes_as_the_answer(client):
    seen = seen_by(client)["sub-agents"]
    assert succeeded(seen) and texts(seen) == ["Done."]
    assert calls(seen) == {"a": ("a", "ok", "Found.")} and not data(seen, "approved")
    said = [each for each in data(seen, "nested") if each["event"].get("text") == "INNER"]
    assert [each["toolCallId"] for each in said] == ["a", "a", None]


def test_ag_ui_is_told_of_sub_agents():
    assert seen_by("ag-ui")["sub-agents"]["subagents"] == [
        ["SUBAGENT_STARTED", "a"],
        ["SUBAGENT_STARTED", None],
        ["SUBAGENT_ERROR", "error"],
        ["SUBAGENT_FINISHED", None],
        ["SUBAGENT_STARTED", None],
        ["SUBAGENT_ERROR", "incomplete"],
    ]


@each_client
def test_each_tool_run_has_a_call_of_its_own(client):
    assert calls(seen_by(client)["reused-ids"]) == {"a": ("a", "ok", "1"), "a-2": ("a", "ok", "2")}
    assert calls(seen_by(client)["unusual-calls"]) == {
        "c": ("c", "ok", "earlier"),
        "a": ("a", "ok", "late"),
        "b": ("changed", "ok", "once"),
        "b-2": ("changed", "ok", "twice"),
    }


@each_client
def test_the_last_replys_other_calls_are_left_to_the_browser(client):
    seen = seen_by(client)["for-the-browser"]
    assert succeeded(seen)
    assert [id for id, (_, outcome, _) in calls(seen).items() if not outcome] == ["b"]
    assert (seen["pending"] if client == "ag-ui" else [id for id, _ in seen["offered"]]) == ["b"]


@each_client
@pytest.mark.parametrize(("scene", "code"), [("fallback", "length"), ("broken-off", "cancelled")])
def test_a_step_that_was_cut_off_is_marked_in_a_run_that_succeeds(client, scene, code):
    seen = seen_by(client)[scene]
    assert succeeded(seen) and texts(seen) == ["Half", "Whole"] and seen["offered"] == []
    assert [(each["step"], each["code"]) for each in data(seen, "step_incomplete")] == [(1, code)]
    if client != "ag-ui":
        assert "data-step_incomplete" in [part["type"] for part in seen["message"]["parts"]]
    elif scene == "broken-off":
        assert [m.get("metadata") for m in seen["messages"]] == [{"complete": False}, None]


@each_client
def test_steps_may_overlap_or_be_missing(client):
    overlapping, empty = seen_by(client)["overlapping-steps"], seen_by(client)["empty"]
    assert succeeded(overlapping) and texts(overlapping) == ["One", "Two", "Three"]
    assert succeeded(empty) and texts(empty) == []


@each_client
@pytest.mark.parametrize("scene", NOT_OK)
def test_a_run_that_is_not_ok_is_no_success(client, scene):
    seen, (ending, reason, words) = seen_by(client)[scene], NOT_OK[scene]
    assert not succeeded(seen)
    assert all(outcome not in (None, "ok") for _, outcome, _ in calls(seen).values())
    if client == "ag-ui":
        assert seen["endings"] == [ending]
        assert seen.get("error") == (None if scene == "cancelled" else words)
    else:
        assert (seen["finishReason"], seen["error"], seen["offered"]) == (reason, words, [])


@each_client
def test_events_that_stop_at_any_point_are_a_failure_with_nothing_open(client):
    for scene in sources():
        seen = seen_by(client)[scene]
        assert not succeeded(seen) and seen["error"] == "Run failed", scene
        assert all(outcome for _, outcome, _ in calls(seen).values()), scene


@each_client
def test_stop_in_the_browser_cancels_the_run(client):
    seen = seen_by(client)["run-stopped"]
    if client == "ag-ui":
        assert seen["endings"] == ["error: abort"] and list(calls(seen)) == ["a"]
    else:
        assert seen["isAbort"] and seen["message"]["metadata"]["complete"] is False
        assert seen["offered"] == []
    for heard in STOPPED_IN_THE_BROWSER:
        heard.wait_for("run_end")
        assert [event.outcome for event in heard.events[-2:]] == ["cancelled"] * 2
