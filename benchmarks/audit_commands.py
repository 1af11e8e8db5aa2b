"""The auditor's questions on rotated logs of 2,000 and 20,000 calls: CPU time and peak memory.

usage: python benchmarks/audit_commands.py [DIRECTORY]    (logs that it finds there are used again)
"""

import itertools
import os
import random
import struct
import sys
import tempfile
import zlib
from datetime import date, timedelta
from pathlib import Path

from llmevents import Image, Message, Observation, Request, StopReason, ToolCall, Usage
from llmevents.audit import AuditLog
from llmevents.values import events as ev
from llmevents.values.outcome import ErrorInfo

MARCH = 1772323200  # This is the start of 2026-03-01.
QUESTIONS = [
    "show --where user=u-17 --since 2026-03-14 --until 2026-03-14",
    "show --tool refund",
    "stats --by user",
    "export --format html",
]
ASKED = ["Where is order {}?", "Order {} came broken.", "Can I change the address of order {}?"]
ANSWER = (
    "I have looked at the order. It left our warehouse on Tuesday, and should be with you soon."
)


def picture():
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rows = b"".join(b"\0" + bytes((2 * y, 120, 200 - y)) * 160 for y in range(100))
    header = b"IHDR" + struct.pack(">IIBBBBB", 160, 100, 8, 2, 0, 0, 0)
    chunks = map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND"))
    return Image(data=b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def call(id, time, history, tags, part, parent=None):
    """A call's events, with its reply added to `history`. With no `part`, it fails."""
    model = "claude-haiku-4-5" if tags["user"][-1] in "0123" else "claude-sonnet-4-5"
    request = Request(model=model, messages=tuple(history), system="You work for a shop.")
    yield ev.MessageStart(id, 0, time, "anthropic", model, request, tags, parent_id=parent)
    ending = {"stop_reason": StopReason.ERROR, "error": ErrorInfo("overloaded", "Overloaded")}
    if isinstance(part, ToolCall):
        ending = {"stop_reason": StopReason.TOOL_CALLS}
    elif part:
        ending = {"stop_reason": StopReason.STOP}
        yield ev.TextStart(id, 1, time + 0.4, 0)
        yield ev.TextDelta(id, 2, time + 0.5, 0, part)
        yield ev.TextEnd(id, 3, time + 1, 0, part, True)
    usage = Usage(input_tokens=900 * len(history), output_tokens=150) if part else Usage()
    parts = [part] if part else []
    reply = Message("assistant", parts, model=model, provider="anthropic", usage=usage, **ending)
    history += [reply] if part else []
    yield ev.MessageEnd(id, 4, time + 1, reply, Observation(outcome="ok"), tags)


def conversation(number, time, chance):
    """Five calls in four turns, the third of which runs a tool that someone approves."""
    tags, history = {"user": f"u-{number % 20}"}, []
    for turn in range(4):
        id, time = f"{number:06}-{turn}", time + 10
        question = chance.choice(ASKED).format(1000 + number)
        history.append(Message.user(question, *[picture()] * (turn == 1 and number % 5 == 0)))
        if turn != 2:
            fails = turn == 3 and number % 16 == 0
            yield from call(id, time, history, tags, None if fails else ANSWER)
            continue
        tool = ToolCall(f"call_{number}", "track" if number % 4 else "refund", {"order": number})
        yield ev.RunStart(id, 0, time, "answer", tags)
        yield from call(f"{id}a", time, history, tags, tool, id)
        yield ev.Custom(id, 1, time + 2, "approved", {"by": f"staff-{number % 3}", "call": tool.id})
        yield ev.ToolRunStart(id, 2, time + 2, 0, tool)
        yield ev.ToolRunProgress(id, 3, time + 2, 0, "Asking the warehouse\n")
        history.append(Message.tool_result(tool, {"state": "done"}))
        yield ev.ToolRunEnd(id, 4, time + 3, 0, "ok", history[-1].parts[0])
        yield from call(f"{id}b", time + 3, history, tags, ANSWER, id)
        usage = Usage(input_tokens=10800, output_tokens=300)
        yield ev.RunEnd(id, 5, time + 4, "ok", "", usage, tags)


def write_log(folder, calls, max_bytes=1_000_000, days=30):
    """A shop's support chat, with twenty users."""
    chance = random.Random(0)
    times = sorted(MARCH + chance.triangular(0, days * 86400) for _ in range(calls // 5))
    talks = (conversation(number, time, chance) for number, time in enumerate(times))
    folder.mkdir()
    with AuditLog(folder / "audit.jsonl", max_bytes=max_bytes) as log:
        for event in itertools.chain.from_iterable(talks):
            log.on_any(event)


def measure(question, folder):
    """The CPU seconds and the peak megabytes of a process that runs one command."""
    action, *options = question.split()
    words = [sys.executable, "-m", "llmevents", "audit", action, str(folder), *options]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, used = os.wait4(os.posix_spawn(words[0], words, os.environ, file_actions=quiet), 0)
    assert status == 0
    return used.ru_utime + used.ru_stime, used.ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def main(directory):
    folders = {calls: directory / str(calls) for calls in (2_000, 20_000)}
    for calls, folder in folders.items():
        if not folder.exists():
            write_log(folder, calls)
    met = True
    for question in QUESTIONS:
        (time, memory), (more_time, more_memory) = (measure(question, f) for f in folders.values())
        figures = f"{time:.1f} s, {memory:.0f} MB; {more_time:.1f} s, {more_memory:.0f} MB"
        print(f"{question}: {figures}", flush=True)
        met = met and more_time <= 13 * time and more_memory <= 1.2 * memory
    print("Targets at ten times the calls: at most 13 times the time, and 1.2 times the memory")
    return one_day(directory) and many_logs(directory) and met


def one_day(directory):
    """The same day, at the same rate of calls, in a log of a week and in two of a year."""
    logs = {"week": (7, None), "year": (365, None), "year, rotated": (365, 1_000_000)}
    times = []
    for name, (days, max_bytes) in logs.items():
        if not (folder := directory / name).exists():
            write_log(folder, days * 50, max_bytes, days)
        day = date(2026, 3, 1) + timedelta(days // 2)
        times.append(measure(f"show --where user=u-17 --since {day} --until {day}", folder)[0])
        print(f"one user's day in a {name}: {times[-1]:.2f} s", flush=True)
    print("Target: at most twice the time in a year as in a week")
    return max(times) <= 2 * times[0]


def many_logs(directory):
    times = []
    for count in (100, 1000):
        (folder := directory / f"{count} logs").mkdir(exist_ok=True)
        for number in range(len(list(folder.glob("*.jsonl"))), count):
            with AuditLog(folder / f"{number}.jsonl") as log:
                for event in conversation(number, MARCH + number, random.Random(0)):
                    log.on_any(event)
        seconds, memory = measure("stats", folder)
        times.append(seconds)
        print(f"stats of {count:,} logs: {seconds:.1f} s, {memory:.0f} MB", flush=True)
    return times[1] <= 13 * times[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(0 if main(Path(sys.argv[1] if sys.argv[1:] else name)) else "a target was missed")
