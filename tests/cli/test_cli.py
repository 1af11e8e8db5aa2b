import json
import os
import signal
import subprocess
import sys

import pytest
from helpers import WAIT, chunk, closed_port_url, posix_only, rich_reply, run_python

from llmevents import event_from_dict
from llmevents.cli import main
from llmevents.testing import Fault, Reply, check_grammar

ANSWER = "Looking up both, café ☕.\n"


def spawn(*args):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", "llmevents", *args], **pipes)


def chat_args(url):
    return ["chat", "Hi", "--provider", "openai-compatible", "--model", "m", "--base-url", url]


def test_demo():
    done = run_python("-m", "llmevents", "demo", "--fast")
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("recording", "thinking:", "-> get_weather", "-> next_tram", "Failed: connection"):
        assert words in done.stdout
    assert "▶ get_weather running\n  | 17:00 dry" in done.stdout
    assert "text       2 started, 2 ended" in done.stdout


def test_chat_records_what_parse_reads(llm_server, tmp_path, capsys):
    llm_server.add(Reply.http_error(500, headers={"retry-after": "0"}), rich_reply())
    file = str(tmp_path / "reply.sse")
    assert main([*chat_args(llm_server.url), "--system", "Be brief", "--record", file]) == 0
    chat = capsys.readouterr()
    assert chat.out == ANSWER
    assert "Retrying" in chat.err and "[tool_calls | tokens: 10 in, 5 out" in chat.err
    assert llm_server.requests[0].json["messages"][0] == {"role": "system", "content": "Be brief"}
    assert main(["parse", file, "--json"]) == 0
    events = [event_from_dict(json.loads(line)) for line in capsys.readouterr().out.splitlines()]
    check_grammar(events)
    assert events[-1].message.text + "\n" == ANSWER


def bare_lines(text):
    return "".join(line[6:] + "\n" for line in text.split("\n") if line.startswith("data: "))


HEADERS = "HTTP/1.1 100 Continue\r\n\r\nHTTP/2 200 \r\ncontent-type: text/event-stream\r\n\r\n"
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "curl-i": lambda text: (HEADERS + text).encode(),
    "curl-i-powershell": lambda text: (HEADERS + text.replace("\n", "\r\n")).encode("utf-16"),
    "bare-lines": lambda text: bare_lines(text).encode(),
    "bare-lines-no-marker": lambda text: bare_lines(text).replace("[DONE]", "").strip().encode(),
}


@pytest.mark.parametrize("format", ["openai-chat", "anthropic"])
@pytest.mark.parametrize("how", SAVED)
def test_parse_reads_a_capture_however_it_was_saved(how, format, tmp_path, capsys):
    (tmp_path / "saved").write_bytes(SAVED[how](rich_reply().body(format).decode()))
    assert main(["parse", str(tmp_path / "saved")]) == 0
    output = capsys.readouterr()
    assert output.out == ANSWER
    assert "[tool_calls | tokens: 10 in, 5 out" in output.err


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "truncated"),
        (chunk(content="Hi"), "truncated"),
        (bytes(range(256)), "malformed"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0", "gzipped"),
        (b'HTTP/1.1 401 No\r\n\r\n{"error": {"message": "bad\\nkey"}}', "auth (HTTP 401): bad key"),
    ],
)
def test_a_failure_is_one_line_and_exit_1(content, words, flags, tmp_path, capsys):
    if content is not None:
        (tmp_path / "saved").write_bytes(content)
    assert main(["parse", str(tmp_path / "saved"), *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_missing_key_says_what_to_set(capsys):
    assert main([*chat_args(closed_port_url()), "--provider", "groq"]) == 2
    assert capsys.readouterr().err.startswith("llmevents: groq needs a key: set GROQ_API_KEY")


def test_parse_is_live_and_survives_a_closed_pipe():
    with spawn("parse") as process:
        process.stdin.write(chunk(content="First"))
        process.stdin.flush()
        assert process.stdout.read(5) == b"First"
        process.stdout.close()
        process.stdin.write(chunk(content="Second"))
        process.stdin.flush()
        assert process.wait(WAIT) == 141
        assert b"Traceback" not in process.stderr.read()


@posix_only
def test_ctrl_c_ends_a_chat_cleanly(llm_server):
    llm_server.add(Reply("Hello", fault=Fault.stall()))
    with spawn(*chat_args(llm_server.url)) as process:
        assert process.stdout.read(5) == b"Hello"
        process.send_signal(signal.SIGINT)
        assert process.wait(WAIT) == 130
        assert process.stderr.read().startswith(b"[Stopped (cancelled)")
    assert llm_server.requests[0].hung_up.wait(WAIT)


def test_a_redirected_answer_is_utf8_whatever_the_locale(tmp_path):
    (tmp_path / "capture").write_bytes(rich_reply().body())
    narrow = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    args = ("-m", "llmevents", "parse", tmp_path / "capture")
    assert run_python(*args, env=os.environ | narrow, encoding="utf-8").stdout == ANSWER


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_recording_that_cannot_be_written_is_named(llm_server, capsys):
    llm_server.add("Hi")
    where = ["--provider", "vllm", "--model", "m", "--base-url", llm_server.url]
    assert main(["chat", "Hi", *where, "--record", "/dev/full"]) == 1
    assert "cannot write the recording: No space" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("provider", "advice"),
    [("anthropic", "ANTHROPIC_AUTH_TOKEN\n"), ("openai-compatible", "pass --base-url\n")],
)
def test_advice_fits_the_command_line(provider, advice, capsys):
    where = ["--base-url", closed_port_url()] * (provider == "anthropic")
    assert main(["chat", "Hi", "--provider", provider, "--model", "m", *where]) == 2
    assert capsys.readouterr().err.endswith(advice)


def test_a_binary_capture_is_not_taken_for_utf_32(tmp_path, capsys):
    (tmp_path / "saved").write_bytes(rich_reply().body("bedrock"))
    assert main(["parse", str(tmp_path / "saved")]) == 0
    assert capsys.readouterr().out == ANSWER


def test_starting_a_command_does_not_import_what_only_others_need():
    code = "import sys, llmevents.cli; llmevents.cli.build_parser(); print(*sys.modules)"
    loaded = set(run_python("-c", code).stdout.split())
    assert "llmevents.cli.watch" in loaded
    assert not loaded & {"llmevents.audit", "llmevents.testing", "llmevents.tap"}


@posix_only
def test_recordings_and_exports_are_private_even_over_an_existing_file(llm_server, tmp_path):
    llm_server.add("Hi")
    recording, log, export = (tmp_path / name for name in ("reply.sse", "log", "calls.csv"))
    export.touch()
    export.chmod(0o644)
    server = ["--provider", "openai-compatible", "--model", "m", "--base-url", llm_server.url]
    assert main(["chat", "Hi", *server, "--record", str(recording), "--audit", str(log)]) == 0
    assert main(["audit", "export", str(log), "--output", str(export)]) == 0
    assert {file.stat().st_mode & 0o777 for file in (recording, export)} == {0o600}
