"""A key is masked however a URL, a server or an exception spells it."""

import html
import json
import traceback
from urllib.parse import quote, quote_plus

import pytest
from helpers import closed_port_url, failure_of
from hypothesis import given
from hypothesis import strategies as st
from wire_helpers import client_for

from llmevents.testing import Reply
from llmevents.values.masking import Masker

KEY = "Zm9v/SECRET+YmFy&<=="


def in_json(text):
    return json.dumps(text)[1:-1]


def as_php_does(text):
    return in_json(text).replace("/", "\\/")


SPELLINGS = [
    lambda text: quote(text, safe=""),
    lambda text: quote(quote(text, safe="")),
    lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    quote_plus,
    as_php_does,
    lambda text: as_php_does(as_php_does(text)),
    lambda text: "".join(f"\\u{ord(c):04X}" if c.isascii() else in_json(c) for c in text),
    html.escape,
]


@given(st.text(st.characters(codec="utf-8"), min_size=8, max_size=12), st.sampled_from(SPELLINGS))
def test_any_secret_in_any_spelling(secret, spell):
    secret = f"k{secret}k"
    assert Masker([secret]).text(f"({spell(secret)})") == "(***)"


@pytest.mark.parametrize("name", ["key", "api-key", "code", "sig", "accessKey"])
@pytest.mark.parametrize("written", [quote(KEY, safe=""), "Zm9v/SECRET+YmFy==", "SECRET%7E%ff|c"])
def test_a_key_in_the_query_is_in_no_traceback(name, written):
    error = failure_of(client_for(f"{closed_port_url()}/v1?{name}={written}").stream("Hi"))
    assert "SECRET" not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize("spell", [as_php_does, SPELLINGS[0]])
def test_an_echoed_key_is_in_no_raw_frame(spell, llm_server, bus, event_recorder):
    frame = f'event: {KEY}\ndata: {{"error": {{"message": "bad key {spell(KEY)}"}}}}\n\n'
    llm_server.add(Reply.capture(frame.encode()))
    client = llm_server.client(bus=bus, api_key=KEY, max_retries=0)
    assert failure_of(client.stream("Hi", raw_frames=True)).error.detail == "bad key ***"
    assert "raw_frame" in event_recorder.types and "SECRET" not in repr(event_recorder.events)


@pytest.mark.parametrize("at", ["text_delta", "message_end"])
def test_a_critical_subscribers_error_is_masked(at, llm_server, event_recorder):
    def quote_the_key(event):
        if event.type == at:
            raise ValueError("cannot store fake-api-key")

    llm_server.add("Hi")
    stream = llm_server.client().stream("Hi")
    stream.subscribe(event_recorder), stream.subscribe(quote_the_key, critical=True)
    assert failure_of(stream).error.detail.endswith("cannot store ***")
    assert "fake-api-key" not in repr(event_recorder.events)


def test_a_key_in_a_note_or_in_a_group_is_a_leak():
    masker, noted, outer = Masker([KEY]), OSError("failed"), ValueError("failed too")
    outer.__cause__ = noted
    noted.add_note("while sending")
    errors = [noted, outer, ExceptionGroup("several", [OSError(), outer])]
    assert not any(map(masker.leaks, errors))
    noted.add_note(f"with the key {KEY}")
    assert all(map(masker.leaks, errors))


def test_a_secret_name_covers_the_strings_in_its_list():
    value = {"api_key": ["secret", ["nested"], 1, {"label": "kept"}], "stop": ["kept"]}
    masked = {"api_key": ["***", ["***"], 1, {"label": "kept"}], "stop": ["kept"]}
    assert Masker().value(value) == masked
