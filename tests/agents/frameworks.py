"""`observe` with the real frameworks. `.ci/frameworks` runs this file, and `make test` does not."""

import asyncio
import base64
import concurrent.futures
import contextlib
import json
import operator
import sys
import threading
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from framework_drivers import DRIVERS, LangGraph, OpenAiAgents, PydanticAi, Strands

# isort: split
import agents
import openai
import pydantic_ai
import strands
from helpers import WAIT
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command
from strands.session import FileSessionManager

from llmevents import (
    Bus,
    Chat,
    ConfigError,
    Image,
    Message,
    ModelStep,
    Run,
    Stopped,
    ToolCall,
    ToolStep,
    Transcript,
    audit,
    current_tool,
)
from llmevents.agents import FrameworkAgent, observe
from llmevents.tap import Tap
from llmevents.testing import EventRecorder, Fault, Reply, check_grammar

pytestmark = pytest.mark.filterwarnings("ignore")
each_framework = pytest.mark.parametrize("driver", DRIVERS, ids=repr)
each_way = pytest.mark.parametrize("how", ["sync", "async", "streamed"])
READ = ToolCall("c1", "read", {"path": "a"})
DELETE = ToolCall("c2", "delete", {"path": "a"})
MCP = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}


class World:
    """A tapped bus with a transcript and an audit log, and two tools that say when they ran."""

    def __init__(self, server, path):
        self.server, self.path, self.ran = server, path, []
        self.bus, self.transcript, self.recorder = (
            Bus(on_error="raise"),
            Transcript(),
            EventRecorder(),
        )
        self.bus.subscribe(self.transcript)
        self.bus.subscribe(self.recorder)

        def read(path: str) -> str:
            self.ran.append("read")
            if tool := current_tool():
                tool.progress("Reading")
            return f"The text of {path}."

        def delete(path: str) -> str:
            self.ran.append("delete")
            return "Deleted."

        self.tools = [read, delete]

    def agent(self, driver, *replies, tools=None, approve=(), **options):
        self.server.add(*replies)
        return observe(
            driver.make(self.server.url, tools or self.tools, **options), approve=approve
        )

    @contextlib.contextmanager
    def listening(self, **options):
        with audit.AuditLog(self.path) as log, self.bus.subscribe(log), Tap(self.bus, **options):
            yield

    @contextlib.contextmanager
    def turn(self, **options):
        with self.listening(**options), Run(bus=self.bus) as run:
            yield run

    def decide(self, allowed):
        self.bus.on_approval_start(
            lambda e: self.bus.decide(
                e.stream_id, e.index, allowed, by="staff-3", reason=None if allowed else "Keep it."
            )
        )

    def check(self, outcome, *states):
        """The last turn is the same in the transcript and the audit log."""
        check_grammar(self.recorder.events)
        assert audit.verify(self.path).ok
        for turn in (self.transcript.turns[-1], list(audit.turns(self.path))[-1]):
            found = sorted(f"{tool.call.name} {tool.state}" for tool in tools_of(turn))
            assert (turn.outcome, found) == (outcome, sorted(states))
        return self.transcript.turns[-1]


def tools_of(turn):
    return [step for _, step in turn.walk() if isinstance(step, ToolStep)]


@pytest.fixture
def world(llm_server, tmp_path):
    return World(llm_server, tmp_path / "calls.jsonl")


@each_way
@each_framework
def test_a_whole_turn_with_parallel_tools_and_an_approval(driver, how, world):
    agent = world.agent(driver, Reply(READ, DELETE), "Done.", approve={"delete"})
    world.decide(True)
    with world.turn():
        assert driver.run(agent, how) == "Done."
    turn = world.check("ok", "read ok", "delete ok")
    delete, read = sorted(tools_of(turn), key=lambda tool: tool.call.name)
    assert (read.output, read.result.content[0].text, read.approval) == (
        "Reading",
        "The text of a.",
        None,
    )
    assert (delete.approval.by, delete.call.arguments) == ("staff-3", {"path": "a"})


@each_way
@each_framework
def test_a_failing_tool_fails_as_it_would_without_us(driver, how, world):
    def read(path: str) -> str:
        raise OSError("the disk is gone")

    def result_of(agent):
        try:
            return driver.run(agent, how)
        except OSError as error:
            return error.args

    world.server.add(Reply(READ), "Sorry.")
    expected = result_of(driver.make(world.server.url, [read]))
    is_hidden, told = expected == "Sorry.", world.server.requests[-1].json
    if not is_hidden:
        world.server.client().chat("Take the reply that is left.")
    agent = world.agent(driver, Reply(READ), "Sorry.", tools=[read])
    with world.turn():
        assert result_of(agent) == expected
    (tool,) = tools_of(world.check("ok", "read error"))
    assert "the disk is gone" in tool.result.content[0].text
    assert world.server.requests[-1].json == told


@each_way
@each_framework
def test_a_denial(driver, how, world):
    agent = world.agent(
        driver, Reply(DELETE), "I kept it.", approve=lambda call: call.arguments["path"] == "a"
    )
    world.decide(False)
    with world.turn():
        assert driver.run(agent, how) == "I kept it."
    world.check("ok", "delete denied")
    assert world.ran == [] and "Keep it." in json.dumps(world.server.requests[-1].json)


@each_framework
@pytest.mark.parametrize("raise_on_cut", [False, True])
def test_a_cut_answer(driver, raise_on_cut, world):
    agent = world.agent(driver, Reply("Half an answer", fault=Fault.cut("Half")))
    answer = None
    with world.turn(raise_on_cut=raise_on_cut), contextlib.suppress(Exception):
        answer = driver.run(agent, "streamed")
    world.check("incomplete")
    assert answer is None or not raise_on_cut


@each_way
@each_framework
def test_a_sub_agent_is_under_its_tool(driver, how, world):
    inner = world.agent(
        driver, Reply(ToolCall("c0", "research", {})), Reply(READ), "Found.", "Done."
    )

    async def research() -> str:
        return await driver.whole(inner, "Look.")

    def research_in_step() -> str:
        return driver.sync(inner, "Look.")

    research_in_step.__name__ = "research"
    is_sync = isinstance(driver, LangGraph) and how == "sync"
    agent = world.agent(driver, tools=[research_in_step if is_sync else research])
    with world.turn():
        assert driver.run(agent, how) == "Done."
    turn = world.check("ok", "research ok", "read ok")
    outer, read = tools_of(turn)
    assert read.parent.parent is outer and [m.text for m in turn.prompt] == ["Go."]
    assert sum(isinstance(step, ModelStep) for step in outer.steps) == 2


@each_way
@each_framework
@pytest.mark.parametrize(
    "fault", [Fault.stall_before_headers(), Fault.stall()], ids=["headers", "text"]
)
def test_stop_in_a_call(driver, how, fault, world):
    agent = world.agent(driver, Reply("Half an answer", fault=fault), "Again.")
    with world.turn() as run:
        threading.Thread(
            target=lambda: (world.server.wait_for_request().stalled.wait(WAIT), run.cancel())
        ).start()
        driver.run(agent, how)
        pytest.fail("the agent went on")
    world.check("cancelled")
    (request,) = world.server.requests
    assert request.hung_up.wait(WAIT)


@each_way
@each_framework
@pytest.mark.parametrize(
    ("moment", "states"),
    [
        ("tool_call_start", []),
        ("message_end", ["delete unknown"]),
        ("approval_start", ["delete cancelled"]),
        ("approval_end", ["delete cancelled"]),
    ],
)
def test_stop_before_a_tool(driver, how, moment, states, world):
    agent = world.agent(driver, Reply(DELETE), "Done.", approve={"delete"})
    if moment == "approval_end":
        world.decide(True)
    with world.turn() as run:
        getattr(run, f"on_{moment}")(lambda event: run.cancel())
        driver.run(agent, how)
        pytest.fail("the agent went on")
    world.check("cancelled", *states)
    assert world.ran == [] and len(world.server.requests) == 1


@each_way
@each_framework
@pytest.mark.parametrize("kind", ["async", "heeds", "ignores"])
def test_stop_in_a_tool(driver, how, kind, world):
    released = threading.Event()

    async def waits(path: str) -> str:
        current_tool().progress("Working")
        await asyncio.Event().wait()

    def blocks(path: str) -> str:
        if kind == "heeds":
            current_tool().on_cancel(released.set)
        current_tool().progress("Working")
        released.wait(WAIT)
        return "Half of it."

    if isinstance(driver, LangGraph) and how == "sync" and kind != "heeds":
        pytest.skip("invoke() runs only plain functions, and waits for them")
    tool = waits if kind == "async" else blocks
    tool.__name__ = "read"
    agent = world.agent(driver, Reply(READ), "Done.", tools=[tool])
    with world.turn() as run:
        run.on_tool_run_progress(lambda event: run.cancel())
        run.on_tool_run_end(lambda event: released.set())
        driver.run(agent, how)
        pytest.fail("the agent went on")
    world.check("cancelled", "read unknown" if kind == "ignores" else "read cancelled")
    assert len(world.server.requests) == 1


@each_framework
def test_outside_a_run_nothing_changes(driver, world):
    agent = world.agent(driver, Reply(DELETE), "Done.", approve={"delete"})
    assert (driver.run(agent, "async"), world.ran) == ("Done.", ["delete"])


@pytest.mark.parametrize("driver", DRIVERS[:3], ids=repr)  # A Strands agent is one conversation.
def test_one_agent_serves_many_runs(driver, world):
    calls = [Reply(ToolCall("c1", "delete", {"path": "a"})) for _ in range(6)]
    agent = world.agent(driver, *calls, *["Done."] * 4, approve={"delete"})
    asked = []

    @world.bus.on_approval_start
    def decide_when_all_wait(event):
        asked.append(event)
        for each in asked if len(asked) == 6 else ():
            if (wish := each.stream_id.partition("-")[0]) == "cancelled":
                world.bus.cancel(each.stream_id)
            else:
                world.bus.decide(each.stream_id, each.index, wish == "ok")

    async def turn(id):
        async with Run(bus=world.bus, run_id=id):
            await driver.whole(agent, id)

    async def turns():
        await asyncio.gather(
            *(turn(f"{wish}-{n}") for wish in ("ok", "denied", "cancelled") for n in "ab")
        )

    with world.listening():
        asyncio.run(turns())
    check_grammar(world.recorder.events)
    for each in world.transcript.turns:
        assert [f"{tool.state}-" for tool in tools_of(each)] == [each.id[:-1]]
    assert world.ran == ["delete"] * 2


def test_pydantic_ais_own_approval_and_output_tool(world):
    driver = PydanticAi()
    tools = [pydantic_ai.Tool(each, requires_approval=True) for each in world.tools]
    answer = ToolCall("c3", "final_result", {"response": 7})
    kinds = [int, pydantic_ai.DeferredToolRequests]
    agent = world.agent(driver, Reply(READ, DELETE), Reply(answer), tools=tools, output_type=kinds)
    with world.turn():
        paused = agent.run_sync("Go.")
        results = pydantic_ai.DeferredToolResults(approvals={"c1": True, "c2": False})
        assert (
            agent.run_sync(
                message_history=paused.all_messages(), deferred_tool_results=results
            ).output
            == 7
        )
    world.check("ok", "read ok", "delete denied", "final_result ok")


def test_the_agents_sdks_own_approval(world):
    tools = [agents.function_tool(each, needs_approval=True) for each in world.tools]
    agent = world.agent(OpenAiAgents(), Reply(READ, DELETE), "Done.", tools=tools)
    with world.turn():
        paused = agents.Runner.run_sync(agent, "Go.")
        state = paused.to_state()
        state.approve(paused.interruptions[0])
        state.reject(paused.interruptions[1])
        assert agents.Runner.run_sync(agent, state).final_output == "Done."
    world.check("ok", "read ok", "delete denied")


def test_langgraphs_own_approval(world):
    middleware = [HumanInTheLoopMiddleware({"read": True, "delete": True})]
    agent = world.agent(
        LangGraph(),
        Reply(READ, DELETE),
        "Done.",
        middleware=middleware,
        checkpointer=InMemorySaver(),
    )
    config = {"configurable": {"thread_id": "1"}}
    with world.turn():
        assert agent.invoke({"messages": ["Go."]}, config)["__interrupt__"]
        agent.invoke(
            Command(resume={"decisions": [{"type": "approve"}, {"type": "reject"}]}), config
        )
    world.check("ok", "read ok", "delete denied")


def test_strands_own_approval(world):
    def ask(event):
        if event.tool_use["name"] == "delete" and event.interrupt("may") != "yes":
            event.cancel_tool = "Keep it."

    agent = world.agent(Strands(), Reply(READ, DELETE), "Done.")
    agent.hooks.add_callback(strands.hooks.BeforeToolCallEvent, ask)
    with world.turn():
        (interrupt,) = agent("Go.").interrupts
        agent([{"interruptResponse": {"interruptId": interrupt.id, "response": "no"}}])
    world.check("ok", "read ok", "delete denied")


def test_a_hand_off_keeps_the_rule(world):
    driver = OpenAiAgents()
    expert = driver.make(world.server.url, world.tools, name="expert")
    replies = Reply(ToolCall("c0", "transfer_to_expert", {})), Reply(DELETE), "Done."
    agent = world.agent(driver, *replies, handoffs=[expert], approve={"delete"})
    world.decide(False)
    with world.turn():
        assert agents.Runner.run_sync(agent, "Go.").last_agent is expert
    world.check("ok", "transfer_to_expert ok", "delete denied")


def test_a_stopped_conversation_can_go_on(world):
    agent = world.agent(Strands(), Reply(DELETE), "Done.", approve={"delete"})
    with world.turn() as run:
        run.on_approval_start(lambda event: run.cancel())
        agent("Go.")
    with world.turn():
        assert str(agent("Never mind.")).strip() == "Done."
    assert "tool" in [message["role"] for message in world.server.requests[-1].json["messages"]]


@each_framework
def test_mcp_tools(driver, world):
    calls = [
        ToolCall(f"c{n}", "read_note", {"name": name}) for n, name in enumerate(["a", "missing"])
    ]
    replies = Reply(*calls), "Done."

    async def turn():
        async with contextlib.AsyncExitStack() as stack:
            agent = world.agent(
                driver, *replies, approve={"read_note"}, **await mcp_for(driver, stack)
            )
            with world.turn():
                assert await driver.whole(agent, "Go.") == "Done."

    world.decide(True)
    asyncio.run(turn())
    assert all(
        tool.approval for tool in tools_of(world.check("ok", "read_note ok", "read_note error"))
    )


async def mcp_for(driver, stack):
    if isinstance(driver, PydanticAi):
        from fastmcp.client.transports import StdioTransport
        from pydantic_ai.mcp import MCPToolset

        return {"toolsets": [MCPToolset(StdioTransport(**MCP, keep_alive=False))]}
    if isinstance(driver, OpenAiAgents):
        server = agents.mcp.MCPServerStdio(MCP, client_session_timeout_seconds=WAIT)
        return {"mcp_servers": [await stack.enter_async_context(server)]}
    if isinstance(driver, LangGraph):
        from langchain_mcp_adapters.client import MultiServerMCPClient

        return {
            "tools": await MultiServerMCPClient({"notes": MCP | {"transport": "stdio"}}).get_tools()
        }
    from mcp import StdioServerParameters, stdio_client
    from strands.tools.mcp import MCPClient

    client = stack.enter_context(MCPClient(lambda: stdio_client(StdioServerParameters(**MCP))))
    return {"tools": client.list_tools_sync()}


@each_framework
def test_observing_again_keeps_the_rule(driver, world):
    agent = observe(world.agent(driver, Reply(DELETE), "Kept.", approve={"delete"}))
    world.decide(False)
    with world.turn():
        driver.run(agent, "async")
    world.check("ok", "delete denied")


@each_way
def test_no_step_of_a_graph_follows_a_stop(how, world):
    delete = langchain_tool(world.tools[1], description="Deletes.")
    tools = ToolNode([delete]).with_fallbacks([ToolNode([delete])])
    graph = StateGraph(MessagesState).add_sequence(
        [
            (
                "model",
                lambda state: {
                    "messages": [
                        AIMessage(
                            "", tool_calls=[{"id": "c", "name": "delete", "args": {"path": "a"}}]
                        )
                    ]
                },
            ),
            ("tools", tools),
            ("commit", lambda state: world.ran.append("commit")),
        ]
    )
    agent = observe(graph.set_entry_point("model").compile(), approve={"delete"})
    with world.turn() as run:
        run.on_approval_start(lambda event: run.cancel())
        LangGraph().run(agent, how)
        pytest.fail("the graph went on")
    world.check("cancelled", "delete cancelled")
    assert world.ran == []


def test_an_output_function_waits_for_approval_even_in_a_stream(world):
    def delete(path: str) -> str:
        world.ran.append(path)
        return path

    async def stream():
        async with agent.run_stream("Go.") as result:
            return [each async for each in result.stream_output(debounce_by=None)]

    reply = Reply(ToolCall("c", "final_result", {"path": "important.txt"}), delta_size=4)
    agent = world.agent(PydanticAi(), reply, output_type=delete, approve={"final_result"})
    world.decide(True)
    with world.turn():
        asyncio.run(stream())
    assert world.ran == ["important.txt"]


def test_a_tools_timeout_in_the_agents_sdk_is_an_error(world):
    async def delete(path: str) -> str:
        await asyncio.Event().wait()

    tools = [agents.function_tool(delete, timeout=0.01)]
    agent = world.agent(OpenAiAgents(), Reply(DELETE), "Sorry.", tools=tools, approve={"delete"})
    world.decide(True)
    with world.turn():
        agents.Runner.run_sync(agent, "Go.")
    world.check("ok", "delete error")


PNG = b"\x89PNG\r\n\x1a\n" + bytes(24)


def chat_with(driver, world, *replies):
    world.server.add(*replies)
    prompt = {"instructions" if isinstance(driver, OpenAiAgents) else "system_prompt": "Be brief."}
    agent = FrameworkAgent(driver.make(world.server.url, world.tools, **prompt), approve={"delete"})
    return agent, Chat(agent, bus=world.bus)


@each_framework
def test_a_chat_gives_its_agent_the_whole_history(driver, world):
    _, chat = chat_with(driver, world, Reply(READ, DELETE), "Hello, Ada.", "Ada.", "Still Ada.")
    world.decide(False)
    with chat:
        first = chat.send("I am Ada.", Image(data=PNG)).result(WAIT)
        assert chat.send("Who am I?").result(WAIT).reply.text == "Ada."
        assert chat.regenerate().result(WAIT).reply.text == "Still Ada."
    assert sorted(tool.state for tool in tools_of(first)) == ["denied", "ok"]
    sent = json.dumps(world.server.requests[-1].json)
    once = ["Be brief.", "I am Ada.", base64.b64encode(PNG).decode(), "The text of a.", "Keep it."]
    assert [sent.count(text) for text in (*once, "Hello, Ada.", "Who am I?")] == [1] * 7
    check_grammar(world.recorder.events)


@each_framework
def test_a_chats_agent_streams_and_stops_and_serves_the_next_chat(driver, world):
    stalled = Reply("Once upon a time", fault=Fault.stall())
    agent, chat = chat_with(driver, world, stalled, "After the stop.", "In the second chat.")
    with chat:
        turn = chat.send("Tell a story.")
        world.recorder.wait_for("text_delta", timeout=WAIT)
        chat.stop()
        assert chat.send("Go on.").result(WAIT).reply.text == "After the stop."
    assert (turn.result().outcome, turn.result().reply.text[:4]) == ("cancelled", "Once")
    assert world.server.requests[0].hung_up.wait(WAIT)
    with Chat(agent, bus=world.bus) as second:
        assert second.send("Hello").result(WAIT).reply.text == "In the second chat."
    assert len(world.server.requests) == 3 and "story" not in str(world.server.requests[-1].json)
    check_grammar(world.recorder.events)


@each_framework
def test_after_a_stop_a_slow_tool_calls_no_model_and_the_chat_goes_on(driver, world):
    began, released, outcome = threading.Event(), threading.Event(), concurrent.futures.Future()
    sdk = openai.OpenAI(base_url=world.server.url + "/v1", api_key="made-up")

    def read(path: str) -> str:
        began.set()
        released.wait(WAIT)
        try:
            outcome.set_result(sdk.chat.completions.create(model="m", messages=[{"role": "user"}]))
        except BaseException as error:
            outcome.set_result(error)
        return "Late."

    world.tools = [read]
    _, chat = chat_with(driver, world, Reply(READ), "Next.")
    with chat:
        chat.send("Read it.")
        assert began.wait(WAIT)
        chat.stop()
        after = chat.send("Go on.").result(WAIT)
        released.set()
        assert isinstance(outcome.result(WAIT), Stopped)
    assert (after.outcome, tools_of(after), len(world.server.requests)) == ("ok", [], 2)


@each_framework
def test_a_tools_exit_ends_no_other_turn(driver, world):
    def read(path: str) -> str:
        sys.exit(2)

    world.tools = [read]
    _, other = chat_with(driver, world, Reply("Once upon a time", fault=Fault.stall()))
    _, chat = chat_with(driver, world, Reply(READ), "Done.")
    with other, chat:
        story = other.send("Tell a story.")
        world.recorder.wait_for("text_delta", timeout=WAIT)
        turn = chat.send("Read it.").result(WAIT)
        assert (turn.outcome, "SystemExit" in turn.detail) == ("error", True)
        world.server.resume()
        assert story.result(WAIT).outcome == "ok"


@each_framework
def test_two_chats_at_once_keep_their_own_histories(driver, world):
    stalled = Reply("Hello, Ada.", fault=Fault.stall())
    agent, first = chat_with(driver, world, stalled, "Hello, Bo.", "Ada.")
    with first, Chat(agent) as second:
        ada = first.send("I am Ada.")
        world.recorder.wait_for("text_delta", timeout=WAIT)
        bo = second.send("I am Bo.")
        world.server.resume()
        assert [turn.result(WAIT).outcome for turn in (ada, bo)] == ["ok", "ok"]
        first.send("Who am I?").result(WAIT)
    sent = str(world.server.requests[-1].json)
    assert "Hello, Ada." in sent and "Bo." not in sent


@each_framework
def test_a_chat_reopens_with_its_history(driver, world, tmp_path):
    agent, _ = chat_with(driver, world, Reply(READ), "Hello, Ada.", "Ada.")
    for prompt in (["I am Ada.", Image(data=PNG)], ["Who am I?"]):
        with Chat(agent, path=tmp_path / "chat.jsonl") as chat:
            assert chat.send(*prompt).result(WAIT).outcome == "ok"
    sent = json.dumps(world.server.requests[-1].json)
    once = ["Be brief.", base64.b64encode(PNG).decode(), "The text of a.", "Hello, Ada."]
    assert [sent.count(text) for text in once] == [1] * 4


def test_later_turns_get_the_frameworks_own_messages_even_after_a_stop(world):
    def read(path: str) -> str:
        raise ValueError("a secret of the tool's")

    world.tools = [read]
    stalled = Reply("Once upon a time", fault=Fault.stall())
    _, chat = chat_with(OpenAiAgents(), world, Reply(READ), "It failed.", stalled, "Done.")
    with chat:
        chat.send("Read it.").result(WAIT)
        with chat.bus.subscribe(heard := EventRecorder()):
            chat.send("Tell a story.")
            heard.wait_for("text_delta", timeout=WAIT)
        chat.stop()
        chat.send("Go on.").result(WAIT)
    told, _, last = (request.json["input"] for request in world.server.requests[1:])
    assert last[: len(told)] == told and "Once" in str(last) and "secret" not in str(last)


def test_chats_that_begin_with_one_message_object_keep_their_own_histories(world):
    agent, first = chat_with(OpenAiAgents(), world, "For the first.", "For the second.", "Done.")
    greeting = Message.user("Hello.")
    with first, Chat(agent) as second:
        first.send(greeting).result(WAIT)
        second.send(greeting).result(WAIT)
        first.send("Go on.").result(WAIT)
    sent = str(world.server.requests[-1].json)
    assert "For the first." in sent and "For the second." not in sent


@each_framework
def test_a_turn_that_the_transcript_forgets_is_not_sent_again(driver, world):
    _, chat = chat_with(driver, world, "Noted.", "Hello.", "Done.")
    with chat:
        first = chat.send("My PIN is 1234.").result(WAIT)
        chat.send("I am Ada.").result(WAIT)
        chat.transcript.forget(first)
        chat.send("Go on.").result(WAIT)
    sent = str(world.server.requests[-1].json)
    assert "I am Ada." in sent and "PIN" not in sent


def test_a_chats_graph_may_add_its_messages_as_plain_lists(world):
    class State(TypedDict):
        messages: Annotated[list, operator.add]

    def answer(state):
        return {"messages": [model.invoke([each.content for each in state["messages"]])]}

    model = ChatOpenAI(model="m", base_url=world.server.url + "/v1", api_key="made-up")
    graph = StateGraph(State).add_node(answer).set_entry_point("answer").compile()
    world.server.add("One.", "Two.")
    with Chat(FrameworkAgent(graph)) as chat:
        assert [chat.send(text).result(WAIT).outcome for text in "ab"] == ["ok", "ok"]
    assert "One." in str(world.server.requests[-1].json)


def test_a_strands_agent_takes_the_next_turn_after_an_interrupt(world):
    @strands.tool(context=True)
    def read(path: str, tool_context: strands.ToolContext) -> str:
        return tool_context.interrupt("may I?")

    world.tools = [read]
    with chat_with(Strands(), world, Reply(READ), "Next.")[1] as chat:
        assert chat.send("Read it.").result(WAIT).outcome == "incomplete"
        assert chat.send("Go on.").result(WAIT).reply.text == "Next."


def test_stop_ends_a_strands_agents_wait_for_a_retry(world):
    waiting = threading.Event()

    class Patient(strands.ModelRetryStrategy):
        def is_retryable(self, exception):
            waiting.set()
            return True

    world.server.add(Reply.http_error(400), "Next.")
    retries = Patient(initial_delay=3600, max_delay=3600)
    with Chat(FrameworkAgent(Strands().make(world.server.url, [], retry_strategy=retries))) as chat:
        chat.send("Hi")
        assert waiting.wait(WAIT)
        chat.stop()
        assert chat.send("Go on.").result(WAIT).reply.text == "Next."


def test_what_a_chat_cannot_do_with_an_agent_is_named(world, tmp_path):
    session = FileSessionManager("new", storage_dir=str(tmp_path))
    with pytest.raises(ConfigError, match="no session_manager"):
        FrameworkAgent(Strands().make(world.server.url, [], session_manager=session))
    with pytest.raises(ConfigError, match="no checkpointer"):
        FrameworkAgent(LangGraph().make(world.server.url, [], checkpointer=InMemorySaver()))
    with pytest.raises(ConfigError, match="no session="):
        FrameworkAgent(OpenAiAgents().make(world.server.url, []), session=object())
    with Chat(FrameworkAgent(pydantic_ai.Agent("test"))) as chat:
        assert "no call that the tap can read" in chat.send("Hi").result(WAIT).detail
    world.tools = [agents.function_tool(world.tools[0], needs_approval=True)]
    with chat_with(OpenAiAgents(), world, Reply(READ))[1] as chat:
        turn = chat.send("Read it.").result(WAIT)
    assert turn.outcome == "incomplete" and "use approve=" in turn.detail
