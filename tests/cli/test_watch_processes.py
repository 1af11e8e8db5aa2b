"""`llmevents watch` logs the calls of every process under it, and logs each once."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest
import requests
from helpers import ROOT, WAIT, need_program, posix_only, run_python, unavailable

from llmevents.audit import turns, verify

WATCH = "-m", "llmevents", "watch", "--audit", "log", "--tag", "service=shop"
APP = """
import os, requests
def ask(text="Hi"):
    body = {"model": "m", "user": "u-17", "messages": [{"role": "user", "content": text}]}
    requests.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body).raise_for_status()
def wsgi(environ, respond):
    ask(), respond("200 OK", [])
    return []
async def asgi(scope, receive, send):
    ask()
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})
"""
ASK = f"{sys.executable} -c 'import app; app.ask()'"
SERVERS = {
    "gunicorn": "gunicorn -w 2 --preload -b fd://{fd} app:wsgi",
    "gevent": "gunicorn -w 2 -k gevent -b fd://{fd} app:wsgi",
    "uvicorn": "uvicorn --workers 2 --lifespan off --fd {fd} app:asgi",
}
NODE = """
const OpenAI = require(process.argv[1]);
(async () => {
  const client = new OpenAI({ apiKey: "made-up-key" });
  const body = { model: "m", messages: [{ role: "user", content: "Hi" }], stream: true };
  for await (const chunk of await client.chat.completions.create(body))
    process.stdout.write(chunk.choices[0]?.delta.content ?? "");
})();
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch, llm_server):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in ("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "OLLAMA_HOST"):
        monkeypatch.setenv(name, llm_server.url)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{llm_server.url}/v1")
    (tmp_path / "app.py").write_text(APP)
    llm_server.add("Hello")


@pytest.fixture
def node():
    if not (sdk := ROOT / "tests/web_clients/node_modules/openai").exists():
        unavailable("run npm ci in tests/web_clients")
    return [need_program("node"), "-e", NODE, str(sdk)]


def logged():
    assert verify("log")
    return [(turn.outcome, turn.metadata) for turn in turns("log")]


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("server", SERVERS)
def test_a_server_with_workers(server, llm_server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = SERVERS[server].format(fd=listener.fileno()).split()
        command = [sys.executable, *WATCH, "--", sys.executable, "-m", *words]
        options = {"pass_fds": [listener.fileno()], "start_new_session": True}
        with subprocess.Popen(command, env=os.environ | {"HOME": "."}, **options) as process:
            try:
                for _ in range(6):
                    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                    requests.get(url, timeout=3 * WAIT).raise_for_status()
                process.terminate()
                assert process.wait(3 * WAIT) == 0
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    assert logged() == [("ok", {"service": "shop", "user": "u-17"})] * len(llm_server.requests)
    assert len(llm_server.requests) == 6


@posix_only
def test_forked_spawned_and_executed_pythons_and_our_own_client(llm_server, tmp_path):
    (tmp_path / "main.py").write_text("""
import app, llmevents, multiprocessing, os, subprocess, sys
if __name__ == "__main__":
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.map(app.ask, [method])
    bare = {name: os.environ[name] for name in ("OPENAI_BASE_URL", "PYTHONPATH")}
    subprocess.run([sys.executable, "-c", "import app; app.ask()"], env=bare, check=True)
    client = llmevents.Client("openai-chat", model="m", api_key="made-up-key")
    with llmevents.Run(bus=client.bus):
        client.chat("Hi"), app.ask()
    print(os.environ["OPENAI_BASE_URL"], sys.modules["sitecustomize"].MARK)
""")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("MARK = 'own'")
    done = run_python(*WATCH, "main.py", env=os.environ | {"PYTHONPATH": f"own:{ROOT}"})
    assert done.stdout == f"{llm_server.url}/v1 own\n", done.stderr
    assert "6 calls" in done.stderr and len(llm_server.requests) == 6 and len(logged()) == 5


@pytest.mark.slow
@pytest.mark.parametrize("how", ["directly", "from Python", "with its own environment", ".env"])
def test_node(node, how, llm_server, monkeypatch, tmp_path):
    starter = "import os, subprocess, sys; subprocess.run(sys.argv[1:], env=%s)"
    if how == ".env":
        (tmp_path / ".env").write_text(f'OPENAI_BASE_URL="{os.environ["OPENAI_BASE_URL"]}"\n')
        monkeypatch.delenv("OPENAI_BASE_URL")
        monkeypatch.setenv("HTTPS_PROXY", llm_server.url)  # Nothing may leave if this test fails.
    elif how != "directly":
        node = [
            sys.executable,
            "-c",
            starter % ("dict(os.environ)" * ("own" in how) or None),
            *node,
        ]
    done = run_python(*WATCH, "--", *node)
    assert (done.returncode, done.stdout) == (0, "Hello"), done.stderr
    assert logged() == [("ok", {"service": "shop"})] and len(llm_server.requests) == 1
    assert llm_server.requests[0].headers["authorization"] == "Bearer made-up-key"


@posix_only
def test_a_python_without_llmevents_is_named_and_goes_through_the_proxy(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/llmevents.py").write_text("")
    done = run_python(*WATCH, "--", "sh", "-c", f"PYTHONPATH=${{PYTHONPATH%%:*}}:old {ASK}")
    assert "cannot load llmevents" in done.stderr and len(logged()) == 1


@posix_only
def test_it_says_that_it_saw_nothing_and_dies_as_the_program_did():
    done = run_python(*WATCH, "--", "sh", "-c", "kill -TERM $$")
    assert done.returncode == -signal.SIGTERM and "no call to a model was seen" in done.stderr


@posix_only
def test_a_python_that_is_handed_the_proxys_url_is_logged_once():
    script = "import app, os, sys; os.environ['OPENAI_BASE_URL'] = sys.argv[1]; app.ask()"
    run_python(*WATCH, "--", "sh", "-c", f'{sys.executable} -c "{script}" "$OPENAI_BASE_URL"')
    assert len(logged()) == 1


@posix_only
def test_a_launcher_that_executes_node(node):
    script = "import os, sys; os.execvpe(sys.argv[1], sys.argv[1:], os.environ)"
    assert run_python(*WATCH, "--", sys.executable, "-c", script, *node).stdout == "Hello"
    assert len(logged()) == 1
