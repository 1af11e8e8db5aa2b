"""The content table, and that whoever reads it treats an unlisted field as content."""

import logging
import typing

import attrs
import pytest
from audit_helpers import write

from llmevents import Event, Message, MessageEnd, Observation
from llmevents.subscribers import EventLogger
from llmevents.values.content import TABLE, rules_of
from llmevents.web.privacy import PrivacyFilter

END = MessageEnd("s", 0, 0.0, Message("assistant", id="secret"), Observation(outcome="clean_eof"))


def records_in(hint):
    if attrs.has(hint):
        yield hint
    inner = [f.type for f in attrs.fields(hint)] if attrs.has(hint) else typing.get_args(hint)
    for each in inner:
        yield from records_in(each)


def test_every_field_that_an_event_can_hold_is_listed():
    fields = {cls: set(attrs.fields_dict(cls)) for cls in records_in(Event)}
    assert fields == {cls: set(row) for cls, row in TABLE.items()}


@pytest.fixture
def unlist(monkeypatch):
    def remove(cls, name):
        monkeypatch.delitem(TABLE[cls], name)
        rules_of.cache_clear()

    yield remove
    rules_of.cache_clear()


@pytest.mark.parametrize("options", [{"level": "metadata"}, {"redact": ["secret"]}])
def test_an_unlisted_field_stays_out_of_an_audit_log(options, unlist, tmp_path):
    write(listed := tmp_path / "listed.jsonl", [END], **options)
    unlist(Message, "id")
    write(unlisted := tmp_path / "unlisted.jsonl", [END], **options)
    assert b"secret" in listed.read_bytes() and b"secret" not in unlisted.read_bytes()


def test_an_unlisted_field_stays_out_of_a_browser(unlist):
    assert PrivacyFilter([], []).event(END).message.id == "secret"
    unlist(Message, "id")
    assert PrivacyFilter([], []).event(END).message.id is None


@pytest.mark.parametrize("content", [False, True])
def test_an_unlisted_field_is_logged_only_with_content(content, unlist, caplog):
    caplog.set_level(logging.INFO)
    unlist(MessageEnd, "observation")
    EventLogger(content=content).on_any(END)
    assert hasattr(caplog.records[0], "llm_observation") == content
