"""Opening a long chat, and what saving adds to a turn as the chat grows."""

import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from llmevents import Chat
from llmevents.testing import FakeServer, Reply
from llmevents.transcript.storage import TranscriptFile

TURNS, SAMPLE = 1000, 50


def main() -> None:
    append, saving = TranscriptFile.append, [0.0] * TURNS

    def timed(file, turn, event, **options):
        began = time.perf_counter()
        append(file, turn, event, **options)
        saving[turn] += time.perf_counter() - began

    with (
        tempfile.TemporaryDirectory() as folder,
        FakeServer(lambda request: Reply("An answer. " * 40, delta_size=500)) as server,
    ):
        path, client = Path(folder) / "chat.jsonl", server.client()
        with mock.patch.object(TranscriptFile, "append", timed), Chat(client, path=path) as chat:
            for number in range(TURNS):
                chat.send(f"Question {number}").result()
                server.requests.clear()
        first, last = (
            statistics.median(part) * 1000 for part in (saving[:SAMPLE], saving[-SAMPLE:])
        )
        print(f"saving a turn: {first:.1f} ms at first, {last:.1f} ms after {TURNS:,} turns")
        began = time.perf_counter()
        Chat(client, path=path)
        print(f"opening {TURNS:,} turns: {time.perf_counter() - began:.2f} s (target: 1 s)")


if __name__ == "__main__":
    main()
