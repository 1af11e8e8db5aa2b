"""Every install line of the manual, in a new environment, with the examples that it serves.

`.ci/installs` runs this file, and `make test` does not. Most examples already have a test that
starts them with `sys.executable`. Those tests are run again here, with `EXAMPLE_PYTHON` naming the
Python of an environment that has only what the manual says to install.
"""

import functools
import json
import os
import re
import shlex
import subprocess

import pytest
from helpers import OFFLINE, ROOT, run_python
from test_docs import BLOCK, PAGES, UNTIL_ANSWERED
from ui_toolkits import virtual_display

from llmevents import ToolCall
from llmevents.audit import AuditLog
from llmevents.testing import Reply

pytestmark = pytest.mark.timeout(900)

EXAMPLE = "ui/test_ui_views.py::test_the_example_takes_a_turn_and_saves_and_logs_it"
# For each install line, these are the tests of what it serves besides a page's Python blocks.
SERVED = {
    ".": ["project/test_docs.py::test_the_readmes_window", f"{EXAMPLE}[tk]"],
    "'.[testing]'": ["project/test_tutorial.py"],
    "'.[proxy]'": ["cli/test_watch_processes.py::test_node[directly]"],
    "'.[qt]'": [f"{EXAMPLE}[qt]"],
    "'.[rich]'": ["ui/test_ui_terminal.py::test_the_rich_example_runs_denies_and_stops_tools"],
    "'.[textual]'": [
        f"{EXAMPLE}[textual]",
        "ui/test_ui_terminal.py::test_the_tui_demo_plays_and_quits_mid_stream",
    ],
    "'.[redis]'": ["relay/test_relay.py::test_the_examples"],
    "'.[aiohttp]' fastapi uvicorn": ["web/test_web_example.py::test_a_conversation"],
    ". streamlit gradio": ["hosts/test_web_hosts.py::test_a_conversation"],
}
# Each of these programs is given the fake server's URL and the folder of the tests.
PROGRAMS = {
    "'.[bedrock]'": """
client = Client("bedrock", model="anthropic.claude-sonnet-5-5", base_url=url)
assert client.stream("Hi").run().complete
""",
    "'.[mcp]'": """
server = McpServer([sys.executable, f"{tests}/chat/mcp_program.py", "files"])
with Chat(Client("vllm", model="m", base_url=url), tools=[server]) as chat:
    assert chat.send("Hi").result().outcome == "ok"
""",
    "'.[acp]'": """
with Chat(AcpAgent([sys.executable, f"{tests}/chat/acp_program.py"])) as chat:
    assert chat.send("echo").result().outcome == "ok"
""",
}
PREAMBLE = """
import sys
from llmevents import Chat, Client
from llmevents.agents import AcpAgent, McpServer
url, tests = sys.argv[1:]
"""
SIGNING, JUPYTER = "'.[signing]'", ". jupyterlab"
# The blocks of a page need these, so `test_page` would fail if one did not install enough.
FOR_BLOCKS = {"openai", "anthropic", "'.[aiohttp]'", "'.[prices]'", "'.[otel]' opentelemetry-sdk"}


def text_of(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def lines_in(text):
    return [line.strip() for line in re.findall(r"pip install ([^`#\n]+)", text)]


FRAMEWORKS = lines_in(text_of("agents.md"))


@pytest.fixture(scope="session")
def python_with(tmp_path_factory):
    """A function from install lines to the Python of an environment that has those, and ours."""

    @functools.cache
    def python_with(*lines):
        folder = tmp_path_factory.mktemp("env")
        run_python("-m", "venv", "--without-pip", folder, check=True)
        # pip builds `.` inside the clone, which two tests cannot do at once. So they use its wheel.
        words = [".", *(word for line in lines for word in shlex.split(line))]
        wanted = [re.sub(r"^\.", os.environ["WHEEL"], word) for word in words]
        pip = ["-m", "pip", "--python", folder / "bin/python", "install", "-q", "--no-compile"]
        done = run_python(*pip, *wanted, timeout=800)
        assert done.returncode == 0, done.stderr
        return folder / "bin/python"

    return python_with


@pytest.fixture
def run(llm_server, tmp_path):
    """A function that runs a command, with every provider pointed at the fake server."""
    env = os.environ | OFFLINE | {"OPENAI_API_KEY": "made-up", "ANTHROPIC_API_KEY": "made-up"}
    env |= {"OPENAI_BASE_URL": f"{llm_server.url}/v1", "ANTHROPIC_BASE_URL": llm_server.url}

    def run(*command):
        display = {"DISPLAY": os.environ.get("DISPLAY", "")}
        options = {"env": env | display, "cwd": tmp_path, "capture_output": True, "text": True}
        done = subprocess.run(command, timeout=200, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def passes_with(python, tests):
    options = {"env": os.environ | {"EXAMPLE_PYTHON": str(python)}, "cwd": ROOT / "tests"}
    done = run_python("-m", "pytest", "-q", "-m", "", *tests, timeout=600, **options)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def test_every_line_has_a_test():
    found = {line for page in PAGES for line in lines_in(page.read_text("utf-8"))}
    assert found == {*SERVED, *PROGRAMS, *FRAMEWORKS, *FOR_BLOCKS, SIGNING, JUPYTER}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_a_page_needs_only_its_own_lines(page, python_with):
    # The frameworks and the hosts are large, and only the examples that are tested below use them.
    lines = {line for line in lines_in(page.read_text("utf-8")) if line.split()[0] != "."}
    passes_with(python_with(*sorted(lines)), [f"project/test_docs.py::test_page[{page.name}]"])


@pytest.mark.parametrize("line", SERVED)
def test_examples(line, python_with):
    passes_with(python_with(line), SERVED[line])


@pytest.mark.parametrize("line", PROGRAMS)
def test_programs(line, python_with, run, llm_server):
    llm_server.add("Hello.")
    run(python_with(line), "-c", PREAMBLE + PROGRAMS[line], llm_server.url, ROOT / "tests")


def test_the_commands_for_an_outsider(python_with, run, tmp_path):
    with AuditLog(tmp_path / "audit.jsonl") as log:
        stream = Reply("Hello.").stream()
        stream.subscribe(log)
        stream.run()
    [commands] = re.findall(r"```sh\n(llmevents audit keygen.*?)```", text_of("audit.md"), re.S)
    path = f"PATH={python_with(SIGNING).parent}:{os.environ['PATH']}"
    assert "ok: 6 records" in run("env", path, "sh", "-ec", commands)


def test_the_notebooks_cell(python_with, run, llm_server, tmp_path):
    llm_server.add("Air scatters blue light.")
    [code] = re.findall(r"```py\n(.*?)```", text_of("hosts.md"), re.S)
    cell = {"cell_type": "code", "source": code, "metadata": {}, "outputs": []}
    notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}}
    notebook["cells"] = [cell | {"execution_count": None}]
    (path := tmp_path / "page.ipynb").write_text(json.dumps(notebook), "utf-8")
    run(python_with(JUPYTER).with_name("jupyter"), "execute", "--inplace", path)
    assert "Air scatters blue light." in path.read_text("utf-8")


@pytest.mark.parametrize("line", FRAMEWORKS)
def test_a_frameworks_window(line, python_with, run, llm_server):
    window, *agents, own_call = [code for _, code in BLOCK.findall(text_of("agents.md"))]
    call, done = Reply(ToolCall("c", "delete_file", {"path": "a"})), "It is more than red."
    llm_server.add(call, done, call, done)
    count_asks = "import llmevents\nask = llmevents.ToolRun.ask\n"
    count_asks += "llmevents.ToolRun.ask = lambda tool: print('asked') or ask(tool)"
    blocks = [UNTIL_ANSWERED, count_asks, window, agents[FRAMEWORKS.index(line)]]
    blocks += [own_call] if "pydantic" in line else []
    python = python_with(line)
    with virtual_display():
        printed = run(python, "-c", "\n".join(blocks))
    turns = 1 + (own_call in blocks)
    assert sum("Deleted a." in str(request.json) for request in llm_server.requests) == turns
    assert printed.count("asked") == turns
