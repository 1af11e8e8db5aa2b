"""For any reply, split, cut, mutation and point of cancellation, the promise holds."""

import json
import re

import attrs
from helpers import POLICIES, ROOT, feed, rich_reply
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import SCENARIOS

from llmevents import ErrorInfo, Parser, Policy, Stream, Thinking, ToolCall, to_wire
from llmevents.client.http.response import Dechunker
from llmevents.client.providers import PROVIDERS
from llmevents.formats.framing.eventstream import EventStreamFramer
from llmevents.formats.framing.sse import SseFramer
from llmevents.formats.registry import FORMATS
from llmevents.testing import EventRecorder, Reply, check_grammar

texts = st.text(min_size=1, max_size=20)
scalars = st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.text(max_size=8)
objects = st.dictionaries(
    st.text(max_size=4), st.recursive(scalars, st.lists, max_leaves=4), max_size=3
)
calls = st.builds(
    ToolCall, st.uuids().map(str), st.from_regex("[a-z]{1,6}", fullmatch=True), objects
)
parts = st.lists(texts | texts.map(Thinking) | calls, max_size=5)
formats = st.sampled_from(FORMATS)
policies = st.sampled_from(
    [
        *POLICIES.values(),
        Policy(think_tags=True),
        Policy(max_blocks=2),
        Policy(max_message_bytes=150),
        Policy(max_frame_bytes=160),
        Policy(max_json_depth=1),
    ]
)


@st.composite
def replies(draw):
    content, format = draw(parts), draw(formats)
    return content, format, Reply(*content, delta_size=draw(st.integers(1, 9))).body(format)


def split(data, body):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(body)), max_size=12)))
    return [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]


def check(events):
    check_grammar(events)
    error = events[-1].message.error
    assert not (error and "a bug in it" in error.detail), error


@given(replies(), st.data())
def test_any_reply_arrives_whole_however_it_is_split(reply, data):
    content, format, body = reply
    events = feed(split(data, body), format, Policy.STRICT)
    check(events)
    assert events == feed([body], format) == feed([body])
    message = events[-1].message
    assert message.complete
    assert message.text == "".join(part for part in content if isinstance(part, str))
    assert message.thinking == "".join(p.text for p in content if isinstance(p, Thinking))
    assert [(call.name, call.arguments) for call in message.tool_calls] == [
        (part.name, part.arguments) for part in content if isinstance(part, ToolCall)
    ]


@given(replies(), st.data())
def test_a_cut_reply_is_whole_only_if_nothing_of_it_is_missing(reply, data):
    _, format, body = reply
    head = body[: data.draw(st.integers(0, len(body)))]
    events = feed(split(data, head), format)
    check(events)
    message = events[-1].message
    if message.complete:
        assert message.parts == feed([body], format)[-1].message.parts
    else:
        assert message.tool_calls == ()


@given(replies(), st.integers(0, 40))
def test_cancelling_at_any_event(reply, at):
    stream, recorder = Stream(reply[2], reply[1]), EventRecorder()
    stream.subscribe(recorder)
    stream.on_any(lambda event: event.seq == at and stream.cancel())
    message = stream.run()
    check(recorder.events)
    assert (message.stop_reason == "cancelled") == (at < recorder.events[-1].seq)


QUIRKS = [p for p in sorted(ROOT.glob("tests/quirks/*/*")) if p.suffix != ".json"]
SEEDS = [(path.parent.name, path.read_bytes()) for path in QUIRKS]
SEEDS += [(format, rich_reply().body(format)) for format in FORMATS] * 5
SEEDS += list(SCENARIOS.values()) * 3
JSON_LINE = re.compile(rb"^(?:data: ?)?(\{.*\})\r?$", re.MULTILINE)
strange = st.sampled_from(
    [None, True, -1, 10**12, 10**400, 1e308, float("nan"), "", "\ud800", "\udc00x", "{", "error"]
) | st.sampled_from([[], {}, [None], [[]], [{}], {"\ud800": "\ud800"}, {"type": []}, {"type": "x"}])


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(data, frames):
    for _ in range(data.draw(st.integers(1, 3))):
        found = list(places(frames))
        if not found:
            return
        holder, key = data.draw(st.sampled_from(found))
        other, other_key = data.draw(st.sampled_from(found))
        action = data.draw(st.sampled_from(["replace", "replace", "copy", "delete"]))
        if action == "delete":
            del holder[key]
        else:
            value = other[other_key] if action == "copy" else data.draw(strange)
            holder[key] = json.loads(json.dumps(value))


def frames_of(body):
    if body.startswith(b"\0"):  # As boto3 gives them, so that they can be sent as text.
        return [{name: json.loads(data)} for name, data in EventStreamFramer(2**20).feed(body)]
    found = []
    for line in JSON_LINE.findall(body):
        try:
            found.append(json.loads(line))
        except ValueError:
            continue
    return found


@settings(max_examples=settings.default.max_examples * 6)
@given(st.sampled_from(SEEDS), policies, st.sampled_from(["close", "cancel", "fail"]), st.data())
def test_any_mutation_of_the_frames(seed, policy, ending, data):
    format, original = seed
    frames = frames_of(original)
    mutate(data, frames)
    body = b"".join(b"data: %s\n\n" % json.dumps(frame).encode() for frame in frames)
    body += b"data: [DONE]\n\n" * (ending == "close")
    runs = []
    for reads in ([body], split(data, body)):
        parser = Parser(format, policy=policy, stream_id="s")
        events = [event for read in reads for event in parser.feed(read)]
        events += (
            parser.fail(ErrorInfo("timeout")) if ending == "fail" else getattr(parser, ending)()
        )
        check(events)
        runs.append(events)
    assert runs[0] == runs[1]
    for provider in PROVIDERS:  # Whatever came can go back.
        json.dumps(to_wire([attrs.evolve(events[-1].message, provider=provider)], provider))


@given(st.sampled_from(SEEDS), policies, st.data())
def test_any_damage_to_the_bytes(seed, policy, data):
    body = bytearray(seed[1])
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, len(body)))
        noise = st.binary(max_size=3) | st.sampled_from([b"\n", b"\r", b"{", b"}", b'"', b"data:"])
        body[at : at + data.draw(st.integers(0, 8))] = data.draw(noise)
    format = data.draw(st.sampled_from([None, seed[0]]))
    events = feed([bytes(body)], format, policy)
    check(events)
    assert feed(split(data, bytes(body)), format, policy) == events


@given(
    st.lists(st.binary(min_size=1, max_size=40) | st.just(b"\r\n0\r\n\r\n")),
    st.sampled_from([b"", b";ext=1"]),
    st.sampled_from([b"", b"Trailer: x\r\n"]),
    st.data(),
)
def test_dechunking(chunks, extension, trailer, data):
    wire = b"".join(b"%X%b\r\n%b\r\n" % (len(chunk), extension, chunk) for chunk in chunks)
    wire += b"0\r\n" + trailer + b"\r\n"
    dechunker = Dechunker()
    assert b"".join(map(dechunker.feed, split(data, wire[:-1]))) == b"".join(chunks)
    assert not dechunker.done
    assert (dechunker.feed(wire[-1:]), dechunker.done, dechunker.broken) == (b"", True, False)


def test_corrupt_chunking_is_noticed_and_what_came_before_is_kept():
    dechunker = Dechunker()
    assert (dechunker.feed(b"2\r\nab\r\nxyz\r\n"), dechunker.broken) == (b"ab", True)


SSE_BITS = [b"data: ", b"data:", b"event: a", b"event: ", b'{"a":1}', b"{", b":", b"x", b"\r"]
SSE_BITS += [b"\n", b"\n\n", b"data: 1\n\n", b"event: a\ndata: {}\n\n"] * 2


@settings(max_examples=settings.default.max_examples * 5)
@given(st.lists(st.sampled_from(SSE_BITS), max_size=20).map(b"".join), st.data())
def test_whole_sse_records_read_as_they_do_a_byte_at_a_time(body, data):
    def frames(reads):
        framer = SseFramer(1000)
        return [frame for read in reads for frame in framer.feed(read)] + framer.close()

    assert frames(split(data, body)) == frames(body[i : i + 1] for i in range(len(body)))
