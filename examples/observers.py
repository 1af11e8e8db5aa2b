"""Logging, metrics and the message so far, on one bus. It needs no key and no network.

usage: python examples/observers.py
"""

import contextlib
import logging

from llmevents import Bus, StreamError, TextDelta
from llmevents.subscribers import Aggregator, CallRecord, CallRecorder, EventLogger
from llmevents.testing import FakeServer, Reply


def report(call: CallRecord) -> None:
    print(f"{call.metadata['purpose']}: {call.stop_reason} after {call.duration:.3f} s")


def main() -> None:
    logging.basicConfig(level=logging.INFO)
    bus = Bus()
    bus.subscribe(EventLogger())
    bus.subscribe(calls := CallRecorder(report))
    bus.subscribe(aggregator := Aggregator())

    @bus.on_text_delta
    def show(event: TextDelta) -> None:
        if message := aggregator.message(event.stream_id):
            print("so far:", message.text)

    with FakeServer("Air scatters blue light.", Reply.http_error(401)) as server:
        client = server.client(bus=bus)
        for purpose in ("answer", "title"):
            with contextlib.suppress(StreamError):
                client.stream("Why is the sky blue?", metadata={"purpose": purpose}).run()

    for model, totals in calls.totals.items():
        print(f"{model}: {totals.calls} calls, {totals.failed} failed")


if __name__ == "__main__":
    main()
