"""Builders of wire bytes, and shorthands, for all tests."""

import contextlib
import dis
import inspect
import itertools
import json
import linecache
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from llmevents import Client, Parser, Policy, StreamError, Thinking, ToolCall
from llmevents.formats.registry import SENT_FORMATS
from llmevents.runtime.stream import driver_of
from llmevents.testing import Reply, check_grammar

ROOT = Path(__file__).parent.parent
# These keep packages from calling home or looking up cloud credentials, even on import.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": "made-up",
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_GCE_CHECK": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "DO_NOT_TRACK": "1",
}
WAIT = 20  # Seconds after which a wait for an event has plainly failed.
DONE = b"data: [DONE]\n\n"
PROVIDER_OF = {
    format: {"openai-responses": "openai"}.get(format, format) for format in SENT_FORMATS
}
# Python reports and drops an exception that lands in a finalizer, as one from a signal may.
DROPPED_IN_FINALIZERS = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning"
)
POLICIES = {"lenient": Policy.LENIENT, "default": Policy.DEFAULT, "strict": Policy.STRICT}
# The profile says how thorough both Hypothesis and the sweeps are. `conftest.py` lists the choices.
PROFILE = os.environ.get("HYPOTHESIS_PROFILE", "quick")


def stride(quick):
    """The step for a sweep over many cases: `quick` in `make test`, and 1 in `make test-full`.

    A prime is the best choice, because it does not fall into step with a pattern in the cases.
    """
    return quick if PROFILE == "quick" else 1


def rich_reply(**options):
    return Reply(
        Thinking("Two cities."),
        "Looking up both, café ☕.",
        ToolCall("call_a", "get_weather", {"city": "Oslo"}),
        ToolCall("call_b", "get_weather", {"city": "Lima", "days": [1, 2]}),
        **options,
    )


def sse(*payloads):
    return b"".join(b"data: %s\n\n" % json.dumps(payload).encode() for payload in payloads)


def chunk(finish=None, usage=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return sse({"choices": [choice]} | ({"usage": usage} if usage else {}))


def fragment(arguments=None, name=None, id=None, index=0):
    function = {"name": name, "arguments": arguments}
    return chunk(tool_calls=[{"index": index, "id": id, "function": function}])


def named(kind, **fields):
    return b"event: %s\n" % kind.encode() + sse({"type": kind, **fields})


CLAUDE_START = named("message_start", message={"id": "m", "usage": {"input_tokens": 7}})


def block(index, start, *deltas, stop=True, **stop_fields):
    body = named("content_block_start", index=index, content_block=start)
    body += b"".join(named("content_block_delta", index=index, delta=delta) for delta in deltas)
    return body + (named("content_block_stop", index=index, **stop_fields) if stop else b"")


def claude_text(index, text, **options):
    return block(
        index, {"type": "text", "text": ""}, {"type": "text_delta", "text": text}, **options
    )


def claude_call(index, *fragments, type="tool_use", **options):
    start = {"type": type, "id": f"tu_{index}", "name": "f", "input": {}}
    deltas = [{"type": "input_json_delta", "partial_json": text} for text in fragments]
    return block(index, start, *deltas, **options)


def claude_end(reason="end_turn", marker=True):
    body = named("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": 3})
    return body + (named("message_stop") if marker else b"")


def feed(reads, format=None, policy=Policy.DEFAULT):
    parser = Parser(format, policy=policy, stream_id="s")
    return [event for data in reads for event in parser.feed(data)] + parser.close()


def parse(body, format="openai-chat", policy=Policy.DEFAULT):
    """The events of a body, having checked the grammar, and that splitting it changes nothing."""
    events = feed([body], format, policy)
    check_grammar(events)
    error = events[-1].message.error
    assert not (error and "a bug in it" in error.detail)
    if len(body) < 10_000:
        assert feed([body[i : i + 1] for i in range(len(body))], format, policy) == events
    return events


def reply_of(body, format="openai-chat", policy=Policy.DEFAULT):
    return parse(body, format, policy)[-1].message


def verdict(message):
    return message.error.kind if message.error else message.stop_reason


def failure_of(stream):
    with pytest.raises(StreamError) as caught:
        stream.run()
    return caught.value


def outcome_of(stream):
    try:
        return stream.run()
    except StreamError as error:
        return error.partial


def closed_port_url():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{sock.getsockname()[1]}"


def unavailable(reason):
    """A missing system program is a skip on a laptop, and a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    return found or unavailable(f"{names[0]} is not installed")


def run_python(*args, **options):
    options = {"capture_output": True, "text": True, "timeout": 100} | options
    return subprocess.run([sys.executable, *map(str, args)], **options)


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("llmevents")


def is_back_from_await(frame):
    """Or from `yield from`. Python runs no signal handler until the innermost one has resumed."""
    operation, where = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return dis.opname[operation] == "RESUME" and where & 3 >= 2


@contextlib.contextmanager
def raising_at(number, error, *, lines=False):
    """Raise at the `number`th place in our code. Yields a list that says whether it has.

    The places are those where Python runs signal handlers: on entering a function, and after a call
    into C. With `lines` they are the beginnings of lines, which covers the jump back in a loop.
    If `error` is a function, it is called there as a signal handler would be.
    """
    places, raised = itertools.count(), []

    def watch(frame, kind, argument):
        if not is_ours(frame):
            return None  # Python then does not trace the lines of this frame, which saves time.
        if kind == "line":
            # Python gives a `with` line twice, and never runs a handler at its exit.
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            counts = not line.lstrip().startswith(("with ", "async with "))
        elif kind == "c_return":  # Nor does it between a lock's `__enter__` and the block.
            counts = argument.__name__ != "__enter__"
        else:
            counts = kind == "call" and not lines and not is_back_from_await(frame)
        if counts and next(places) == number:
            raised.append(True)
            if not inspect.isfunction(error):
                raise error
            error()
        return watch

    install, before = (sys.settrace, sys.gettrace()) if lines else (sys.setprofile, None)
    install(watch)
    try:
        yield raised
    finally:
        install(before)


def body_for(messages, provider, format=None, **options):
    """The JSON that a client would send. The stream is never driven, so nothing is sent."""
    options.setdefault("model", "claude")
    with Client(provider, format=format, base_url="http://127.0.0.1:9", api_key="key") as client:
        stream = client.stream(messages, **options)
        return json.loads(driver_of(stream).source._body.data)


posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, modes or limits")
