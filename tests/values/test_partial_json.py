import copy
import json

import pytest
from helpers import DONE, ROOT, chunk, fragment, outcome_of
from hypothesis import given
from hypothesis import strategies as st

from llmevents import JsonChange, PartialJson, Stream, ToolCall
from llmevents.subscribers.live_arguments import LiveArguments
from llmevents.testing import Fault, Reply

SCALARS = st.none() | st.booleans() | st.integers() | st.text()
SCALARS |= st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=15
)
TEXTS = st.builds(
    json.dumps, VALUES, ensure_ascii=st.booleans(), indent=st.sampled_from([None, 1, "\t"])
)


def replay(holder, changes):
    for change in changes:
        *parents, key = 0, *change.path
        target = holder
        for step in parents:
            target = target[step]
        if change.op == "append":
            target[key] += change.value
        elif isinstance(target, list):
            target[key : key + 1] = [change.value]
        else:
            target[key] = change.value


def parsed(text, size=1):
    parser = PartialJson()
    for start in range(0, len(text), size):
        parser.feed(text[start : start + size])
    return parser


@given(TEXTS, st.integers(1, 9))
def test_it_agrees_with_json_loads_and_the_changes_rebuild_the_value(text, size):
    parser, holder = PartialJson(), [None]
    for start in range(0, len(text), size):
        replay(holder, parser.feed(text[start : start + size]))
        assert repr(holder[0]) == repr(parser.value)
    assert parser.error is None
    assert repr(parser.value) == repr(parsed(text, size).value) == repr(json.loads(text))


@given(TEXTS, st.data())
def test_damaged_text_never_raises_and_is_refused_only_if_json_loads_refuses_it(text, data):
    at = data.draw(st.integers(0, len(text)))
    text = text[:at] + data.draw(st.sampled_from('{}[]",:\\x1 \n')) + text[at + 1 :]
    whole, split = parsed(text, len(text)), parsed(text)
    assert bool(whole.error) == bool(split.error)
    try:
        expected = json.loads(text)
        json.dumps(expected, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        return
    assert (whole.error, whole.value) == (None, expected)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("", None),
        ('{"ci', {}),
        ('{"city": ', {}),
        ('{"city": "Os', {"city": "Os"}),
        ('["a\\', ["a"]),
        ('["a\\u00e', ["a"]),
        ('["\\ud83d', [""]),
        ('["\\ud83d\\ude00', ["😀"]),
        ('["\\ud83d", "\\ude00x"]', ["\ufffd", "\ufffdx"]),
        ("[1, tr", [1]),
        ("[-", []),
        ("[12", [12]),
        ("[1.5e", [1.5]),
        ('{"a": 1, "a": [', {"a": []}),
    ],
)
def test_the_best_value_so_far(text, value):
    for size in (1, 100):
        parser = parsed(text, size)
        assert (parser.value, parser.error) == (value, None)


def test_changes():
    parser = PartialJson()
    assert parser.feed('{"a": ["x') == [
        JsonChange("set", (), {}),
        JsonChange("set", ("a",), []),
        JsonChange("set", ("a", 0), "x"),
    ]
    assert parser.feed('y", 1') == [
        JsonChange("append", ("a", 0), "y"),
        JsonChange("set", ("a", 1), 1),
    ]
    assert parser.feed("]}") == []


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("[1,]", "a value at character 3"),
        ('{"a":1,}', "a key at character 7"),
        ('{"a" 1}', "':' at character 5"),
        ("[1}", "',' or ']' at character 2"),
        ("{} {}", "the end at character 3"),
        ('"\\x"', "a valid character or escape at character 1"),
        ('"a\nb"', "a valid character or escape at character 2"),
        ("[01]", "a value at character 1"),
        ("[1.]", "a value at character 1"),
        ("[NaN]", "a value at character 1"),
        ("[1e999]", "a smaller number at character 1"),
        pytest.param("1" * 5000, "a shorter number at character 0", id="long"),
        pytest.param("[" * 5000, "at most 200 levels at character 200", id="deep"),
    ],
)
def test_bad_json_is_named_and_the_rest_ignored(text, error):
    parser = parsed(text, 1 + len(text) // 10)
    assert parser.error == f"expected {error}"
    assert parser.feed("1") == []


def test_bytes_are_refused():
    with pytest.raises(TypeError, match="takes a str"):
        PartialJson().feed(b"{}")


def updates_of(stream):
    seen = []
    live = LiveArguments(lambda update: seen.append((update.name, copy.deepcopy(update.value))))
    stream.subscribe(live, critical=True)
    message = outcome_of(stream)
    assert not live._streams.states
    return seen, message


def test_live_arguments_of_overlapping_calls():
    body = fragment('{"a":"x', "f", "1") + fragment('{"b":[', "g", "2", 1)
    body += fragment('y"}') + fragment("1]}", index=1) + chunk("tool_calls") + DONE
    seen, _ = updates_of(Stream(body))
    assert seen == [("f", {"a": "x"}), ("g", {"b": []}), ("f", {"a": "xy"}), ("g", {"b": [1]})]


def test_live_arguments_never_make_a_call_runnable():
    call = ToolCall("c", "remove", {"path": "/data/old"})
    seen, message = updates_of(Reply(call, delta_size=1, fault=Fault.cut(at="/data")).stream())
    assert seen[-1] == ("remove", {"path": "/data"})
    assert message.tool_calls == () and message.parts[0].arguments == {}


@pytest.mark.parametrize("quirk", ["cumulative", "placeholder-braces", "replayed-at-end"])
def test_live_arguments_end_on_what_a_resending_server_meant(quirk):
    seen, message = updates_of(Stream(ROOT / f"tests/quirks/openai-chat/args-{quirk}.sse"))
    assert seen[-1][1] == message.tool_calls[0].arguments != {}


@pytest.mark.parametrize("text", ["print(1)", '"a string"', "[1, 2, 3, 4, 5]"])
def test_input_that_is_no_object_gives_no_updates(text):
    assert updates_of(Reply(ToolCall("c", "f", raw_arguments=text)).stream())[0] == []


def test_an_async_callback_is_refused():
    async def callback(update): ...

    with pytest.raises(TypeError, match="plain function"):
        LiveArguments(callback)
