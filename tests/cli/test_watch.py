"""`llmevents watch` runs a program unchanged, and shows its calls."""

import io
import re
import sys

import pytest
from helpers import posix_only, run_python

from llmevents import Usage
from llmevents.audit import read, verify
from llmevents.cli.display import CallDisplay, summary
from llmevents.subscribers import CallRecorder
from llmevents.testing import Fault, Reply, check_grammar

ON_THE_SDK = """
import sys, threading, openai

def ask():
    client = openai.OpenAI(base_url=sys.argv[1], api_key="made-up-key")
    messages = [{"role": "user", "content": "Why?"}]
    for chunk in client.chat.completions.create(model="m", messages=messages, stream=True):
        print(chunk.choices[0].delta.content or "" if chunk.choices else "", end="")

ask()
threading.Timer(0, lambda: [threading.main_thread().join(), ask()]).start()
"""
REPORTS_ITSELF = """
import sys
print(__name__, __file__, sys.argv, sys.path[0], sys.stdout.errors)
print(vars(sys.modules["__main__"]) is globals())
def main():
    ENDING
main()
"""


def watch(*args, **options):
    return run_python("-m", "llmevents", "watch", *args, **options)


def test_a_program_on_the_openai_sdk(llm_server, tmp_path):
    llm_server.add("Because.", Reply("It is cut", fault=Fault.cut()))
    (tmp_path / "app.py").write_text(ON_THE_SDK)
    done = watch("--audit", "log.jsonl", "--show", "app.py", llm_server.url, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "Because.It is cut")
    lines = re.sub(r"127\.0\.0\.1:\d+| \| \d+\.\d s", "", done.stderr).splitlines()
    assert lines[:5] == [
        "[1] m at : Why?",
        "[1] Because.",
        "[1] [stop | tokens: 10 in, 5 out]",
        "[2] m at : Why?",
        "[2] It is cut",
    ]
    assert lines[5].startswith("[2] [Failed: truncated")
    assert lines[6:] == ["llmevents: 2 calls, 1 failed | tokens: 10 in, 5 out | cost: unknown"]
    check_grammar(read(tmp_path / "log.jsonl"))
    assert verify(tmp_path / "log.jsonl").ok


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "ending"),
    [
        (["app.py"], "sys.exit(7)"),
        (["app.py"], "open('absent')"),
        (["app.py"], "raise KeyboardInterrupt"),
        (["-m", "app"], "sys.exit('Stopped')"),
    ],
)
def test_the_program_cannot_tell(how, ending, tmp_path):
    (tmp_path / "app.py").write_text(REPORTS_ITSELF.replace("ENDING", ending))
    command = [*how, "--quiet", "-m", "--", "--help", "a b"]
    alone, watched = run_python(*command, cwd=tmp_path), watch("--quiet", *command, cwd=tmp_path)
    assert alone.stdout.startswith("__main__")
    assert (watched.returncode, watched.stdout) == (alone.returncode, alone.stdout)
    assert watched.stderr == f"{alone.stderr}llmevents: 0 calls\n"


@pytest.mark.parametrize(
    ("args", "words"),
    [([], "give a script"), (["absent.py"], "no script or command absent.py")],
)
def test_mistakes(args, words):
    done = watch(*args)
    assert done.returncode == 2 and words in done.stderr


def test_calls_at_the_same_time_are_kept_apart():
    file = io.StringIO()
    display = CallDisplay(file)
    streams = [Reply(letter * 6 + "\n" + letter, delta_size=2).stream() for letter in "ab"]
    for events in zip(*streams, strict=True):
        for event in events:
            display.on_any(event)
    said = [line for line in file.getvalue().splitlines() if re.fullmatch(r"\[\d] [ab]+", line)]
    assert sorted(said) == ["[1] a", "[1] aaaaaa", "[2] b", "[2] bbbbbb"]


def test_the_summary_has_the_cost():
    calls = CallRecorder(prices=True)
    for provider in ("openai", "ollama"):
        usage = Usage(input_tokens=1_000_000, output_tokens=0)
        stream = Reply("Hi", usage=usage, model="gpt-4o").stream(provider=provider)
        stream.subscribe(calls)
        stream.run()
    assert summary(calls.totals.values(), True).endswith("| cost: $2.5000, and 1 unpriced")


ASKS = """
import os, requests, resource, subprocess, sys

def ask(text):
    body = {"model": "m", "messages": [{"role": "user", "content": text}]}
    requests.post(f"{sys.argv[1]}/v1/chat/completions", json=body)
"""


def test_with_a_log_no_prompt_goes_to_a_pipe(llm_server, tmp_path):
    llm_server.add("Because.")
    (tmp_path / "app.py").write_text(ASKS + "ask('Why?')")
    done = watch("--audit", "log", "app.py", llm_server.url, cwd=tmp_path)
    assert done.stderr.startswith("llmevents: 1 call |") and verify(tmp_path / "log")


@pytest.mark.skipif(sys.platform != "linux", reason="it sets a limit of another process")
@pytest.mark.parametrize(("options", "sent"), [([], 1), (["--best-effort"], 2)])
def test_a_full_disk_stops_calls_and_fails_the_program(llm_server, tmp_path, options, sent):
    llm_server.add("Hi")
    (tmp_path / "app.py").write_text(f"""{ASKS}
ask("first")
resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (os.path.getsize("log"), -1))
try:
    ask("second")
except Exception:
    sys.exit(0)
""")
    done = watch("--audit", "log", *options, "app.py", llm_server.url, cwd=tmp_path)
    assert (done.returncode, len(llm_server.requests)) == (1, sent)
    assert "events are missing from log" in done.stderr and not verify(tmp_path / "log")


@posix_only
def test_the_program_cannot_read_the_audit_key(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMEVENTS_AUDIT_KEY", "made-up-QZXW")
    (tmp_path / "app.py").write_text(f"""{ASKS}
print(os.environ, flush=True)
subprocess.run(f"env; cat /proc/{{os.getpid()}}/environ /proc/{{os.getppid()}}/environ", shell=True)
""")
    done = watch("--audit", "log", "app.py", cwd=tmp_path)
    assert "PATH=" in done.stdout and "QZXW" not in done.stdout
    assert verify(tmp_path / "log", "made-up-QZXW")
