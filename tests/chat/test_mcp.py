"""`McpServer` against real servers, over stdio and HTTP."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import WAIT, closed_port_url
from relay_helpers import until

from llmevents import Chat, Image, ToolCall, ToolStep
from llmevents.agents import McpServer
from llmevents.testing import Reply, check_grammar

PROGRAM = [sys.executable, str(Path(__file__).with_name("mcp_program.py"))]


@pytest.fixture(params=["stdio", "http"])
def address(request):
    if request.param == "stdio":
        yield [*PROGRAM, "a"]
        return
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen(
            [*PROGRAM, "a", str(listener.fileno())], pass_fds=[listener.fileno()]
        )
        port = listener.getsockname()[1]
    yield f"http://127.0.0.1:{port}/mcp"
    process.kill()
    process.wait()


@pytest.fixture
def use(llm_server):
    def use(chat, *names, **arguments):
        llm_server.add(
            Reply(*(ToolCall(f"c{n}", name, arguments) for n, name in enumerate(names))), "Done."
        )
        return [step for step in chat.send("Go.").result(WAIT).steps if isinstance(step, ToolStep)]

    return use


def text_of(step):
    return step.result.content[0].text


def test_pages_progress_images_errors_and_stop(
    address, use, llm_server, bus, event_recorder, tmp_path
):
    with Chat(llm_server.client(bus=bus), tools=[McpServer(address)]) as chat:
        count, picture, fail, read = use(chat, "count", "picture", "fail", "files_read")
        assert (count.output, fail.state, read.state) == ("1/2\n", "error", "ok")
        assert isinstance(picture.result.content[0], Image)
        bus.on_tool_run_progress(lambda event: chat.stop())
        assert use(chat, "hang", mark=str(tmp_path / "mark"))[0].state == "cancelled"
        until((tmp_path / "mark").exists)
    check_grammar(event_recorder.events)


def test_a_server_that_dies_is_started_again_and_none_is_left(use, llm_server):
    server = McpServer([*PROGRAM, "a"], env={"API_KEY": "made-up-key-12345"})
    with Chat(llm_server.client(), tools=[server]) as chat:
        (died,) = use(chat, "die")
        assert died.state == "error" and "a did not finish die" in text_of(died)
        assert "out of memory" in text_of(died) and "12345" not in text_of(died)
        pid = int(text_of(use(chat, "pid")[0]))
        with Chat(llm_server.client(), tools=[server]):
            pass
        assert int(text_of(use(chat, "pid")[0])) == pid  # The other chat's closing has left it.
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_name_clash_keeps_both_tools_and_their_approval(use, llm_server):
    def pid() -> str:
        return "ours"

    tools = [pid, McpServer([*PROGRAM, "a"]), McpServer([*PROGRAM, "a"])]
    with Chat(llm_server.client(), tools=tools, approve={"pid"}) as chat:
        chat.bus.on_approval_start(lambda e: chat.bus.decide(e.stream_id, e.index, True))
        steps = use(chat, "pid", "a_pid", "a_pid_2")
    assert len({text_of(step) for step in steps}) == 3 and all(step.approval for step in steps)


@pytest.mark.parametrize(
    ("address", "timeout", "words"),
    [
        ("no-such-program", WAIT, "No such file"),
        ([sys.executable, "-c", "raise SystemExit('no database')"], WAIT, "no database"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], 0.2, "silent for 0.2 s"),
        (None, WAIT, "127.0.0.1"),
    ],
)
def test_a_server_that_cannot_start_fails_the_turn(address, timeout, words, llm_server):
    with Chat(
        llm_server.client(), tools=[McpServer(address or closed_port_url(), timeout=timeout)]
    ) as chat:
        turn = chat.send("Go.").result(WAIT)
    assert (turn.outcome, turn.prompt[0].text, llm_server.requests) == ("error", "Go.", [])
    assert "could not be started" in turn.detail and words in turn.detail
