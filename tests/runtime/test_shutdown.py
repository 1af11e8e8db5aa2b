"""Closing a client, leaving the process, and stopping a real server in mid-call."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from helpers import ROOT, WAIT, run_python
from web_helpers import events_in

from llmevents import ConfigError
from llmevents.audit import AuditLog, read, verify
from llmevents.delivery import ThreadDelivery
from llmevents.testing import Fault, Reply, check_grammar

STALLED = Reply("Hi", fault=Fault.stall())
LONG = 5 * WAIT  # A close that waited for this would fail the test by its timeout.


def endings(events):
    check_grammar(events)
    return [event.message.stop_reason for event in events if event.type == "message_end"]


@pytest.fixture
def client(llm_server, bus):
    llm_server.add(STALLED)
    return llm_server.client(bus=bus)


@pytest.mark.parametrize("queued", [False, True])
def test_a_log_can_be_closed_right_after_the_client(queued, client, event_recorder, tmp_path):
    log = AuditLog(tmp_path / "audit.jsonl")
    client.bus.subscribe(log, via=ThreadDelivery() if queued else None, critical=False)
    for _ in range(10):
        client.stream("Hi").start()
    event_recorder.wait_for("text_delta", count=10)
    client.close(LONG)
    log.close()
    assert endings(list(read(tmp_path / "audit.jsonl"))) == ["cancelled"] * 10


def test_close_waits_for_a_workers_queue_of_finished_calls_too(llm_server):
    llm_server.add("Hi")
    client, heard, pause = llm_server.client(), [], threading.Event().wait
    client.bus.subscribe(lambda event: pause(0.02) or heard.append(event), via=ThreadDelivery())
    client.chat("Hi")
    client.close(LONG)
    assert endings(heard) == ["stop"]


def test_close_while_another_thread_reads_this_threads_iterator(client, event_recorder):
    events = iter(client.stream("Hi"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [next(events) for _ in range(4)])
        event_recorder.wait_for("text_delta")
        client.close(LONG)
        assert endings(event_recorder.events) == ["cancelled"]


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_close_with_streams_on_the_loop(on_a_thread, client, event_recorder):
    async def in_hand():
        return [event async for event in client.stream("Hi")]

    async def main():
        tasks = [asyncio.create_task(in_hand()) for _ in range(3)]
        await asyncio.to_thread(event_recorder.wait_for, "text_delta", count=3)
        await asyncio.to_thread(client.close, LONG) if on_a_thread else client.close(LONG)
        assert endings(event_recorder.events) == ["cancelled"] * 3
        assert [endings(await task) for task in tasks] == [["cancelled"]] * 3

    asyncio.run(main())
    assert endings(event_recorder.events) == ["cancelled"] * 3


def test_close_in_the_body_of_a_loop(client, event_recorder):
    in_hand = []
    for event in client.stream("Hi"):
        in_hand.append(event)
        if event.type == "text_delta":
            client.close(LONG)
            assert endings(event_recorder.events) == ["cancelled"]
    assert in_hand == event_recorder.events


def test_close_ends_a_stream_whose_loop_is_stuck_on_another_thread(client, event_recorder):
    events = iter(client.stream("Hi"))
    with ThreadPoolExecutor(1) as pool:
        in_hand = pool.submit(lambda: [next(events) for _ in range(3)])
    client.close(0.1)
    assert endings(event_recorder.events) == ["cancelled"]
    assert [*in_hand.result(), *events] == event_recorder.events


@pytest.mark.parametrize("queued", [False, True])
def test_handlers_that_all_close_the_client_do_not_wait_for_each_other(queued, client, caplog):
    together = threading.Barrier(5)
    streams = [client.stream("Hi") for _ in range(5)]
    closed = threading.Semaphore(0)

    def close(event):
        if event.type == "text_delta":
            together.wait(WAIT)
            client.close(LONG)
            closed.release()

    for stream in streams:
        stream.subscribe(close, via=ThreadDelivery(max_pending=1) if queued else None)
        stream.start()
    assert [stream.result(WAIT).stop_reason for stream in streams] == ["cancelled"] * 5
    assert all(closed.acquire(timeout=WAIT) for _ in streams) and not caplog.text


def test_a_stuck_subscriber_holds_close_up_only_for_its_timeout(client, event_recorder, caplog):
    released, stream = threading.Event(), client.stream("Hi")
    stream.on_text_delta(lambda event: released.wait(LONG))
    stream.start()
    event_recorder.wait_for("text_delta")
    client.close(0.05)
    assert "1 stream(s) had not ended" in caplog.text
    released.set()
    assert stream.result(WAIT).stop_reason == "cancelled"


def test_a_bad_timeout_is_named(client):
    with pytest.raises(ConfigError, match="timeout must be a number of seconds"):
        client.close(None)


# Exit

PROGRAM = """
import asyncio, sys, threading
from llmevents import Client
from llmevents.audit import AuditLog
from llmevents.delivery import ThreadDelivery
from llmevents.testing import EventRecorder
from llmevents.web import SSEBody
client, heard = Client("vllm", model="m", base_url=sys.argv[1]), EventRecorder()
client.bus.subscribe(AuditLog(sys.argv[2]), via=ThreadDelivery(), critical=False)
client.bus.subscribe(heard)
stream = client.stream("Hi")
def wait():
    heard.wait_for("text_delta")
"""
LEFT_RUNNING = {
    "body closed": "next(chunks := iter(body := SSEBody(stream))); wait(); body.close()",
    "body open": "chunks = iter(SSEBody(stream)); next(chunks); wait()",
    "daemon": "threading.Thread(target=stream.run, daemon=True).start(); wait()",
    "half-read loop": "events = iter(stream); next(events), next(events), next(events)",
    "daemon that calls again": """
def work():
    while True:
        client.stream("Hi").run()
stream.cancel(), threading.Thread(target=work, daemon=True).start(), wait()
""",
    "closed event loop": """
async def main():
    async for event in client.stream("Hi"):
        if event.type == "text_delta":
            asyncio.get_running_loop().stop()
            break
loop = asyncio.new_event_loop()
stream.cancel(), loop.create_task(main()), loop.run_forever(), loop.close()
""",
    "stopped event loop": """
loop = asyncio.new_event_loop()
task = loop.create_task(asyncio.wait_for(stream, 100))
loop.run_until_complete(asyncio.to_thread(wait))
""",
}


@pytest.mark.parametrize("how", LEFT_RUNNING)
def test_exit_ends_every_running_stream(how, llm_server, tmp_path):
    llm_server.add(STALLED)
    done = run_python("-c", PROGRAM + LEFT_RUNNING[how], llm_server.url, tmp_path / "log")
    assert done.returncode == 0, done.stderr
    assert endings(list(read(tmp_path / "log"))) == ["cancelled"]


def test_but_a_queued_handlers_own_call_may_finish(llm_server, tmp_path):
    llm_server.add("Hi", Reply("A title", pace=0.05))
    program = """
title = client.stream("A title?")
stream.subscribe(lambda event: event.seq == 4 and title.run(), via=ThreadDelivery())
stream.run(), heard.wait_for("message_start", count=2)
"""
    run_python("-c", PROGRAM + program, llm_server.url, tmp_path / "log")
    assert endings(list(read(tmp_path / "log"))) == ["stop", "stop"]


# Real servers

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGTERM")
GUNICORN = ["gunicorn", "--config", "python:gunicorn_config", "--preload", "--workers", "2"]
GUNICORN += ["--graceful-timeout", "6", "--bind", "fd://{fd}"]
SERVERS = {
    "uvicorn": ["uvicorn", "asgi:app", "--timeout-graceful-shutdown", "1", "--fd", "{fd}"],
    "gunicorn-sync": [*GUNICORN, "wsgi:app"],
    "gunicorn-threads": [*GUNICORN, "--threads", "4", "wsgi:app"],
}


@contextlib.contextmanager
def serving(command, llm_server, directory):
    env = os.environ | {"ANTHROPIC_API_KEY": "fake-api-key", "ANTHROPIC_BASE_URL": llm_server.url}
    env |= {"PYTHONPATH": f"{ROOT}:{ROOT / 'examples/shutdown'}", "HOME": str(directory)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        args = [sys.executable, "-m", *(word.format(fd=listener.fileno()) for word in command)]
        options = {"env": env, "pass_fds": [listener.fileno()], "start_new_session": True}
        with subprocess.Popen(args, cwd=directory, **options) as process:
            try:
                yield process, f"http://127.0.0.1:{listener.getsockname()[1]}/chat"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # Its workers too.


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("server", SERVERS)
def test_sigterm_in_mid_call(server, llm_server, tmp_path):
    llm_server.add(STALLED)
    with serving(SERVERS[server], llm_server, tmp_path) as (process, url):
        replies = [requests.post(url, json={"question": "Hi"}, stream=True) for _ in range(2)]
        readers = [reply.iter_lines(None) for reply in replies]
        assert all(any(b"text_delta" in line for line in lines) for lines in readers)
        process.terminate()
        process.wait(WAIT)
    logs = list(tmp_path.glob("audit*.jsonl"))
    assert all(map(verify, logs))
    assert endings([event for log in logs for event in read(log)]) == ["cancelled"] * 2


@needs_posix
def test_preloaded_workers_get_their_own_answers(llm_server, tmp_path):
    llm_server.add(lambda request: Reply(json.dumps(request.json["messages"]), pace=0.002))
    (tmp_path / "warm.py").write_text("from wsgi import *\nclient.chat('warm')")

    def ask(number):
        response = requests.post(url, json={"question": f"<{number}>"}, timeout=WAIT)
        message = events_in(response.content)[-1].message
        return message.complete and f"<{number}>" in message.text

    command = [*GUNICORN, "--threads", "4", "warm:app"]
    with serving(command, llm_server, tmp_path) as (_, url), ThreadPoolExecutor(8) as pool:
        assert all(pool.map(ask, range(40)))
    assert [request.connection for request in llm_server.requests].count(1) == 1


@needs_posix
def test_the_commands_read_the_log_that_workers_are_writing(llm_server, tmp_path):
    llm_server.add(STALLED, STALLED)

    def audit(*words):
        done = run_python("-m", "llmevents", "audit", *words, tmp_path)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    # A sync worker takes one request at a time, so two open ones are in different workers.
    with serving(SERVERS["gunicorn-sync"], llm_server, tmp_path) as (_, url):
        replies = [requests.post(url, json={"question": f"Q{n}"}, stream=True) for n in range(2)]
        readers = [reply.iter_lines(None) for reply in replies]
        assert all(any(b"text_delta" in line for line in lines) for lines in readers)
        assert audit("list").count("unfinished") == 2
        llm_server.resume()
        assert all(any(b"message_end" in line for line in lines) for lines in readers)
        assert audit("verify").startswith("ok: ")
        shown = audit("show")
    assert shown.count("[stop |") == 2 and "user: Q0" in shown and "user: Q1" in shown
    assert [endings(list(read(log))) for log in tmp_path.glob("*.jsonl")] == [["stop"] * 2]
