"""The fold from events to turns, and what is built on it."""

import io
import json
import os
import stat

import attrs
import pytest
import requests
from helpers import ROOT, outcome_of
from ui_scenes import coding_turn

from llmevents import (
    Bus,
    ConfigError,
    Message,
    ModelStep,
    ProviderPart,
    Request,
    Run,
    Text,
    ToolCall,
    ToolStep,
    Transcript,
    TranscriptError,
    audit,
    to_wire,
)
from llmevents import events as ev
from llmevents.subscribers import CallRecorder, ConsoleRenderer
from llmevents.tap import Tap
from llmevents.testing import Fault, Reply, check_grammar
from llmevents.ui.layout import Layout
from llmevents.web import SSEBody

CALL = ToolCall("call_0", "restart", {"host": "a"})
SAMPLE = ROOT / "tests/data/transcript-v1.jsonl"


@pytest.fixture
def transcript(bus):
    bus.subscribe(made := Transcript())
    return made


@pytest.fixture
def ask(bus, llm_server):
    """Send a history, and get this reply to it."""

    def ask(reply, *history, **options):
        llm_server.add(reply)
        messages = [Message.user(each) if isinstance(each, str) else each for each in history]
        return outcome_of(llm_server.client(bus=bus).stream(messages, **options))

    return ask


def tools_of(turn):
    return [(s.call.name, s.state) for _, s in turn.walk() if isinstance(s, ToolStep)]


def said(messages):
    return [m.text or m.parts[0].type for m in messages]


def shown(events=(), history=None):
    layout = Layout(prompts=True)
    if history is not None:
        layout.load(history)
    for event in events:
        layout.add(event)
    layout.catch_up()
    return [piece.text for piece in layout.pieces if piece.text]


def test_calls_outside_a_run_fold_by_their_tool_calls(ask, transcript):
    first, second = ask(Reply(CALL), "One"), ask(Reply(CALL), "Two")
    ask("For one.", "One", first, Message.tool_result(CALL, "Done"))
    ask("For two.", "Two", second, Message.tool_result(CALL, "No", is_error=True))
    assert [(said(t.prompt), t.reply.text, tools_of(t)) for t in transcript.turns] == [
        (["One"], "For one.", [("restart", "returned")]),
        (["Two"], "For two.", [("restart", "error")]),
    ]
    assert [turn.usage.output_tokens for turn in transcript.turns] == [10, 10]


def test_other_tags_link_nothing(ask, transcript):
    reply = ask(Reply(CALL), "Go", metadata={"user": 1})
    ask("Done.", "Go", reply, Message.tool_result(CALL, "Yes"), metadata={"user": 2})
    assert [tools_of(turn)[0][1] for turn in transcript.turns] == ["requested", "returned"]


def test_a_sub_agent_is_neither_the_prompt_nor_history(ask, bus, transcript, event_recorder):
    with Run(bus=bus):
        reply = ask(Reply(CALL), "Go")
        ask("Found.", "INTERNAL")
        ask("Done.", "Go", reply, Message.tool_result(CALL, "Found."))
    assert said(transcript.turns[0].prompt) == ["Go"]
    assert said(transcript.history()) == ["Go", "tool_call", "tool_result", "Done."]
    lines = shown(event_recorder.events)
    assert "Prompt: INTERNAL" in lines and "← restart returned" in lines


def test_the_answer_after_a_summary_is_history(ask, bus, transcript):
    with Run(bus=bus):
        ask(Reply(CALL), "Go")
        ask("A summary.", "Summarise this")
        ask("Done.", "A summary.")
    assert said(transcript.history()) == ["Go", "tool_call", "tool_result", "Done."]


def test_a_refused_question_is_left_out_and_is_not_the_next_prompt(ask, transcript):
    ask(Reply.http_error(400), "Too long")
    ask("Fine.", "Too long", "Short")
    assert [(said(turn.prompt), turn.outcome) for turn in transcript.turns] == [
        (["Too long"], "error"),
        (["Short"], "ok"),
    ]
    assert said(transcript.history()) == ["Short", "Fine."]


def test_a_stop_in_a_tool_has_one_label_and_a_known_bill(bus, llm_server, transcript):
    bus.subscribe(bill := CallRecorder(prices=lambda record: 1))
    bus.subscribe(ConsoleRenderer(output := io.StringIO()))
    llm_server.add(Reply(CALL, attrs.evolve(CALL, id="other")))
    client = llm_server.client(bus=bus, model="m")
    with Run(bus=bus) as run:
        client.stream("Go").run()
        with run.tool(CALL):
            run.cancel()
        client.stream("Never sent").run()
    (turn,) = transcript.turns
    assert sorted(state for _, state in tools_of(turn)) == ["cancelled", "unknown"]
    assert sum(isinstance(step, ModelStep) for step in turn.steps) == bill.totals["m"].cost == 1
    assert output.getvalue().count("[Run stopped]") == 1 and "[Stopped" not in output.getvalue()
    assert [m.role for m in transcript.history()] == ["user", "assistant", "tool", "tool"]
    assert len(to_wire(transcript.history(), "anthropic", model="m")["messages"]) == 3


def test_an_sdks_retry_is_one_step_and_no_failure(bus, llm_server, transcript, event_recorder):
    llm_server.add(Reply.http_error(503), "Hello")
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    with Tap(bus):
        for _ in range(2):
            requests.post(f"{llm_server.url}/v1/chat/completions", json=body)
    (turn,) = transcript.turns
    (step,) = turn.steps
    assert (turn.outcome, len(step.retries), len(step.failed_calls)) == ("ok", 1, 1)
    assert [line.split()[0] for line in shown(event_recorder.events)] == [
        "You:",
        "Retrying",
        "Hello",
    ]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (
            {"mcp_call": {"id": "m", "name": "drop", "arguments": "{}", "output": "x"}},
            ("drop", "ok"),
        ),
        ({"mcp_call": {"id": "m", "name": "drop", "error": "No"}}, ("drop", "error")),
        ({"web_search_call": {"id": "w", "status": "completed"}}, ("web_search", "ok")),
        ({"server_tool_use": {"id": "s", "name": "web_fetch"}}, ("web_fetch", "unknown")),
        (
            {
                "server_tool_use": {"id": "s", "name": "web_search", "input": {"query": "x"}},
                "web_search_tool_result": {"tool_use_id": "s", "content": {"error_code": "busy"}},
            },
            ("web_search", "error"),
        ),
        (
            {"executableCode": {"code": "1"}, "codeExecutionResult": {"outcome": "OUTCOME_OK"}},
            ("code_execution", "ok"),
        ),
    ],
)
def test_tools_that_the_provider_ran(parts, expected):
    reply = Message.assistant(*(ProviderPart(kind, data) for kind, data in parts.items()))
    (turn,) = Transcript([Message.user("Go"), reply]).turns
    assert tools_of(turn) == [expected] and turn.steps[-1].by_provider


def test_messages_come_back_as_they_were_given():
    history = [
        Message.system("Be brief."),
        *coding_turn()[1],
        Message.user("More"),
        Message.assistant("No."),
    ]
    transcript = Transcript(history)
    assert transcript.history() == history and len(transcript.turns) == 2
    assert said(transcript.rewind()[0].prompt) == ["More"] and transcript.history() == history[:-2]
    with pytest.raises(ConfigError, match="cannot rewind 2 turns: there are 1"):
        transcript.rewind(2)


def whole_turn():
    transcript = Transcript()
    for event in coding_turn()[0]:
        transcript.add(event)
    return transcript


def test_what_is_loaded_is_what_was_saved(tmp_path):
    transcript, path = whole_turn(), tmp_path / "chat.json"
    transcript.save(path)
    assert os.name != "posix" or stat.S_IMODE(path.stat().st_mode) == 0o600
    for encoding in ("utf-8-sig", "utf-16", "utf-8"):
        (copy := tmp_path / "copy.json").write_text(path.read_text("utf-8"), encoding)
        assert Transcript.load(copy).turns == transcript.turns
    check_grammar(events := Transcript.load(path).events())
    assert shown(history=Transcript.load(path)) == shown(events)
    assert any("denied" in line for line in shown(events))


def test_the_stored_sample_opens():
    """Never write the sample again."""
    (turn,) = Transcript.load(SAMPLE).turns
    assert turn.outcome == "ok" and turn.prompt[0].text.startswith("test_backoff")
    assert tools_of(turn) == tools_of(whole_turn().turns[0])
    assert "FAILED" in next(s.output for s in turn.steps if isinstance(s, ToolStep) and s.output)


def test_a_turn_can_be_saved_or_joined_at_any_event(tmp_path):
    events = coding_turn()[0]
    live, whole = Transcript(), [line.split(" · ")[0] for line in shown(events)]
    for place, event in enumerate(events[:-1]):
        live.add(event)
        if place % 23 == 0:
            live.save(tmp_path / "chat.json")
            loaded = Transcript.load(tmp_path / "chat.json")
            check_grammar(loaded.events())
            assert loaded.turns[0].is_unfinished and live.turns[0].outcome is None
            assert [line.split(" · ")[0] for line in shown(events, history=live)] == whole


def test_the_file_grows_with_the_turns_and_not_with_their_square(tmp_path):
    def size(count):
        pairs = ((Message.user(f"Q{n:04}"), Message.assistant(f"A{n:04}")) for n in range(count))
        Transcript([m for pair in pairs for m in pair]).save(path := tmp_path / f"{count}.json")
        assert len(Transcript.load(path).history()) == 2 * count
        return path.stat().st_size

    assert size(200) < 2.05 * size(100)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:-40], "is damaged"),
        (lambda text: "".join(text.splitlines(True)[:-1]), "of its .* lines"),
        (lambda text: "[1]", "not a saved transcript"),
        (lambda text: text.replace('"version":1', '"version":2'), "upgrade llmevents"),
        (lambda text: text.replace('"seq":0', '"seq":[]'), "damaged at line"),
        (lambda text: text.replace('"request":0', '"request":99'), "damaged at line"),
    ],
)
def test_a_damaged_file_is_named_and_kept(tmp_path, damage, words):
    (path := tmp_path / "chat.json").write_text(text := damage(SAMPLE.read_text("utf-8")), "utf-8")
    for use in (Transcript.load, Transcript().save):
        with pytest.raises(TranscriptError, match=words):
            use(path)
    assert path.read_text("utf-8") == text and os.listdir(tmp_path) == ["chat.json"]


def test_an_observer_keeps_nothing():
    transcript = Transcript(keep=False)
    transcript.add(ev.RunStart("r", 0, 0.0))
    request = Request(model="m", messages=(Message.user("Hi"),))
    for number in range(1000):
        for event in Reply("Hi").stream(stream_id=str(number)):
            if event.type == "message_start":
                event = attrs.evolve(event, request=request, parent_id="r")
            update = transcript.add(event)
    assert transcript.turns == [] and len(update.turn.steps) <= 128 and update.step.request is None


def test_a_logs_turns(ask, bus, transcript, tmp_path):
    with audit.AuditLog(path := tmp_path / "audit.jsonl") as log, bus.subscribe(log):
        reply = ask(Reply(CALL), "Go", metadata={"user": 17})
        ask("Other.", "Hi", metadata={"user": 18})
        ask("Done.", "Go", reply, Message.tool_result(CALL, "Yes"), metadata={"user": 17})
    assert list(audit.turns(path)) == transcript.turns[::-1]
    assert list(audit.turns(path, where={"user": "17"})) == transcript.turns[:1]
    assert list(audit.turns(path, until="2020-01-01")) == []


def test_commentary_is_set_apart():
    reply = Message.assistant(Text("Let me see.", commentary=True), Text("Yes."))
    events, console = Transcript([Message.user("Hi"), reply]).events(), io.StringIO()
    list(map(ConsoleRenderer(console).on_any, events))
    assert shown(events)[1:] == console.getvalue().splitlines()[:2] == ["Let me see.", "Yes."]


def test_a_browser_gets_a_frameworks_tool_as_returned(llm_server):
    def chunks(protocol):
        def loop(run):
            client, question = llm_server.client(bus=bus), Message.user("Go")
            reply = client.stream([question]).run()
            client.stream([question, reply, Message.tool_result(CALL, "Yes")]).run()

        llm_server.add(Reply(CALL), "Done.")
        body = b"".join(SSEBody(Run(bus=(bus := Bus())), protocol, loop=loop)).decode()
        return [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: {")]

    (result,) = (c for c in chunks("ag-ui") if c["type"] == "TOOL_CALL_RESULT")
    assert (result["content"], result["metadata"]) == ("Yes", {"outcome": "returned"})
    types = [chunk["type"] for chunk in chunks("ai-sdk")]
    assert "tool-output-available" in types and "tool-output-error" not in types


def test_cancelling_by_id_and_reading_by_iteration(bus):
    with bus.events() as reader, Run(bus=bus) as run:
        assert bus.cancel(run.id) and run.cancelled and not bus.cancel("other")
        assert [event.type for event in reader.take(0)] == ["run_start"]
    assert not bus.cancel(run.id) and list(reader) == []


@pytest.mark.parametrize("earlier", [(), ("Hi", Message.assistant("Hello"))])
def test_a_guard_that_comes_first_is_not_the_prompt(earlier, ask, bus, transcript):
    with Run(bus=bus):
        with Run("guard"):
            ask("Safe.", "Is this safe: Why?")
        ask("Because.", *earlier, "Why?")
    assert said(transcript.history()) == ["Why?", "Because."]


def test_a_tool_may_come_before_the_first_call(ask, bus, transcript):
    with Run(bus=bus) as run:
        with run.tool(CALL) as tool:
            tool.result(ask("Notes.", "Search").text)
        ask("Because.", "Why?")
    assert said(transcript.history()) == ["Why?", "Because."]


def test_results_alone_answer_a_reply_that_the_provider_holds(ask, transcript):
    reply = ask(Reply(CALL), "Go")
    ask("Done.", Message.tool_result(CALL, "Yes"), extra_body={"previous_response_id": reply.id})
    assert [tools_of(turn) for turn in transcript.turns] == [[("restart", "returned")]]
    assert said(transcript.history()) == ["Go", "tool_call", "tool_result", "Done."]


def test_a_question_that_is_asked_again_replaces_its_broken_answer(ask, transcript):
    ask(Reply("Because of", fault=Fault.drop(at="Because")), "Why?")
    ask("Because.", "Why?")
    assert said(transcript.history()) == ["Why?", "Because."]


def test_a_call_that_is_approved_in_a_later_run_is_one_step(ask, bus, transcript):
    with Run(bus=bus):
        reply = ask(Reply(CALL), "Go")
    with Run(bus=bus) as run:
        with run.tool(reply.tool_calls[0]) as tool:
            tool.result("Yes")
        ask("Done.", "Go", reply, tool.message)
    assert [tools_of(turn) for turn in transcript.turns] == [[], [("restart", "ok")]]
    assert said(transcript.history()) == ["Go", "tool_call", "tool_result", "Done."]


def test_a_later_system_message_keeps_its_place():
    later = [Message.system("In French."), Message.user("More"), Message.assistant("Non.")]
    history = [Message.user("Hi"), Message.assistant("Hello"), *later]
    assert Transcript(history).history() == history


def test_leaving_a_readers_loop_loses_nothing(bus):
    with bus.events() as reader:
        Reply("Hi").stream(bus=bus).run()
        reader.finish()
        check_grammar([next(iter(reader)), *reader])
