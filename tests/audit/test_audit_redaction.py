"""Nothing that a pattern matches, as it is written or unescaped, is in the file."""

import datetime
import json
import re
import tempfile
from pathlib import Path

import attrs
import pytest
from audit_helpers import call_events, events_of, replayed, without_seals, write
from helpers import CLAUDE_START, DONE, block, chunk, claude_end, fragment
from hypothesis import example, given
from hypothesis import strategies as st

from llmevents import (
    Bus,
    Citation,
    Message,
    MessageStart,
    Request,
    Run,
    Stream,
    Text,
    ToolCall,
)
from llmevents.audit import AuditLog, read, verify
from llmevents.cli import main
from llmevents.testing import Reply, check_grammar
from llmevents.transforms import Redact

# Only secrets hold a Q or a Z, so any of those in the file is a leak.
PATTERNS = [r"CORP\\\w+", r"pw=\S+", re.escape(r"Q\nZ!Q"), r"sk-\w+", 'Q"Z\tQ']
SECRETS = [r"CORP\aQ", r"CORP\rQZ", r"CORP\u0051Z", r"pw=Q\tZ", "pw=Q\\", r"Q\nZ!Q", "sk-QZ"]
SECRETS += ['Q"Z\tQ', r"sk-Q\u005aQ"]


def escaped(text):
    return json.dumps(text)[1:-1]


def in_code_points(text):
    return "".join(f"\\u{ord(character):04x}" for character in text)


spellings = st.lists(st.sampled_from([escaped, in_code_points]), max_size=2)
filler = st.lists(st.sampled_from(["\\", "\\n", '"', "\n", "é", "\\u00e9", "\\u", "a"]), max_size=3)


@st.composite
def texts(draw):
    words = []
    for secret in draw(st.lists(st.sampled_from(SECRETS), min_size=1, max_size=4)):
        for spell in draw(spellings):
            secret = spell(secret)
        words += ["".join(draw(filler)), secret, "keep"]
    return " ".join(words)


def as_function(text):
    return re.sub("|".join(PATTERNS), "<gone>", text)


def assert_no_secret(path):
    text = without_seals(path.read_text("utf-8"))
    for _ in range(5):
        assert not re.search("[QZ]", text)
        text = re.sub(r"\\+u([0-9a-f]{4})", lambda escape: chr(int(escape[1], 16)), text)


def everywhere(text):
    arguments = json.dumps({"value": text, text: [1]})
    body = chunk(reasoning=text) + b"".join(chunk(content=piece) for piece in text)
    body += fragment(arguments, "f", "c") + fragment(f'{{"cut": "{text} ', "g", "d", index=1)
    _, *events = events_of(Stream(body + DONE, stream_id="s"))
    call = ToolCall("c", "f", {"value": text})
    history = Message.user(text), Message.assistant(call), Message.tool_result(call, [text])
    request = Request(model="m", messages=history, system=text)
    return [MessageStart("s", 0, 0.0, request=request, metadata={text: text}), *events]


@pytest.mark.parametrize("redact", [PATTERNS, as_function], ids=["patterns", "function"])
@given(texts())
def test_no_reading_of_a_secret_is_in_the_file(redact, text):
    with tempfile.TemporaryDirectory() as directory:
        write(path := Path(directory) / "log", everywhere(text), redact=redact)
        assert_no_secret(path)
        message = replayed(path)[-1].message
    if redact is PATTERNS:
        assert message.text.count("keep") == text.count("keep")
        assert message.parts[2].arguments["value"].count("keep") == text.count("keep")


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        (r"CORP\alice, then CORP\robert\n", r"[REDACTED], then [REDACTED]\n"),
        (r'{"a": "sk-\u0041", "b": "x\ty"}', r'{"a": "[REDACTED]", "b": "x\ty"}'),
        ("\\" * 2**11 + "n", "[REDACTED]"),
    ],
    ids=["backslash", "json", "too-deep"],
)
def test_the_rest_stays_as_it_was_written(text, redacted, tmp_path):
    write(tmp_path / "log", events_of(Reply(text).stream()), redact=PATTERNS)
    assert replayed(tmp_path / "log")[-1].message.parts == (Text(redacted),)


def arguments_after(raw, patterns, path):
    write(path, events_of(Stream(fragment(raw, "f", "c") + DONE)), redact=patterns)
    return list(read(path))[-1].message.parts[0].arguments


@pytest.mark.parametrize(
    ("raw", "patterns", "arguments"),
    [
        (r'{"a":"pw=Q\tZ","b":1}', [r"pw=\S+"], {"a": "[REDACTED]", "b": 1}),
        ('{"to":"Q@Z","n":2}', [r"\S+@\S+"], {"to": "[REDACTED]", "n": 2}),
        (r'{"a": "x\npin QZ", "b": 1}', ["(?m)^.*pin.*"], {"a": "[REDACTED]", "b": 1}),
        ('{"n": 1, "pin": "QZ"}', ["pin.*"], {"n": 1, "[REDACTED]": "[REDACTED]"}),
        ('{"pin": 12, "n": 1}', ["pin[^,]*"], {"[REDACTED]": "[REDACTED]", "n": 1}),
        ('{"a": ["-pin", "QZ"]}', ["pin.*"], {"a": ["-[REDACTED]", "[REDACTED]"]}),
        (r'{"a": "CORP\rQZ"}', [r"CORP\\\w+"], {"a": "[REDACTED]"}),
        ('{"pin": "QZ"}', ["pin", r'(?<=pin": ")\w+'], {"[REDACTED]": "[REDACTED]"}),
    ],
)
def test_arguments_agree_with_their_text(raw, patterns, arguments, tmp_path):
    assert arguments_after(raw, patterns, tmp_path / "log") == arguments


def test_a_match_from_a_key_to_its_value_in_tags_and_custom_data(tmp_path):
    with AuditLog(tmp_path / "log", redact=["pin.*"]) as log:
        (bus := Bus()).subscribe(log)
        with Run(bus=bus, metadata={"pin": "QZ"}) as run:
            run.emit("approved", [{"pin": "QZ"}])
    assert_no_secret(tmp_path / "log")


@pytest.mark.parametrize("key", [None, "k"])
def test_a_tag_that_is_redacted_still_finds_its_calls(tmp_path, key, capsys, monkeypatch):
    path, ann = tmp_path / "log", "ann@example.org"
    events = [
        *call_events("a", [], "Hers", user=ann),
        *call_events("b", [], user="bob@example.org"),
    ]
    write(path, events, redact=[r"\S+@\S+"], key=key)
    assert "example" not in path.read_text()
    if key:
        monkeypatch.setenv("LLMEVENTS_AUDIT_KEY", key)
    assert main(["audit", "show", str(path), "--where", f"user={ann}"]) == 0
    assert "Hers" in (out := capsys.readouterr().out) and "Noted" not in out
    assert main(["audit", "erase", str(path), "--where", f"user={ann}"]) == 0
    assert "Hers" not in path.read_text() and path.read_text().count('"redacted_tags":[') == 2
    assert verify(path, key).erased == 1


def test_keys_that_all_match_stay_apart_and_short(tmp_path):
    raw = json.dumps({f"sk-{number}": number for number in range(3000)})
    arguments = arguments_after(raw, [r"sk-\w+"], tmp_path / "log")
    assert list(arguments.values()) == list(range(3000))
    assert max(map(len, arguments)) == len("[REDACTED]'2999")


def test_objects_in_a_callers_dict_are_redacted_as_they_are_written(tmp_path):
    data = {"when": datetime.date(2026, 1, 2), "who": attrs.make_class("User", ["key"])("sk-QZ")}
    history = (Message.assistant(Text("a", citations=[Citation(data=data)])),)
    start = MessageStart("s", 0, 0.0, request=Request(model="m", messages=history))
    write(tmp_path / "log", [start], redact=PATTERNS)
    (citation,) = next(read(tmp_path / "log")).request.messages[0].parts[0].citations
    assert citation.data == {"when": "2026-01-02", "who": {"key": "[REDACTED]"}}


def by_the_log(stream, patterns, path):
    write(path, events_of(stream), redact=patterns)
    return replayed(path)


def by_the_transform(stream, patterns, path):
    stream.subscribe((events := []).append, through=[Redact(patterns)])
    events_of(stream)
    check_grammar(events)
    return events


each_user = pytest.mark.parametrize("redacted", [by_the_log, by_the_transform])


def in_blocks(*texts):
    """A reply of Claude's with a block for each text, and a web search for each `None`."""
    body = CLAUDE_START
    for index, text in enumerate(texts):
        if text is None:
            body += block(index, {"type": "web_search_tool_result", "content": []})
        else:
            deltas = ({"type": "text_delta", "text": letter} for letter in text)
            body += block(index, {"type": "text", "text": ""}, *deltas)
    return Stream(body + claude_end("end_turn"))


@each_user
@pytest.mark.parametrize(
    ("texts", "parts"),
    [
        (["The code is ", "48", "29, I see"], ["The [REDACTED]", ", I see"]),
        (["The code ", "is ", "lost"], ["The code ", "is ", "lost"]),
        (["The code is ", None, "4829."], ["The code is ", "[REDACTED]."]),
        (["The code is 48", None, "29 more"], ["The [REDACTED]", "29 more"]),
    ],
)
def test_a_match_that_spans_text_blocks(redacted, texts, parts, tmp_path):
    whole = in_blocks(*texts).run()
    start = MessageStart("next", 0, 0.0, request=Request(model="m", messages=(whole,)))
    write(tmp_path / "history", [start], redact=[r"code is \d+"])
    assert next(read(tmp_path / "history")).request.messages[0].text == "".join(parts)
    message = redacted(in_blocks(*texts), [r"code is \d+"], tmp_path / "log")[-1].message
    assert [part.text for part in message.parts if isinstance(part, Text)] == parts


JSON_PATTERNS = [
    r"\S+@\S+",
    "é1",
    r"^\d+$",
    r"(?s)a.*?1",
    r'"a": *\d+',
    r"\b1\b",
    "[n\\\\]+",
    "true",
]
json_texts = st.text('a1é@"\\\n 😀', max_size=6)
json_values = st.recursive(
    json_texts | st.integers(0, 200) | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(json_texts, inner, max_size=3),
)


@given(
    st.lists(json_values, max_size=3),
    st.lists(st.sampled_from(JSON_PATTERNS), min_size=1, max_size=2),
    st.integers(1, 9),
    st.sampled_from([(",", ":"), (", ", ": ")]),
)
@example([{"": False, "1": ""}], [r"(?s)a.*?1"], 1, (",", ":"))
def test_json_stays_json_however_it_is_split(value, patterns, size, separators):
    text = json.dumps(value, separators=separators)
    split, whole = (
        by_the_transform(Reply(text, delta_size=each).stream(), patterns, None)[-1].message.text
        for each in (size, len(text))
    )
    assert split == whole
    strings = re.findall(r'"(?:[^"\\]|\\.)*"', whole)
    assert isinstance(json.loads(whole), list)
    assert "é1" not in patterns or not any("é1" in json.loads(each) for each in strings)


@each_user
def test_prose_that_begins_as_json_would(redacted, tmp_path):
    stream = Reply("[Patient: Ann] is 42", delta_size=1).stream()
    events = redacted(stream, [r"\[Patient: \w+\]", r"\d+"], tmp_path / "log")
    assert events[-1].message.text == "[REDACTED] is [REDACTED]"


def test_a_crash_or_a_close_loses_only_what_could_become_a_match(tmp_path):
    events = events_of(Reply("Pay 42 now, with sk-QZ and more", delta_size=1).stream())
    with AuditLog(path := tmp_path / "log", redact=[r"sk-[A-Z]{8}"]) as log:
        for event in events[: 2 + len("Pay 42 now, with sk-QZ")]:
            log.on_any(event)
        assert replayed(path)[-1].message.text == "Pay 42 now, with "
    assert replayed(path)[-1].message.text == "Pay 42 now, with "


@pytest.mark.parametrize("secret", ["sk-QZ", "sk-ABCDEFGH"])
@pytest.mark.parametrize(
    "redact", [[r"sk-[A-Z]{8}"], lambda text: re.sub(r"sk-[A-Z]{8}", "[REDACTED]", text)]
)
def test_a_log_that_is_reopened_at_any_point_of_a_reply_replays_it_whole(redact, secret, tmp_path):
    text = f"Pay with {secret} or sk-A"
    events = events_of(Reply(text, delta_size=2).stream())
    for split in range(1, len(events)):
        for part in (events[:split], events[split:]):
            with AuditLog(path := tmp_path / f"{split}", redact=redact) as log:
                for event in part:
                    log.on_any(event)
        message = replayed(path)[-1].message
        assert message.complete and message.text == text.replace("sk-ABCDEFGH", "[REDACTED]"), split
