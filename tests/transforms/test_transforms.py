"""Each subscriber's own copy keeps the grammar, on every split and every ending."""

import asyncio
import itertools
import json
import re
import threading

import pytest
import regex
from helpers import CLAUDE_START, DONE, WAIT, block, chunk, claude_end, outcome_of, run_python
from hypothesis import given
from hypothesis import strategies as st

from llmevents import (
    Bus,
    ConfigError,
    Pipeline,
    Run,
    Stream,
    StreamError,
    Text,
    Thinking,
    ToolCall,
    event_from_dict,
    to_dict,
)
from llmevents.testing import EventRecorder, Fault, Reply, check_grammar
from llmevents.transforms import Redact, Sentences, Smooth, Transform
from llmevents.web import SSEBody

EMAIL = r"[\w.+-]+@[\w-]+\.[\w.]*\w"


class Shout(Transform):
    def feed(self, text):
        return text.upper()


class Nothing(Transform):
    def feed(self, text):
        return ""


def stream_of(pieces):
    return Stream(b"".join(chunk(content=piece) for piece in pieces) + chunk("stop") + DONE)


def heard(stream, *through):
    with stream.subscribe(recorder := EventRecorder(), through=through):
        outcome_of(stream)
    check_grammar(recorder.events)
    return recorder.events


def deltas(events):
    return [event.delta for event in events if event.type == "text_delta"]


def cut_at(text, places):
    bounds = [0, *sorted(place % (len(text) + 1) for place in places), len(text)]
    return [text[a:b] for a, b in itertools.pairwise(bounds)]


PLACES = st.lists(st.integers(0, 200), max_size=30)


@given(
    through=st.lists(
        st.sampled_from([Redact(EMAIL), Sentences(), Smooth(), Shout(), Nothing()]), max_size=3
    ),
    size=st.integers(1, 30),
    ending=st.sampled_from(["stop", "length", "cut", "error", "cancel"]),
    at=st.integers(0, 3000),
)
def test_the_grammar_holds_on_every_ending(through, size, ending, at):
    parts = (
        Thinking("Ask ann@x.org."),
        "Mail bo@x.org. Soon.",
        ToolCall("c", "f", {"to": "c@x.org"}),
    )
    fault = {"cut": Fault.cut(at=at), "error": Fault.error()}.get(ending)
    reason = "length" if ending == "length" else None
    stream = Reply(*parts, "Done", delta_size=size, fault=fault, stop_reason=reason).stream(
        "anthropic"
    )
    stream.on_any(lambda event: ending == "cancel" and event.seq == at % 20 and stream.cancel())
    stream.subscribe(original := EventRecorder())
    events = heard(stream, *through)
    assert events[-1].message.stop_reason == original.events[-1].message.stop_reason
    if any(isinstance(step, Redact) for step in through):
        assert "@" not in str(list(map(to_dict, events)))


PATTERNS = [
    "ab",
    "a+",
    "a(bc)?",
    "abc|b",
    r"\bab\b",
    r"a\Bb?",
    "a(?=bc)",
    "a(?!bc)",
    "(?<=ab)c+",
    "(?s)a.*?c",
    "c$",
    "(?m)^b.*$",
    "b*",
    r"(a|b)\1",
    "(?i)AB[$ ]",
    r"\w+ b",
    r"\b[ab]+c\b",
    r"([ab ]*)c(?!a)",
    r"[ab]{2,}b",
    r"\w+c|b",
    re.compile("a b # comment", re.VERBOSE),
]


@given(
    st.lists(st.sampled_from(PATTERNS), max_size=3),
    st.text("abc \n", min_size=1, max_size=40),
    PLACES,
)
def test_redact_gives_the_same_however_the_text_is_split(patterns, text, places):
    whole, done = "", 0
    for start, end in sorted(
        m.span() for each in patterns for m in re.finditer(each, text) if m[0]
    ):
        whole += text[done:start] + "#" if start >= done else ""
        done = max(done, end)
    whole += text[done:]
    assert heard(stream_of(cut_at(text, places)), Redact(patterns, "#"))[-1].message.text == whole


def test_redact_holds_back_only_what_could_become_a_match():
    events = heard(
        stream_of(["Call ", "55", "5-", "x or 555-", "1234", " now"]), Redact(r"\d{3}-\d{4}")
    )
    assert deltas(events) == ["Call ", "555-x or ", "[REDACTED] now"]


def test_a_long_match_and_long_context():
    text = "x " * 500 + "key=" + "s" * 5000 + " and more"
    pieces = re.findall(".{1,3}", text)
    events = heard(stream_of(pieces), Redact(r"(?<=key=)\w+"))
    assert events[-1].message.text == "x " * 500 + "key=[REDACTED] and more"


@pytest.mark.parametrize("options", [{"fault": Fault.cut()}, {"stop_reason": "length"}])
def test_the_beginning_of_a_match_is_not_shown_when_the_reply_is_cut(options):
    assert (
        heard(Reply("Mail ann@exam", **options).stream(), Redact(EMAIL))[-1].message.text == "Mail "
    )
    call = ToolCall("c", "f", raw_arguments='{"to": "ann@exam')
    assert "ann" not in str(heard(Reply(call, **options).stream(), Redact(EMAIL)))


def test_redact_covers_a_whole_turn_for_that_subscriber_alone(llm_server, bus, event_recorder):
    bus.subscribe(own := EventRecorder(), through=[Redact([EMAIL])])
    llm_server.add(Reply(ToolCall("c", "f", raw_arguments='{"to": "ann\\u0040x.org"}')))
    with pytest.raises(OSError), Run(bus=bus) as run:
        reply = llm_server.client(bus=bus).stream("To ann@x.org", raw_frames=True).run()
        with run.tool(reply.tool_calls[0]) as tool:
            run.emit("approved", {"by": "ann@x.org"})
            for letter in "Sent to ann@x.org":
                tool.progress(letter)
            raise OSError("ann@x.org bounced")
    check_grammar(own.events)
    assert "ann" not in str(list(map(to_dict, own.events)))
    output = "".join(event.delta for event in own.events if event.type == "tool_run_progress")
    assert output == "Sent to [REDACTED]" and reply.tool_calls[0].arguments == {"to": "ann@x.org"}
    assert "ann@x.org" in event_recorder.events[-1].detail


SENTENCES = [
    ["Dr. Lee paid $3.50, e.g. for tea. ", "Was it good? ", "Yes!"],
    ["It left at 5 p.m. and was late. ", "We ate figs, etc. ", "Then we slept."],
    ["J. R. Tolkien left the U.S. Army. ", "See example.com for more."],
    ['"Stop!" he said. ', '"Why?" ', "Nobody knew... or cared."],
    ["# Steps\n", "\n1. Mix it.\n", "2. Bake it"],
    ["你好。", "他说：「走吧。」", "真的吗？！", "是的"],
    ["آج موسم اچھا ہے۔ ", "ዛሬ ጥሩ ነው። ", "今日は３．５度．", "Yes"],  # noqa: RUF001
    ["A very " + "long " * 100 + "one by Mr. Lee. ", "Short."],
]


@given(st.sampled_from(SENTENCES), PLACES, st.booleans())
def test_sentences_however_the_text_is_split(sentences, places, by_letter):
    text = "".join(sentences)
    assert (
        deltas(heard(stream_of(text if by_letter else cut_at(text, places)), Sentences()))
        == sentences
    )


def test_a_sentence_comes_as_soon_as_it_has_ended():
    sentences = Sentences()
    assert [sentences.feed(text) for text in ("Hi.", " ", "好。")] == [[], ["Hi. "], ["好。"]]


@pytest.mark.parametrize("options", [{"fault": Fault.cut()}, {"stop_reason": "length"}])
@pytest.mark.parametrize(
    ("rest", "kept"),
    [
        ("Delete everything", []),
        ("It costs 3.", []),
        ("Do rm . on", []),
        ("All excl. the", []),
        ("Sure?", ["Sure?"]),
    ],
)
def test_an_unfinished_sentence_is_dropped(options, rest, kept):
    events = heard(Reply(f"Hello. {rest}", **options).stream("anthropic"), Sentences())
    assert deltas(events) == ["Hello. ", *kept] and not events[-1].message.complete


def test_a_refusal_is_spoken_whole():
    events = heard(Reply(Text("No. I cannot help.", refusal=True)).stream(), Sentences())
    assert "".join(deltas(events)) == "No. I cannot help."


def test_a_citation_ends_no_sentence_and_stays_with_its_words():
    body, source = CLAUDE_START, {"type": "web", "url": "https://example.org"}
    for index, text in enumerate(["It leaves ", "at nine", " daily. Go", "."]):
        cited = [{"type": "citations_delta", "citation": source}] * (index == 1)
        body += block(
            index, {"type": "text", "text": ""}, *cited, {"type": "text_delta", "text": text}
        )
    events = heard(Stream(body + claude_end("end_turn")), Sentences())
    assert deltas(events) == ["It leaves at nine daily. ", "Go."]
    assert [len(part.citations) for part in events[-1].message.parts] == [1, 0]


def test_a_transform_that_raises_fails_closed():
    class Fussy(Transform):
        def feed(self, text):
            if text == "secret":
                raise ValueError(text)
            return text

    errors, bus = [], Bus(on_error=lambda error, event, subscriber: errors.append(error))
    bus.subscribe(own := EventRecorder(), through=[Fussy()])
    assert Reply("Hello secret after", delta_size=6).stream(bus=bus).run().complete
    check_grammar(own.events)
    message = own.events[-1].message
    assert (message.text, message.complete, len(errors)) == ("Hello ", False, 1)
    assert "secret" not in str(own.events)


def test_each_block_has_its_own_state_and_a_late_subscriber_hears_nothing(bus):
    class Count(Transform):
        def __init__(self):
            self.seen = []

        def feed(self, text):
            self.seen.append(text)
            return ""

        def flush(self):
            return "|".join(self.seen)

    ends = []
    bus.subscribe(
        lambda e: e.type == "message_end" and ends.append(e.message.text), through=[Count()]
    )
    one, two = (Reply(text, delta_size=1).stream(bus=bus) for text in ("ab", "cd"))
    one.on_text_start(lambda event: one.subscribe(pytest.fail, through=[Shout()]))
    list(zip(one, two, strict=True))
    assert ends == ["a|b", "c|d"]


def test_mistakes(bus):
    with pytest.raises(TypeError, match="takes transforms"):
        bus.subscribe(print, through=[Smooth])
    with pytest.raises(ValueError, match="cannot be paced"):
        bus.subscribe(print, through=[Smooth()], critical=True)
    with pytest.raises(ConfigError, match="not a regular expression"):
        Redact(["("])


def paced(monkeypatch, arrivals):
    """Runs `Smooth` on a clock of the test's. `arrivals` has the tick at which each event comes."""
    pipeline, shown, waiting = Pipeline([Smooth()]), [], list(arrivals)
    for tick in itertools.count():
        monkeypatch.setattr(
            "llmevents.transforms.smooth.monotonic", lambda tick=tick: tick * Pipeline.TICK
        )
        while waiting and waiting[0][0] <= tick:
            shown += [(tick, event) for event in pipeline.push(waiting.pop(0)[1], pytest.fail)]
        shown += [(tick, event) for event in pipeline.poll(pytest.fail)]
        if not (waiting or pipeline.is_holding()):
            break
    check_grammar([event for _, event in shown])
    return shown


def ticks_of_letters(timed):
    return [tick for tick, event in timed if event.type == "text_delta" for _ in event.delta]


@pytest.mark.parametrize("burst", [2, 60, 1000])
def test_smooth_is_even_and_never_late(burst, monkeypatch):
    arrivals = [(12 * e.seq, e) for e in Reply("字" * burst * 10, delta_size=burst).stream()]
    shown = ticks_of_letters(paced(monkeypatch, arrivals))
    lags = [b - a for a, b in zip(ticks_of_letters(arrivals), shown, strict=True)]
    assert min(lags) >= 0 and max(lags) * Pipeline.TICK <= 0.3
    assert max(map(shown.count, set(shown))) <= burst / 12 * 1.5 + 1


def test_smooth_splits_no_grapheme(monkeypatch):
    text = "e\u0301👩\u200d👩\u200d👧🇳🇴🇸🇪👍🏽" * 3
    shown = paced(monkeypatch, [(e.seq, e) for e in Reply(text, delta_size=1).stream()])
    pieces = deltas(event for _, event in shown)
    assert [g for piece in pieces for g in regex.findall(r"\X", piece)] == regex.findall(
        r"\X", text
    )


def test_smooth_gives_the_rest_at_once_on_a_failure(monkeypatch):
    events = heard(Reply("x" * 500, fault=Fault.error()).stream())
    assert {tick for tick, _ in paced(monkeypatch, [(0, event) for event in events])} == {0}


def test_smooth_runs_handlers_on_its_own_thread_and_keeps_a_runs_order(bus):
    threads, own = set(), EventRecorder()
    bus.subscribe(
        lambda e: [threads.add(threading.current_thread()), own.on_any(e)], through=[Smooth()]
    )
    with Run(bus=bus):
        Reply("x" * 200, delta_size=200).stream().run()
    own.wait_for("run_end")
    check_grammar(own.events)
    assert "".join(deltas(own.events)) == "x" * 200 and threading.current_thread() not in threads


def test_smooth_with_an_async_handler():
    async def main():
        done = asyncio.Event()

        async def handle(event):
            events.append(event)
            if event.type == "message_end":
                done.set()

        stream = Reply("Hello there").stream()
        stream.subscribe(handle, through=[Smooth(0.1)])
        await stream
        await asyncio.wait_for(done.wait(), WAIT)

    events = []
    asyncio.run(main())
    check_grammar(events)


def test_what_smooth_holds_at_exit_is_delivered():
    code = """
from llmevents.testing import Reply
from llmevents.transforms import Smooth
stream = Reply("Hello there").stream()
stream.subscribe(lambda event: print(getattr(event, "delta", ""), end=""), through=[Smooth(60)])
stream.run()
"""
    assert run_python("-c", code).stdout == "Hello there"


@pytest.mark.parametrize("is_async", [False, True])
def test_an_sse_body(is_async):
    async def read():
        return [data async for data in body]

    body = SSEBody(Reply("Mail ann@x.org now.").stream(), through=[Redact(EMAIL), Smooth(0.1)])
    text = b"".join(asyncio.run(read()) if is_async else body).decode()
    events = [event_from_dict(json.loads(data)) for data in re.findall("^data: (.*)", text, re.M)]
    check_grammar(events)
    assert events[-1].message.text == "Mail [REDACTED] now." and "id: " not in text


def test_text_deltas():
    async def read():
        return [text async for text in Reply("Hello there").stream().text_deltas()]

    texts = Reply(Thinking("Hm"), "Hello there").stream().text_deltas()
    iter(texts)  # Streamlit probes its argument in this way.
    assert list(texts) == asyncio.run(read()) == ["Hello th", "ere"]
    with pytest.raises(StreamError):
        list(Reply("Hello", fault=Fault.cut()).stream().text_deltas())


@pytest.mark.parametrize("how", ["close", "aclose", "drop", "unread"])
def test_closing_text_deltas_disconnects(how, llm_server):
    async def read_and_close():
        await anext(texts)
        await texts.aclose()

    llm_server.add(Reply("Hello there", fault=Fault.stall()))
    stream = llm_server.client().stream("Hi")
    texts = stream.text_deltas()
    if how == "aclose":
        asyncio.run(read_and_close())
    elif how == "drop":
        next(texts)
        texts = None
    else:
        how == "close" and next(texts)
        texts.close()
    assert stream.message.stop_reason == "cancelled"
    assert not llm_server.requests if how == "unread" else llm_server.requests[0].hung_up.wait(WAIT)


@pytest.mark.parametrize(
    ("text", "delivered"),
    [
        ("Use sk-ABCDEFGH or sk-ABCDEFG", "Use [key] or [cut]"),
        ("Use sk-ABCDEFGH", "Use [key]"),
        (r'{"k": "sk-AAAAAAAA caf\u00e9 sk-CCCCCCC\u00e9', '{"k": "[key] café [cut]'),
        ('{"a":1,"k":"sk-ABC', '{"a":1,"k":"[cut]'),
        ("天空是蓝色的", "天空是蓝色的"),
    ],
)
def test_a_function_does_not_deliver_the_beginning_of_a_secret_that_was_cut_off(text, delivered):
    redact = Redact(lambda text: re.sub(r"sk-[A-Z]{8}", "[key]", text), cut_mark="[cut]")
    stream = Reply(text, stop_reason="length").stream()
    stream.subscribe((heard := []).append, through=[redact])
    stream.run()
    assert heard[-1].message.text == delivered


def test_redact_refuses_what_would_let_a_secret_through():
    async def later(text):
        return text

    for arguments in ({"patterns": later}, {"patterns": ["a"], "cut_mark": None}):
        with pytest.raises(ConfigError):
            Redact(**arguments)
