"""The testing kit itself."""

import os

import attrs
import pytest
from helpers import ROOT, failure_of, rich_reply, run_python

from llmevents import ConfigError, ErrorInfo, Retry, StopReason, ToolCall, Usage
from llmevents.testing import Fault, GrammarError, Reply, check_grammar
from llmevents.testing.snapshots import describe

GOOD = list(rich_reply().stream("anthropic"))


def edit(type, **changes):
    at = [event.type for event in GOOD].index(type)
    return [*GOOD[:at], attrs.evolve(GOOD[at], **changes), *GOOD[at + 1 :]]


def renumber(events):
    return [attrs.evolve(event, seq=seq, time=0) for seq, event in enumerate(events)]


def drop(type):
    return renumber(event for event in GOOD if event.type != type)


def end_with(**changes):
    return edit("message_end", message=attrs.evolve(GOOD[-1].message, **changes))


RETRY = Retry(GOOD[0].stream_id, 0, 0, 1, 0.5, ErrorInfo("timeout"))
BROKEN = [
    ([], "no events"),
    (drop("message_start"), "message_start comes first"),
    (drop("message_end"), "ends with message_end"),
    (renumber([*GOOD, GOOD[-1]]), "nothing follows message_end"),
    (GOOD[:2] + GOOD[3:], "seq counts up"),
    (edit("text_delta", time=0), "time never decreases"),
    (drop("tool_call_end"), "every start has an end"),
    (drop("thinking_end"), "end before another block begins"),
    (drop("text_start"), "only after their block's start"),
    (edit("text_start", block=7), "blocks count from 0"),
    (edit("text_delta", delta=""), "no delta is empty"),
    (edit("text_delta", delta="\ud800"), "encodes as UTF-8"),
    (edit("text_end", text="other"), "the deltas joined"),
    (edit("tool_call_delta", id="other"), "id never changes"),
    (edit("tool_call_end", complete=False), "agree on complete"),
    (renumber([*GOOD[:3], RETRY, *GOOD[3:]]), "retry comes only before"),
    (end_with(parts=GOOD[-1].message.parts[::-1]), "block 0 differs"),
    (end_with(stop_reason=StopReason.ERROR), "error is set just when"),
    (end_with(stop_reason=StopReason.STOP), "means calls to run"),
]


@pytest.mark.parametrize(("events", "rule"), BROKEN, ids=[rule for _, rule in BROKEN])
def test_check_grammar_names_the_rule_and_the_event(events, rule):
    with pytest.raises(GrammarError, match=rule) as caught:
        check_grammar(events)
    assert not events or GOOD[0].stream_id in str(caught.value)


def test_check_grammar_takes_interleaved_streams():
    other = list(rich_reply().stream("anthropic"))
    check_grammar(event for pair in zip(GOOD, other, strict=True) for event in pair)


def test_snapshots_leave_out_what_varies_and_can_survive_rechunking():
    def shown(size, merge):
        reply = Reply("Some text", ToolCall("", "f", {"a": 1}), delta_size=size)
        return describe(list(reply.stream()), merge_deltas=merge)

    assert shown(2, False) == shown(2, False) != shown(5, False)
    assert shown(2, True) == shown(5, True)
    assert 'text_delta block=0 delta="Some text"\n' in shown(2, True)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(Fault.cut, "truncated"), (Fault.reset, "connection"), (Fault.error, "provider")],
)
def test_a_scripted_stream_has_faults_too(fault, kind):
    error = failure_of(Reply("One two three", delta_size=4, fault=fault(at="two")).stream())
    assert (error.error.kind, error.partial.text) == (kind, "One two ")


def test_a_mistake_in_the_script_is_reported(llm_server):
    assert "has no reply" in failure_of(llm_server.client().stream("Hi")).error.detail
    llm_server.add(Reply("Hi", fault=Fault.cut(at="Bye")))
    assert "'Bye'" in failure_of(llm_server.client().stream("Hi")).error.detail


def test_a_reply_may_depend_on_the_request(llm_server):
    llm_server.add(lambda request: Reply(request.json["messages"][0]["content"].upper()))
    assert llm_server.client().chat("echo").text == "ECHO"


USER_TESTS = """
import sys

def test_nothing_is_loaded():
    assert not {"llmevents", "requests", "msgspec"} & set(sys.modules)

def test_the_server(llm_server):
    llm_server.add("Hi")
    assert llm_server.client().chat("Hi").text == "Hi"

def test_a_snapshot(event_snapshot):
    from llmevents.testing import Reply
    assert list(Reply("Hi").stream()) == event_snapshot
"""


@pytest.mark.parametrize("with_syrupy", [True, False])
def test_in_a_users_project(with_syrupy, tmp_path):
    (tmp_path / "test_user.py").write_text(USER_TESTS)
    flags = ["-p", "syrupy", "--snapshot-update"]
    if not with_syrupy:
        (tmp_path / "conftest.py").write_text(
            "import sys; sys.modules['syrupy.extensions.single_file'] = None"
        )
        flags = []
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = run_python("-m", "pytest", "-p", "llmevents_pytest", *flags, cwd=tmp_path, env=env)
    if with_syrupy:
        assert "3 passed" in done.stdout
        assert "text_delta" in next(tmp_path.glob("__snapshots__/*/*.txt")).read_text()
    else:
        assert "2 passed, 1 error" in done.stdout and "pip install syrupy" in done.stdout


BOTH_FIXTURES = """
from llmevents.testing import Reply
LONG, SHORT = (list(Reply(text, delta_size=2).stream()) for text in ("Hello", "Hi"))

def test_both(event_snapshot, merged_event_snapshot):
    assert LONG == event_snapshot
    assert LONG == merged_event_snapshot.with_defaults()

def test_merged(event_snapshot, merged_event_snapshot):
    assert LONG == merged_event_snapshot

def test_named(event_snapshot, merged_event_snapshot):
    assert LONG == event_snapshot(name="exact")
    assert LONG == merged_event_snapshot

def test_alike(event_snapshot, merged_event_snapshot):
    assert SHORT[:-1] == event_snapshot
    assert SHORT[:-1] == merged_event_snapshot
"""


def test_both_snapshot_fixtures_in_one_test(tmp_path):
    (tmp_path / "test_user.py").write_text(BOTH_FIXTURES)
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for flags in (["--snapshot-update"], []):
        plugins = ["-p", "llmevents_pytest", "-p", "syrupy"]
        done = run_python("-m", "pytest", *plugins, *flags, cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stdout
    files = tmp_path.glob("__snapshots__/*/*")
    assert {file.stem: file.read_text().count("text_delta") for file in files} == {
        "test_both": 3,
        "test_both[0.merged]": 1,
        "test_merged": 1,
        "test_named[exact]": 3,
        "test_named": 1,
        "test_alike": 1,
    }


COUNTS = {"input_tokens": 100, "output_tokens": 50, "total_tokens": 150}
DETAILS = {"cache_read_tokens": 40, "cache_write_tokens": 30, "reasoning_tokens": 20}


@pytest.mark.parametrize(
    ("provider", "no_place_for"),
    [
        ("openai", []),
        ("openai-chat", []),
        ("anthropic", []),
        ("gemini", ["cache_write_tokens"]),
        ("bedrock", ["reasoning_tokens"]),
        ("ollama", list(DETAILS)),
    ],
)
def test_token_counts_read_back_as_given(provider, no_place_for, llm_server):
    usage = Usage(**COUNTS, **DETAILS, cache_write_1h_tokens=10)
    llm_server.add(Reply("Hi", usage=usage, model="mine"))
    if provider not in ("anthropic", "bedrock"):
        no_place_for = [*no_place_for, "cache_write_1h_tokens"]
    client = llm_server.client(provider)
    for message in (client.stream("Hi").run(), client.chat("Hi")):
        assert message.usage == attrs.evolve(usage, **dict.fromkeys(no_place_for))
        assert message.model == "mine" or provider == "bedrock"  # Its replies name no model.


@pytest.mark.parametrize("number", [0, -1])
def test_waits_count_from_one(number, event_recorder, llm_server):
    for event in GOOD:
        event_recorder.on_any(event)
    with pytest.raises(ConfigError, match="count must be 1 or more"):
        event_recorder.wait_for("text_delta", count=number)
    with pytest.raises(ConfigError, match="number must be 1 or more"):
        llm_server.wait_for_request(number)


def test_a_wait_that_times_out_says_how_many_came(event_recorder):
    event_recorder.on_any(GOOD[0])
    with pytest.raises(TimeoutError, match="only 1 of 2 message_start"):
        event_recorder.wait_for("message_start", count=2, timeout=0)


@pytest.mark.parametrize(
    "option",
    [
        {"delta_size": 0},
        {"delta_size": -1},
        {"pace": -1},
        {"transfer": "chunk"},
        {"stop_reason": "max_tokens"},
        {"fault": "cut"},
        {"fault": Fault.cut},
    ],
)
def test_a_bad_option_is_refused_when_the_reply_is_made(option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        Reply("Hello", **option)
