"""A forked child neither takes nor harms what is its parent's. Each test is a fresh process."""

import os
import textwrap

import pytest
from helpers import ROOT, WAIT, run_python

from llmevents.audit import read, verify
from llmevents.testing import Fault, Reply, check_grammar

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = f"""
import asyncio, ctypes, faulthandler, os, signal, sys, threading, warnings
import requests
from llmevents import *
from llmevents.delivery import *
from llmevents.testing import *
warnings.simplefilter("ignore", DeprecationWarning)
URL, WAIT = sys.argv[1], {WAIT}

def new_client(**options):
    return Client("openai-compatible", model="m", base_url=URL, max_retries=0, **options)

def in_child(function, fork=os.fork):
    if pid := fork():
        assert os.waitpid(pid, 0)[1] == 0, "the child failed"
    else:
        signal.alarm(WAIT)
        function()
        sys.exit()
"""


@pytest.fixture
def run(llm_server, tmp_path):
    def run(program):
        code = PRELUDE + textwrap.dedent(program)
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        done = run_python("-uc", code, llm_server.url, cwd=tmp_path, env=env)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    return run


def echo(request):
    return Reply(request.json["messages"][-1]["content"])


def connections(server):
    return {r.json["messages"][-1]["content"]: r.connection for r in server.requests}


WRAPPED = """
class Wrapper(requests.adapters.BaseAdapter):
    inner = requests.adapters.HTTPAdapter()
    send, close = inner.send, inner.close
session = requests.Session()
session.mount("http://", Wrapper())
"""


@pytest.mark.parametrize(
    ("session", "fork"),
    [
        ("session = None", "os.fork"),
        ("session = requests.Session()", "os.fork"),
        (WRAPPED, "os.fork"),
        ("session = None", "ctypes.PyDLL(None).fork"),
    ],
    ids=["own", "users", "other-adapter", "forked-from-c"],
)
def test_a_child_has_connections_of_its_own(session, fork, run, llm_server):
    llm_server.add(echo)
    ask = f"""
client = new_client(session=session)
def ask(question):
    print(client.stream(question).run().text)
ask("before")
in_child(lambda: (ask("child"), ask("child again")), {fork})
ask("after")
"""
    assert run(session + ask) == ["before", "child", "child again", "after"]
    assert connections(llm_server) == {"before": 1, "child": 2, "child again": 2, "after": 1}


@pytest.mark.parametrize(
    "setup",
    [
        "session = requests.Session(); client = lambda: new_client(session=session)",
        WRAPPED + "made = new_client(session=session); client = lambda: made",
    ],
    ids=["client-made-in-child", "other-adapter"],
)
def test_also_if_only_the_application_has_used_the_session(setup, run, llm_server):
    llm_server.add(echo)
    program = """
session.post(f"{URL}/chat/completions", json={"messages": [{"content": "parent"}]})
in_child(lambda: client().chat("child"))
"""
    run(setup + program)
    assert connections(llm_server) == {"parent": 1, "child": 2}


STALLED = """
client, heard = new_client(), EventRecorder()
client.bus.subscribe(heard)
client.bus.on_message_end(lambda event: print("end", event.message.stop_reason))
stream = client.stream("Hi")
def resume():
    requests.post(f"{URL}/chat/completions", json={})
"""


@pytest.fixture
def _stalls_until_the_next_request(llm_server):
    llm_server.add(
        Reply("One and two", fault=Fault.stall("One")),
        lambda request: llm_server.resume() or Reply("Resumed"),
    )


@pytest.mark.usefixtures("_stalls_until_the_next_request")
@pytest.mark.parametrize(
    "leave", ["lambda: None", "stream.cancel", "client.close", "stream.__exit__"]
)
def test_a_child_leaves_its_parents_stream_alone(leave, run):
    program = f"""
stream.start()
heard.wait_for("text_delta")
in_child({leave})
resume()
print(stream.result(WAIT).text)
"""
    assert run(STALLED + program) == ["end stop", "One and two"]


@pytest.mark.usefixtures("_stalls_until_the_next_request")
@pytest.mark.parametrize(
    "drive",
    ["stream.on_text_start(fork); stream.run()", "[e.seq == 1 and fork(e) for e in stream]"],
    ids=["handler", "loop"],
)
def test_also_when_its_exit_unwinds_the_driver(drive, run):
    program = f"""
def fork(event):
    in_child(lambda: None)
    resume()
with client:
    {drive}
print(stream.message.text)
"""
    assert run(STALLED + program) == ["end stop", "One and two"]


def test_a_child_is_told_that_it_cannot_have_the_result(run):
    assert run("""
        stream = Reply("Hi", fault=Fault.stall()).stream().start()
        def ask():
            try:
                stream.result()
            except RuntimeError as error:
                print(error)
        in_child(ask)
    """) == ["this stream began before a fork, and only the parent can finish it"]


def test_a_cancel_reaches_the_server_though_a_child_holds_the_socket(run, llm_server):
    llm_server.add(
        Reply("Hi", fault=Fault.stall()),
        lambda request: Reply(str(llm_server.requests[0].hung_up.wait(WAIT))),
    )
    assert run("""
        stream = new_client(idle_timeout=2).stream("Hi")
        reading, writing = os.pipe()
        def fork(event):
            if not os.fork():
                os.close(writing), os.read(reading, 1), os._exit(0)
        stream.on_text_start(fork)
        try:
            stream.run()
        except StreamError:
            print(new_client().chat("Did it hang up?").text)
    """) == ["True"]


def test_a_child_gets_empty_queues_and_a_worker_of_its_own(run):
    assert run("""
        bus, heard, busy, released = Bus(), [], threading.Event(), threading.Event()
        def slow(event):
            heard.append(event.stream_id)
            if event.stream_id == "parent":
                busy.set(), released.wait(WAIT)
        subscription = bus.subscribe(slow, via=ThreadDelivery(max_pending=10))
        Reply("Hi").stream(bus=bus, stream_id="parent").run()
        busy.wait(WAIT)
        def count():
            subscription.flush()
            print(heard.count("parent"), heard.count("child"))
        long_reply = Reply("x" * 96, delta_size=1)
        in_child(lambda: (long_reply.stream(bus=bus, stream_id="child").run(), count()))
        released.set()
        count()
    """) == ["1 100", "5 0"]


def test_async_handlers_run_on_the_childs_loop(run):
    assert run("""
        bus, ready = Bus(), threading.Event()
        async def show(event):
            print(event.message.text)
        async def serve():
            bus.on_message_end(show)
            bus.subscribe(print, via=AsyncioDelivery(max_pending=1))
            ready.set()
            await asyncio.Event().wait()
        threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()
        ready.wait(WAIT)
        async def ask():
            await Reply("Hi").stream(bus=bus)
        in_child(lambda: asyncio.run(ask()))
    """) == ["Hi"]


def test_locks_that_another_thread_held_are_free(run, llm_server):
    llm_server.add("Hi")
    assert (
        run("""
        from llmevents.subscribers import *
        client, holding = new_client(), threading.Event()
        client.chat("Hi")
        subscribers = [Aggregator(), CallRecorder(), EventRecorder(), ConsoleRenderer()]
        def hold():
            for owner in (client, *subscribers):
                owner._lock.acquire()
            client.bus._router.lock.acquire()
            client._transport.session.get_adapter(URL).poolmanager.pools.lock.acquire()
            holding.set(), threading.Event().wait()
        threading.Thread(target=hold, daemon=True).start()
        holding.wait(WAIT)
        in_child(lambda: (list(map(client.bus.subscribe, subscribers)), client.chat("Hi")))
    """)[0]
        == "Hi"
    )


def test_a_child_neither_writes_to_an_audit_log_nor_keeps_it_locked(run, tmp_path):
    assert run("""
        from llmevents.audit import AuditLog
        log, stream = AuditLog("audit.jsonl", redact=["secret"]), Reply("Hi").stream()
        stream.subscribe(log, critical=True)
        stream.on_text_delta(lambda event: in_child(log.close))
        stream.run()
        reading, writing = os.pipe()
        if os.fork():
            os._exit(0)  # As if killed, with the log still open.
        os.close(writing), os.read(reading, 1)
        while True:  # The parent's descriptors are closed one after another.
            try:
                AuditLog("audit.jsonl").close()
                break
            except LLMEventsError:
                signal.getitimer(0)[0] or signal.alarm(WAIT)
        print("reopened")
    """) == ["reopened"]
    assert verify(tmp_path / "audit.jsonl").ok
    check_grammar(read(tmp_path / "audit.jsonl"))


def test_a_child_does_not_close_a_fake_server(run):
    assert run("""
        with FakeServer("Hi") as server:
            client = server.client()
            client.chat("Hi"), in_child(lambda: None), client.chat("Hi")
        print([request.connection for request in server.requests])
    """) == ["[1, 1]"]


def test_a_child_that_is_forked_in_a_chats_function_can_exit(run):
    assert run("""
        from llmevents import Chat
        def take_turn(run, history):
            if not (child := os.fork()):
                raise SystemExit
            print(os.waitpid(child, 0)[1])
        with Chat(take_turn) as chat:
            chat.send("Hi").result()
    """) == ["0"]
