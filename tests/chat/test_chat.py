"""`Chat` over a client, typed functions and a function of the user's."""

import asyncio
import dataclasses
import datetime
import functools
import gc
import json
import os
import threading
import time
from typing import Annotated, Literal

import openai
import pydantic
import pytest
from helpers import WAIT, run_python

from llmevents import (
    AsyncClient,
    Chat,
    ConfigError,
    Image,
    Tool,
    ToolCall,
    ToolStep,
    Transcript,
    TranscriptError,
    audit,
    current_tool,
)
from llmevents.testing import FakeServer, Fault, Reply, check_grammar

ADD = ToolCall("c1", "add", {"a": 1})


def add(a: int, b: int = 2) -> int:
    """Add two numbers."""
    return a + b


def states(turn):
    return [step.state for step in turn.steps if isinstance(step, ToolStep)]


def said(request):
    return [message["content"] for message in request.json["messages"]]


@pytest.fixture
def chat(llm_server, bus, event_recorder):
    chats = []

    def make(*replies, client=None, **options):
        llm_server.add(*replies)
        chats.append(Chat(client or llm_server.client(bus=bus, max_retries=0), bus=bus, **options))
        return chats[-1]

    yield make
    for each in chats:
        each.close()
    if event_recorder.events:
        check_grammar(event_recorder.events)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_turn_with_a_tool_and_the_next(is_async, chat, llm_server, bus):
    async def turns():
        return [await talk.send(text) for text in ("Add.", "Thanks.")]

    client = (
        AsyncClient("openai-chat", model="m", base_url=llm_server.url, api_key="made-up", bus=bus)
        if is_async
        else None
    )
    talk = chat(Reply(ADD), "Three.", "Bye.", tools=[add], system="Be brief.", client=client)
    first, second = asyncio.run(turns())
    assert (first.outcome, states(first), second.reply.text) == ("ok", ["ok"], "Bye.")
    assert said(llm_server.requests[2]) == ["Be brief.", "Add.", None, "3", "Three.", "Thanks."]


def test_what_goes_wrong_with_a_tool_goes_back_to_the_model(chat, llm_server):
    def fail() -> None:
        raise SystemExit("the disk is gone")

    calls = [("add", {"a": "x"}), ("add", {"a": 1, "c": 1}), ("sub", {}), ("fail", {})]
    broken = Reply(ToolCall("b", "add", raw_arguments='{"a": 1,,}'))
    reply = Reply(*(ToolCall(f"c{n}", *call) for n, call in enumerate(calls)))
    talk = chat(broken, reply, "Sorry.", "Bye.", tools=[add, fail], approve={"add"})
    turn = talk.send("Go.").result(WAIT)
    assert (turn.outcome, states(turn)) == ("ok", ["error"] * 5)
    assert "not a JSON object" in str(said(llm_server.requests[1]))
    for told, words in zip(
        said(llm_server.requests[2])[-4:],
        ["`int`", "no argument 'c'", "add, fail", "disk is gone"],
        strict=True,
    ):
        assert words in told
    assert talk.transcript.history()[-1].text == "Sorry."


def test_the_calls_of_one_reply_run_together(chat):
    all_here = threading.Barrier(40, timeout=WAIT)

    def meet() -> int:
        return all_here.wait()

    talk = chat(Reply(*(ToolCall(f"c{n}", "meet") for n in range(40))), "Met.", tools=[meet])
    assert states(talk.send("Go.").result(WAIT)) == ["ok"] * 40


def test_reaching_max_steps_is_not_ok(chat, llm_server):
    turn = chat(lambda request: Reply(ADD), tools=[add], max_steps=3).send("Go.").result(WAIT)
    assert (turn.outcome, turn.detail, len(llm_server.requests)) == (
        "incomplete",
        "it reached its limit of 3 steps",
        3,
    )


def test_a_refused_question_does_not_end_the_chat(chat, llm_server):
    talk = chat(Reply.http_error(400, "the prompt is too long"), "Hello.")
    assert talk.send("x" * 1000).result(WAIT).outcome == "error"
    assert talk.send("Hi", Image(data=b"\x89PNG\r\n\x1a\n")).result(WAIT).outcome == "ok"
    ((text, image),) = said(llm_server.requests[1])
    assert (text["text"], image["type"]) == ("Hi", "image_url")


def test_stop_then_send_at_once_regenerate_and_edit(chat, llm_server):
    talk = chat(Reply("Once upon", fault=Fault.stall()), "One.", "Two.", "Three.")
    talk.bus.on_text_delta(lambda event: heard.set())
    heard, first = threading.Event(), talk.send("Story.")
    assert heard.wait(WAIT)
    with pytest.raises(ConfigError, match="under way"):
        talk.send("Too soon.")
    talk.stop()
    assert talk.send("Go on.").result(WAIT).reply.text == "One."
    assert first.result().outcome == "cancelled" and llm_server.requests[0].hung_up.wait(WAIT)
    assert talk.regenerate().result(WAIT).reply.text == "Two."
    assert said(llm_server.requests[2]) == said(llm_server.requests[1])
    talk.rewind(2)
    talk.send("Poem.").result(WAIT)
    assert said(llm_server.requests[3]) == ["Poem."]


def test_closing_ends_an_approval_and_a_tool_that_hangs(chat):
    def hang() -> None:
        current_tool().progress("Working")
        released.wait(WAIT)

    talk = chat(Reply(ADD, ToolCall("c2", "hang")), tools=[add, hang], approve={"add"})
    working, released = threading.Event(), threading.Event()
    talk.bus.on_tool_run_progress(lambda event: working.set())
    pending = talk.send("Go.")
    assert working.wait(WAIT)
    talk.close()
    released.set()
    assert (pending.result(0).outcome, states(pending.result(0))) == (
        "cancelled",
        ["cancelled", "unknown"],
    )


def test_another_client_is_heard_on_the_chats_bus(chat, bus, tmp_path):
    talk = chat("One.")
    with FakeServer("Two.") as other, audit.AuditLog(tmp_path / "log") as log, bus.subscribe(log):
        talk.send("First.").result(WAIT)
        talk.client = other.client("anthropic")
        talk.send("Second.").result(WAIT)
    assert [turn.reply.text for turn in audit.turns(tmp_path / "log")] == ["One.", "Two."]
    assert len(other.requests[0].json["messages"]) == 3


def test_a_handler_can_send_the_next_turn(chat):
    talk, done = chat("One.", "Two."), threading.Event()
    talk.bus.on_run_end(
        lambda e: talk.send("More.") and None if len(talk.transcript.turns) == 1 else done.set()
    )
    talk.send("Go.")
    assert done.wait(WAIT) and len(talk.transcript.history()) == 4


def test_a_function_takes_the_turn_and_only_its_calls_are_heard(chat, llm_server, event_recorder):
    sdk = openai.OpenAI(base_url=llm_server.url, api_key="made-up")

    def ask(text):
        return sdk.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])

    def take_turn(run, history):
        (stranger := threading.Thread(target=ask, args=["SECRET"])).start()
        stranger.join()
        ask(history[-1].text)

    talk = chat(
        "Not ours.",
        "Ours.",
        "Not ours.",
        Reply(fault=Fault.stall_before_headers()),
        client=take_turn,
    )
    assert talk.send("Hi").result(WAIT).reply.text == "Ours."
    pending = talk.send("Again")
    llm_server.wait_for_request(4)
    talk.stop()
    assert pending.result(WAIT).outcome == "cancelled" and "SECRET" not in str(
        event_recorder.events
    )
    assert [message.text for message in talk.transcript.history()] == ["Hi", "Ours."]


def test_a_chat_is_saved_by_appending_and_reopened(chat, llm_server, tmp_path):
    path = tmp_path / "chat.json"
    talk = chat(Reply(ADD), "Three.", "Four.", "Five.", tools=[add], path=path)
    talk.send("Add.").result(WAIT)
    before, inode = path.read_bytes().partition(b"\n")[2], path.stat().st_ino
    again = chat(tools=[add], path=path)
    assert again.transcript.turns == talk.transcript.turns and again.id == talk.id
    again.send("SECRET").result(WAIT)
    assert path.stat().st_ino == inode and before in path.read_bytes()
    with pytest.raises(TranscriptError, match="something else has changed"):
        talk.send("Behind its back.").result(WAIT)
    again.rewind()
    again.send("More.").result(WAIT)
    assert (
        Transcript.load(path).turns == again.transcript.turns and b"SECRET" not in path.read_bytes()
    )


KILLED = """
import os, signal, sys
from llmevents import Chat, ToolCall
from llmevents.testing import FakeServer, Reply
def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)
chat = Chat(FakeServer("One.", Reply(ToolCall("c", "die"))).client(), tools=[die], path=sys.argv[1])
chat.send("First.").result()
chat.send("Second.").result()
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("torn", [b"", b'{"type":"custom","data":"\xe2\x98'])
def test_after_kill_9_every_finished_turn_is_there(torn, chat, tmp_path):
    path = tmp_path / "chat.json"
    assert run_python("-c", KILLED, path).returncode == -9
    path.write_bytes(path.read_bytes() + torn)
    chat("Three.", path=path).send("Third.").result(WAIT)
    first, second, third = Transcript.load(path).turns
    assert (first.reply.text, third.reply.text) == ("One.", "Three.")
    assert second.is_unfinished and (second.prompt[0].text, states(second)) == (
        "Second.",
        ["unknown"],
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [add], "approve": {"ad"}}, "add"),
        ({"tools": [add, add]}, "two tools"),
        ({"tools": [Tool("add")]}, "the function itself"),
        ({"tools": [lambda: 1]}, "pass name="),
        ({"sytem": "Hi"}, "system"),
        ({"client": print, "tools": [add]}, "its own tools"),
    ],
)
def test_mistakes_are_named(options, words, chat):
    with pytest.raises(ConfigError, match=words):
        chat(**options)


def test_an_empty_message_is_refused(chat):
    with pytest.raises(ConfigError, match="empty"):
        chat().send(" \n")


@dataclasses.dataclass
class Place:
    city: str


def test_a_functions_schema_and_arguments():
    def plan(
        key,
        place: Place,
        day: Annotated[datetime.date, "Local"],
        how: Literal["bus"] = "bus",
        via: list[str] = [],  # noqa: B006
    ):
        """Plan a trip."""

    tool = Tool.from_function(functools.partial(plan, key="SECRET"))
    assert (tool.name, tool.description, tool.parameters["required"]) == (
        "plan",
        "Plan a trip.",
        ["place", "day"],
    )
    assert tool.parameters["properties"]["day"]["description"] == "Local"
    assert "SECRET" not in json.dumps(tool.parameters)
    given = {"place": {"city": "Oslo"}, "day": "2026-01-02"}
    assert tool.check(given) == {
        "place": Place("Oslo"),
        "day": datetime.date(2026, 1, 2),
        "how": "bus",
        "via": [],
    }


def test_pydantics_constraints_are_checked():
    def wait(seconds: Annotated[int, pydantic.Field(le=60)], times: int = pydantic.Field(1, gt=0)):
        pass

    tool = Tool.from_function(wait)
    assert tool.check({"seconds": 1}) == {"seconds": 1, "times": 1}
    with pytest.raises(ValueError, match="60"):
        tool.check({"seconds": 61})


def test_a_result_that_cannot_be_sent_does_not_end_the_chat(chat, llm_server):
    def draw() -> Image:
        return Image(data=b"<svg/>", media_type="image/svg+xml")

    def read() -> str:
        return "x" * 100_000

    replies = (
        Reply(ToolCall("a", "draw")),
        Reply(ToolCall("b", "read")),
        Reply.http_error(400),
        "Hello.",
    )
    talk = chat(*replies, tools=[draw, read], client=llm_server.client("anthropic"))
    assert [talk.send(text).result(WAIT).outcome for text in ("Go.", "Hi.")] == ["error", "ok"]
    sent = json.dumps(llm_server.requests[-1].json)
    assert "cannot be shown" in sent and "The rest is left out" in sent and len(sent) < 5000


def test_regenerating_loses_no_answer_to_a_failure_and_may_follow_a_stop(chat, tmp_path):
    talk = chat(
        "Good.", Reply.http_error(401), lambda request: Reply("Better."), path=tmp_path / "chat"
    )
    talk.send("Hi").result(WAIT)
    assert talk.regenerate().result(WAIT).outcome == "error"
    assert [m.text for m in Transcript.load(tmp_path / "chat").history()] == ["Hi", "Good."]
    talk.send("More"), talk.stop()
    talk.regenerate().result(WAIT)
    assert [m.text for m in talk.transcript.history()] == ["Hi", "Good.", "More", "Better."]


def test_in_mid_answer_the_file_is_one_chats_and_holds_no_half_block(chat, tmp_path):
    talk, heard = (
        chat(Reply("Half", fault=Fault.stall()), path=tmp_path / "chat"),
        threading.Event(),
    )
    talk.bus.on_text_delta(lambda event: heard.set())
    talk.send("Hi")
    assert heard.wait(WAIT) and Transcript.load(tmp_path / "chat").history() == []
    with pytest.raises(TranscriptError, match="another chat"):
        chat(path=tmp_path / "chat").send("Mine.")


def test_an_async_tool_cannot_end_the_chats_loop(chat):
    async def leave(how: str) -> None:
        raise SystemExit(2) if how == "exit" else asyncio.CancelledError

    calls = [ToolCall(how, "leave", {"how": how}) for how in ("exit", "cancel")]
    turn = chat(Reply(*calls), "Sorry.", tools=[leave]).send("Go.").result(WAIT)
    assert (turn.outcome, states(turn)) == ("ok", ["error", "error"])


def test_a_reworded_prompt_keeps_its_answer_and_not_a_title(chat, llm_server):
    def take_turn(run, history):
        for text in (f"Context. {history[-1].text}", "Write a title."):
            llm_server.client(bus=run.bus).chat(text)

    talk = chat("Answer.", "Title.", client=take_turn)
    talk.send("Hi").result(WAIT)
    assert [message.text for message in talk.transcript.history()] == ["Hi", "Answer."]


def test_regenerating_after_a_failed_attempt_still_replaces_the_answer(chat, llm_server):
    talk = chat("First.", Reply.http_error(401), lambda request: Reply("Third."))
    talk.send("Hi").result(WAIT)
    talk.regenerate().result(WAIT)
    talk.regenerate().result(WAIT)
    assert said(llm_server.requests[-1]) == ["Hi"]
    assert [turn.reply.text for turn in talk.transcript.turns] == ["Third."]


def test_approve_with_no_tools_points_to_a_frameworks_agent():
    with pytest.raises(ConfigError, match=r"has no tools.*FrameworkAgent\("):
        Chat(lambda run, history: None, approve={"delete"})


def test_a_plain_function_keeps_its_thread_unless_it_is_stuck():
    threads, entered, released = [], threading.Event(), threading.Event()

    def take_turn(run, history):
        threads.append(threading.current_thread())
        if history[-1].text == "Hang":
            entered.set()
            released.wait(WAIT)

    with Chat(take_turn) as chat:
        chat.send("One").result(WAIT)
        chat.send("Hang")
        assert entered.wait(WAIT)
        chat.stop()
        assert chat.send("Three").result(WAIT).outcome == "ok"
        released.set()
    assert threads[0] is threads[1] is not threads[2]
    for thread in threads:
        thread.join(WAIT)
        assert not thread.is_alive()


def test_a_dropped_chat_leaves_no_thread():
    threads = []
    Chat(lambda run, history: threads.append(threading.current_thread())).send("Hi").result(WAIT)
    deadline = time.monotonic() + WAIT
    while threads[0].is_alive() and time.monotonic() < deadline:
        gc.collect()
        threads[0].join(0.05)
    assert not threads[0].is_alive()
