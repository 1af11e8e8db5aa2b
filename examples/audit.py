"""Logs two calls, checks the log and replays it. It needs no key and no network.

usage: python examples/audit.py
"""

import contextlib
import tempfile
from pathlib import Path

from llmevents import Bus, StreamError
from llmevents.audit import AuditLog, replay, verify
from llmevents.subscribers import ConsoleRenderer
from llmevents.testing import FakeServer, Fault, Reply

EMAIL = r"[\w.+-]+@[\w-]+(\.[\w-]+)+"
REPLIES = [Reply("Mail help@example.org today."), Reply("The other way is", fault=Fault.drop())]


def main(path: Path) -> None:
    with FakeServer(*REPLIES) as server, AuditLog(path, redact=[EMAIL]) as log:
        client = server.client()
        client.bus.subscribe(log)
        client.stream("How do I get help?", metadata={"user": "u-17"}).run()
        with contextlib.suppress(StreamError):
            client.stream("Is there another way?", metadata={"user": "u-17"}).run()

    report = verify(path, expect_head=log.head)
    print(f"ok: {report.ok}, records: {report.records}")

    bus = Bus()
    bus.subscribe(ConsoleRenderer())
    replay(path, bus, speed=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory, "audit.jsonl"))
