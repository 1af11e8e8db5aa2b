"""Shorthands for the tests of the audit log and the other observers."""

import hashlib
import hmac
import re
import sys

import attrs
from helpers import (
    CLAUDE_START,
    block,
    claude_call,
    claude_end,
    outcome_of,
    rich_reply,
)

from llmevents import Bus, Request, Run, Stream, ToolCall, to_dict
from llmevents.audit import AuditLog, records, replay
from llmevents.audit.files import rotated_name
from llmevents.helpers import encode
from llmevents.testing import EventRecorder, Reply, check_grammar


def events_of(stream):
    stream.subscribe(recorder := EventRecorder())
    outcome_of(stream)
    return recorder.events


def rich_events(stream_id="s", **options):
    return events_of(rich_reply(**options).stream(stream_id=stream_id))


def cited_events(word="tides"):
    """Every kind of block, with `word` in each, split over deltas where there are any."""
    head, tail = word[:3], word[3:]
    source = {
        "type": "web",
        "url": f"https://example.org/{word}",
        "title": word,
        "cited_text": word,
    }
    body = CLAUDE_START + block(
        0,
        {"type": "thinking", "thinking": ""},
        {"type": "thinking_delta", "thinking": f"Hm, {head}"},
        {"type": "thinking_delta", "thinking": tail},
        {"type": "signature_delta", "signature": f"signed {word}"},
    )
    body += block(1, {"type": "web_search_tool_result", "content": [{word: word}]})
    body += block(
        2,
        {"type": "text", "text": ""},
        {"type": "citations_delta", "citation": source},
        {"type": "text_delta", "text": f"About {head}"},
        {"type": "text_delta", "text": f"{tail}.\r\n"},
    )
    body += claude_call(3, '{"q": "' + head, tail + '"}') + claude_end("tool_use")
    return events_of(Stream(body, "anthropic", stream_id="cited", raw_frames=True))


def play_turn(bus, word="tides"):
    """A turn with a sub-agent and tools that overlap. `word` is in all content, and split up."""
    shell, delete, fetch = (ToolCall(name, name, {"q": word}) for name in ("shell", "rm", "fetch"))
    with Run("answer", bus=bus, run_id="turn", metadata={"user": "u1"}) as run:
        Reply(word, shell).stream(stream_id="first").run()
        with run.tool(shell) as tool:
            tool.progress(f"found {word[:4]}")
            run.emit("approved", {"by": word})
            with run.tool(delete) as denied:
                denied.deny(f"Not {word}")
            tool.progress(f"{word[4:]}\nand more\n")
            with Run("helper", run_id="helper"):
                Reply(word, stop_reason="length").stream(stream_id="inner").run()
            tool.result(f"Exit 0, {word}")
        with run.tool(fetch, catch=OSError):
            raise OSError(word)


def turn_events(word="tides"):
    (bus := Bus()).subscribe(recorder := EventRecorder())
    play_turn(bus, word)
    return recorder.events


def write(path, events, **options):
    with AuditLog(path, **options) as log:
        for event in events:
            log.on_any(event)
    return log


def write_version_1(path, *files, key=None):
    """A log as the first release wrote it. Each of `files` is a list of events or dicts."""
    key_bytes, n, head = records.key_bytes(key), 0, None
    opening = {"time": 1.0, "level": "events", "redacted": False, "lost": 0, "torn": None}
    opening["chain"] = records.chain_name(key_bytes)
    for events in files:
        if n:
            path.rename(rotated_name(path, n - 1))
        bodies = [{"open": opening | {"reason": "rotation" if n else "start"}}]
        bodies += [{"event": e if isinstance(e, dict) else to_dict(e)} for e in events]
        with path.open("wb") as file:
            for body in bodies:
                line = encode({"v": 1, "n": n, "prev": head, **body})[:-1]
                digest = hmac.new(key_bytes, line, "sha256") if key else hashlib.sha256(line)
                head = digest.hexdigest()
                file.write(b'%s,"hash":"%s"}\n' % (line, head.encode()))
                n += 1


def replayed(path, *args, **options):
    """The events of a replay, having checked their grammar."""
    bus = Bus(on_error="raise")
    bus.subscribe(recorder := EventRecorder())
    replay(path, bus, *args, **options)
    check_grammar(recorder.events)
    return recorder.events


def call_events(id, history, reply="Noted", *, system=None, tools=(), at=None, **tags):
    """The events of a call that has a request, and with `at` happened at that time."""
    start, *rest = events_of(Reply(reply).stream(stream_id=id, metadata=tags))
    request = Request(model="m", messages=tuple(history), system=system, tools=tuple(tools))
    start = attrs.evolve(start, request=request)
    return [attrs.evolve(event, time=at or event.time) for event in (start, *rest)]


def files_of(path):
    """What the log's folder holds, by name."""
    return {file.name: file.read_bytes() for file in sorted(path.parent.iterdir())}


def after_each_kill(path, action):
    """Run `action`, and then put back each state of the folder that killing it could have left.

    A kill leaves whatever the system calls so far have done, or part of a write that appends.
    """
    calls = {"write", "flush", "close", "__exit__", "open", "replace", "rename", "unlink"}
    states = [files_of(path)]

    def watch(frame, kind, function):
        if kind == "c_return" and function.__name__ in calls:
            now, before = files_of(path), states[-1].get(path.name, b"")
            current = now.get(path.name, b"")
            if current != before and current.startswith(before):
                states.append(now | {path.name: current[: (len(before) + len(current)) // 2]})
            if now != states[-1]:
                states.append(now)

    sys.setprofile(watch)
    try:
        action()
    finally:
        sys.setprofile(None)
    for state in states:
        for file in path.parent.iterdir():
            file.unlink()
        for name, data in state.items():
            path.with_name(name).write_bytes(data)
        yield state


def without_seals(text):
    """A short line ends with base64, in which any letters may turn up."""
    return re.sub(r',"[\w+/]{28,36}"\]\}$', "]}", text, flags=re.MULTILINE)
