"""Real model servers on loopback. The model has no tools or thinking: the templates induce both."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import pytest
import requests
from helpers import closed_port_url, unavailable


@contextlib.contextmanager
def serving(program, args, ready_url, log, **env):
    home = Path(os.environ.get("LIVE_DIR", ".live"))
    if not (home / "ready").exists():
        unavailable("the model servers are not installed: run `make test-live`")
    command, env = [home.resolve() / program, *args], os.environ | env
    with (
        log.open("wb") as output,
        subprocess.Popen(command, cwd=home, env=env, stdout=output, stderr=output) as process,
    ):
        try:
            # Another program's readiness can only be polled.
            while not is_up(ready_url):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield
        finally:
            process.terminate()


def is_up(url):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(url, timeout=10).ok


@pytest.fixture(scope="session")
def llama_url(tmp_path_factory):
    url, template = closed_port_url(), Path(__file__).with_name("chat.jinja")
    args = ["-m", "smol.gguf", "--host", "127.0.0.1", "--port", url.rpartition(":")[2]]
    args += ["-t", "1", "-np", "1", "-c", "2048", "--offline", "--no-ui", "--temp", "0"]
    args += ["--chat-template-file", template, "--reasoning-budget", "16"]
    with serving(
        "llama/bin/llama-server", args, f"{url}/health", tmp_path_factory.mktemp("llama") / "log"
    ):
        yield url


@pytest.fixture(scope="session")
def ollama_url(tmp_path_factory):
    url, home = closed_port_url(), Path(os.environ.get("LIVE_DIR", ".live")).resolve() / "home"
    env = {"HOME": str(home), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
    with serving(
        "ollama/bin/ollama", ["serve"], url, tmp_path_factory.mktemp("ollama") / "log", **env
    ):
        yield url
