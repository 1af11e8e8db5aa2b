"""Cache marks, names and other hints are sent where there is a place, and warned of elsewhere."""

import json

import pytest
from acceptance import CHECKS
from helpers import PROVIDER_OF, body_for

from llmevents import Image, Message, ProviderPart, Text, Tool, ToolCall

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MARK = {"type": "ephemeral"}
HOUR = MARK | {"ttl": "1h"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}}
DETAILS = [{"type": "reasoning.encrypted", "data": "e"}]
HINTS = {
    "cache_control": {"role": "user", "content": "Hi", "cache_control": MARK},
    "name": {"role": "user", "content": "Hi", "name": "reviewer"},
    "detail": {"role": "user", "content": [IMAGE]},
    "reasoning_details": {"role": "assistant", "content": "Hi", "reasoning_details": DETAILS},
}
PLACES = {
    "openai": "detail",
    "openai-chat": "name detail",
    "openrouter": "cache_control name detail reasoning_details",
    "openai-compatible": "cache_control name detail reasoning_details",
    "anthropic": "cache_control",
    "gemini": "",
    "ollama": "",
}


@pytest.mark.parametrize("hint", HINTS)
@pytest.mark.parametrize("provider", PLACES)
def test_a_hint_is_sent_or_warned_of_once(provider, hint):
    history = [HINTS[hint], {"role": "assistant", "content": "Go"}, HINTS[hint]]
    if hint in PLACES[provider].split():
        assert f'"{hint}"' in json.dumps(body_for(history, provider))
        return
    with pytest.warns(UserWarning, match=f"no place for .*{hint}") as caught:
        assert f'"{hint}"' not in json.dumps(body_for(history, provider))
    assert [w.filename.endswith("helpers.py") for w in caught] == [True]


@pytest.mark.parametrize("format", CHECKS)
def test_cache_marks_the_system_prompt_and_the_end_where_that_is_needed(format):
    provider = PROVIDER_OF[format]
    body = body_for("Hi", provider, system="Rules", cache=True)
    CHECKS[format](body, provider)
    if format == "anthropic":
        assert body["system"] == [{"type": "text", "text": "Rules", "cache_control": MARK}]
        assert body["messages"][0]["content"][0]["cache_control"] == MARK
    elif format == "bedrock":
        point = {"cachePoint": {"type": "default"}}
        assert (body["system"][1], body["messages"][0]["content"][1]) == (point, point)
    else:
        assert body == body_for("Hi", provider, system="Rules")


def test_a_tools_mark_keeps_its_lifetime():
    tool = {"type": "function", "function": {"name": "f"}, "cache_control": HOUR}
    assert body_for("Hi", "anthropic", tools=[tool])["tools"][0]["cache_control"] == HOUR
    body = body_for("Hi", "bedrock", tools=[tool])
    CHECKS["bedrock"](body, "bedrock")
    assert body["toolConfig"]["tools"][1] == {"cachePoint": {"type": "default", "ttl": "1h"}}
    with pytest.warns(UserWarning, match="cache_control"):
        assert body_for("Hi", "openai", tools=[tool]) == body_for("Hi", "openai", tools=[Tool("f")])


def test_claude_gets_the_last_four_marks():
    with pytest.warns(UserWarning, match="last 4"):
        (turn,) = body_for([HINTS["cache_control"]] * 6, "anthropic", cache=True)["messages"]
    assert ["cache_control" in block for block in turn["content"]] == [False] * 2 + [True] * 4


def test_a_provider_part_from_the_user_goes_to_the_provider_that_has_it():
    history = [Message.user("See", ProviderPart("container_upload", {"file_id": "f"}))]
    body = body_for(history, "anthropic")
    CHECKS["anthropic"](body, "anthropic")
    assert body["messages"][0]["content"][1] == {"type": "container_upload", "file_id": "f"}
    with pytest.warns(UserWarning, match="container_upload"):
        assert body_for(history, "gemini") == body_for("See", "gemini")


@pytest.mark.parametrize(("mark", "is_marked"), [(MARK, True), (HOUR, False)])
def test_the_system_prompt_is_marked_unless_a_longer_lived_mark_follows(mark, is_marked):
    turn = HINTS["cache_control"] | {"cache_control": mark}
    system = body_for([turn], "anthropic", system="Rules", cache=True)["system"]
    assert ("cache_control" in str(system)) == is_marked


def count_marks(body):
    return sum(map(json.dumps(body).count, ['"cache_control"', '"cachePoint"']))


@pytest.mark.parametrize("provider", ["anthropic", "bedrock", "openrouter"])
def test_a_tool_result_with_several_marks_counts_as_one(provider):
    marked, call = {"cache_control": MARK}, ToolCall("c1", "f")
    text = Text("Hi", provider_data=marked)
    image = Image(data=b"\x89PNG\r\n\x1a\n", provider_data=marked)
    history = [
        Message.user("Go"),
        Message.assistant(call),
        Message.tool_result(call, [text, image]),
    ]
    assert count_marks(body_for([*history, *[Message.user(text)] * 3], provider)) == 4
    with pytest.warns(UserWarning, match="last 4"):
        assert count_marks(body_for([*history, *[Message.user(text)] * 4], provider)) == 4


def test_the_limit_on_marks_holds_for_tools():
    tools = [{"type": "web_search_20250305", "name": "web_search", "cache_control": MARK}]
    tools += [Tool(f"f{n}", provider_data={"cache_control": MARK}) for n in range(5)]
    with pytest.warns(UserWarning, match="last 4"):
        sent = body_for("Hi", "anthropic", tools=tools, cache=True)
    assert ["cache_control" in tool for tool in sent["tools"]] == [False] * 2 + [True] * 4
    assert count_marks(sent) == 4
