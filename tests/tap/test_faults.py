"""The tap when a server, a subscriber or the cycle collector does something unusual."""

import gc
import threading

import httpx
import pytest
from helpers import WAIT, verdict
from test_tap import ASK, LIBRARIES, TEXT

from llmevents import Bus
from llmevents.tap import Tap
from llmevents.testing import Fault, Reply

each_library = pytest.mark.parametrize("post", LIBRARIES.values(), ids=LIBRARIES)


@each_library
def test_an_unknown_encoding_is_ignored(post, llm_server, bus, event_recorder):
    llm_server.add(Reply(TEXT, headers={"content-encoding": "utf-8"}))
    with Tap(bus):
        assert b"".join(post(f"{llm_server.url}/chat/completions", ASK, {})) == Reply(TEXT).body()
    assert verdict(event_recorder.events[-1].message) == "stop"


@pytest.mark.parametrize("library", ["httpx", "requests", "botocore"])
def test_ctrl_c_while_a_response_is_closed(library, llm_server):
    def interrupt(event):
        raise KeyboardInterrupt

    llm_server.add(Reply(TEXT, fault=Fault.stall()))
    bus = Bus()
    bus.on_message_end(interrupt)
    with Tap(bus), httpx.Client() as client:
        url = f"{llm_server.url}/chat/completions"
        if library == "httpx":
            reply = client.send(client.build_request("POST", url, json=ASK), stream=True)
        else:
            next(reply := LIBRARIES[library](url, ASK, {}))
        with pytest.raises(KeyboardInterrupt):
            reply.close()
        assert llm_server.requests[0].hung_up.wait(WAIT)


def test_no_handler_runs_inside_the_collector(llm_server, bus, event_recorder):
    """The collector may run while its thread holds a lock that a handler needs."""
    llm_server.add(Reply(TEXT, fault=Fault.stall()))
    threads = []
    bus.on_text_end(lambda event: threads.append(threading.current_thread()))
    url = f"{llm_server.url}/chat/completions"
    with Tap(bus), httpx.Client() as client, client.stream("POST", url, json=ASK) as response:
        cycle = [response.iter_lines()]
        cycle.append(cycle)
        next(line for line in cycle[0] if "One" in line)
        del cycle
        gc.collect()
        assert event_recorder.wait_for("message_end").message.stop_reason == "cancelled"
    assert threads and threading.current_thread() not in threads
