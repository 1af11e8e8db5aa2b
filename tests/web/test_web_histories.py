"""The real AG-UI and AI SDK clients hold conversations with a view that uses `from_wire`."""

import functools
import json
import subprocess

import pytest
from acceptance import CHECKS
from helpers import ROOT, need_program, unavailable
from web_helpers import with_fastapi

from llmevents import Run, Thinking, ToolCall, from_wire
from llmevents.testing import FakeServer, Reply
from llmevents.web import SSEBody

pytestmark = pytest.mark.browser

FOLDER = ROOT / "tests/web_clients"
each_client = pytest.mark.parametrize("client", ["ag-ui", "ai", "ai6"])


def calls(*names, id=""):
    return [ToolCall(id or f"id_{name}", name, {"n": n}) for n, name in enumerate(names)]


# These are the model's replies. The page runs "look" and "fail", and the server runs the others.
SCENES = {
    "stream": [
        Reply(Thinking("Hm."), "Looking.", *calls("look", "fail")),
        "One.",
        "Two.",
        "Three.",
    ],
    "stream-cut": [Reply("Half", *calls("look"), stop_reason="length"), "Two.", "Three."],
    "run": [
        Reply(Thinking("Hm."), "Looking.", *calls("add", "crash", "forbidden")),
        Reply(*calls("look")),
        "One.",
        "Two.",
        "Three.",
    ],
    "stream-same-ids": [
        Reply(*calls("look", id="a")),
        "One.",
        Reply(*calls("fail", id="a")),
        "Two.",
        "Three.",
    ],
    "run-same-ids": [
        Reply(*calls("add", id="a")),
        "One.",
        Reply(*calls("crash", id="a")),
        "Two.",
        "Three.",
    ],
}


def use_tools(run, client, history):
    while reply := client.stream(history).run():
        history.append(reply)
        if not (ours := [call for call in reply.tool_calls if call.name != "look"]):
            return
        for call in ours:
            with run.tool(call, catch=OSError) as tool:
                if call.name == "crash":
                    raise OSError("Crashed")
                tool.result({"sum": 3}) if call.name == "add" else tool.deny("Not allowed")
            history.append(tool.message)


@functools.cache
def conversations(browser):
    """For each scene, what the page reports, and the turns of the model's last request."""
    node = need_program("node")
    if not (FOLDER / "node_modules").is_dir():
        unavailable("the npm clients are not installed. Run: npm ci --prefix tests/web_clients")
    with FakeServer(*(reply for replies in SCENES.values() for reply in replies)) as server:
        client = server.client("anthropic")

        def make_body(path, posted):
            protocol, scene = path.split("/")
            history = list(from_wire(posted, protocol).messages)
            if scene.startswith("stream"):
                return SSEBody(client.stream(history), protocol)
            return SSEBody(Run(), protocol, loop=lambda run: use_tools(run, client, history))

        with with_fastapi(make_body, pass_request=True) as url:
            command = [node, FOLDER / "converse.mjs", browser, url, *SCENES]
            done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=100)
        assert done.returncode == 0, done.stderr
        bodies = [request.json for request in server.requests]
    assert len(bodies) == sum(map(len, SCENES.values()))
    seen = json.loads(done.stdout)
    for scene, replies in SCENES.items():
        for _ in replies:
            CHECKS["anthropic"](body := bodies.pop(0), "anthropic")
        seen[scene]["turns"] = [list(map(brief, turn["content"])) for turn in body["messages"]]
    return seen


def brief(block):
    if block["type"] == "tool_use":
        return f"{block['name']}({block['input']['n']})"
    if block["type"] == "tool_result":
        return ("error: " if block.get("is_error") else "ok: ") + block["content"][0]["text"]
    return block["text"]


@each_client
def test_the_page_runs_the_tools_of_single_streams(client):
    assert conversations(client)["stream"]["turns"] == [
        ["First"],
        ["Looking.", "look(0)", "fail(1)"],
        ["ok: Seen", "error: Broken"],
        ["One."],
        ["Second"],
        ["Two."],
        ["Third"],
    ]


@each_client
def test_a_call_that_was_cut_off_does_not_come_back_as_a_call(client):
    first, reply, second, *_ = conversations(client)["stream-cut"]["turns"]
    assert (first, reply, second[-1]) == (["First"], ["Half"], "Second")


@each_client
def test_a_runs_results_errors_and_denials_come_back(client):
    assert conversations(client)["run"]["turns"] == [
        ["First"],
        ["Looking.", "add(0)", "crash(1)", "forbidden(2)"],
        ['ok: {"sum": 3}', "error: The tool failed.", "error: Not allowed"],
        ["look(0)"],
        ["ok: Seen"],
        ["One."],
        ["Second"],
        ["Two."],
        ["Third"],
    ]


@each_client
def test_a_call_id_may_come_again_in_a_later_turn(client):
    turns = conversations(client)["run-same-ids"]["turns"]
    assert turns[:7] == [
        ["First"],
        ["add(0)"],
        ['ok: {"sum": 3}'],
        ["One."],
        ["Second"],
        ["crash(0)"],
        ["error: The tool failed."],
    ]
    turns = conversations(client)["stream-same-ids"]["turns"]
    assert turns[1:3] + turns[5:7] == [["look(0)"], ["ok: Seen"], ["fail(0)"], ["error: Broken"]]


@pytest.mark.parametrize("client", ["ai", "ai6"])
def test_the_sdks_own_validation_refuses_only_a_denial(client):
    assert [scene for scene, seen in conversations(client).items() if not seen["valid"]] == ["run"]
