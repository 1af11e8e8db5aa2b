"""What is sent."""

import json

import pytest
from helpers import DONE, body_for, chunk, fragment, rich_reply

from llmevents import ConfigError, Image, Message, StreamError, Tool, ToolCall, to_wire
from llmevents.client.providers import PROVIDERS
from llmevents.testing import Reply

PNG = b"\x89PNG\r\n\x1a\n"
WEATHER = Tool("get_weather", "Forecast", {"type": "object", "properties": {"city": {}}})


@pytest.fixture
def json_snapshot(snapshot):
    from syrupy.extensions.json import JSONSnapshotExtension

    return snapshot.use_extension(JSONSnapshotExtension)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_second_turn(provider, llm_server, json_snapshot):
    llm_server.add(rich_reply())
    client, history = llm_server.client(provider), [Message.user("Here?", Image(data=PNG))]
    reply = client.stream(history, stream_id="s").run()
    oslo, lima = reply.tool_calls
    history += [reply, Message.tool_result(lima, "down", True), Message.tool_result(oslo, {"c": 3})]
    options = {"system": "Be brief.", "max_tokens": 2000, "temperature": 0, "thinking": "high"}
    client.stream(history, tools=[WEATHER], tool_choice="auto", **options).run()
    request = llm_server.requests[1]
    assert {"path": request.path, "body": request.json} == json_snapshot


@pytest.mark.parametrize(
    ("provider", "needed"),
    [
        ("openai-chat", {"stream": True, "stream_options": {"include_usage": True}}),
        ("mistral", {"stream": True}),
        ("openai", {"stream": True, "store": False}),
        ("ollama", {"stream": True}),
        ("anthropic", {"stream": True, "max_tokens": 8192}),
    ],
)
def test_only_what_was_given_is_sent(provider, needed, llm_server):
    llm_server.add("Hi")
    llm_server.client(provider).stream("Hi", metadata={"user": "not sent"}).run()
    body = llm_server.requests[0].json
    assert body == {"model": "fake-model", **to_wire("Hi", provider), **needed}


def test_extra_body_overrides_anything(llm_server):
    llm_server.add("Hi")
    client = llm_server.client("llama-cpp")
    extra = {"model": "other", "stream_options": None, "chat_template_kwargs": {"x": 1}}
    client.stream("Hi", thinking=False, extra_body=extra).run()
    body = llm_server.requests[0].json
    assert (body["model"], "stream_options" in body) == ("other", False)
    assert body["chat_template_kwargs"] == {"enable_thinking": False, "x": 1}


@pytest.mark.parametrize(
    ("provider", "thinking", "sent"),
    [
        ("anthropic", True, {"thinking": {"type": "adaptive", "display": "summarized"}}),
        ("anthropic", False, {"thinking": {"type": "disabled"}}),
        ("anthropic", 2000, {"thinking": {"type": "enabled", "budget_tokens": 2000}}),
        ("anthropic", 9000, {"max_tokens": 17192}),
        ("openai-chat", False, {"reasoning_effort": "none"}),
        ("deepseek", False, {"thinking": {"type": "disabled"}}),
        ("openrouter", 500, {"reasoning": {"max_tokens": 500}}),
        ("openai", False, {"reasoning": {"effort": "none"}}),
        ("gemini", False, {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}}),
        ("ollama", True, {"think": True}),
        ("dashscope", True, {"enable_thinking": True}),
    ],
)
def test_thinking(provider, thinking, sent, llm_server):
    llm_server.add("Hi")
    llm_server.client(provider).chat("Hi", thinking=thinking)
    assert sent.items() <= llm_server.requests[0].json.items()


def test_openai_style_dicts_mean_the_same_as_our_values(llm_server):
    llm_server.add("Hi")
    call = ToolCall("c1", "get_weather", {"city": "Oslo"})
    ours = [Message.system("Hm"), Message.user("See", Image(data=PNG)), Message.assistant(call)]
    ours.append(Message.tool_result(call, "cold"))
    llm_server.client().chat(ours, tools=[WEATHER], tool_choice="get_weather")
    dicts = llm_server.requests[0].json
    claude = llm_server.client("anthropic")
    claude.chat(ours, tools=[WEATHER], tool_choice="get_weather")
    claude.chat(dicts["messages"], tools=dicts["tools"], tool_choice=dicts["tool_choice"])
    assert llm_server.requests[1].json == llm_server.requests[2].json
    assert llm_server.requests[2].json["tool_choice"] == {"type": "tool", "name": "get_weather"}


def test_reasoning_details_and_thought_signatures_go_back(llm_server):
    def detail(kind, **fields):
        return {"type": f"reasoning.{kind}", "index": 0, **fields}

    signed = {"google": {"thought_signature": "g"}}
    body = b"".join(chunk(reasoning=t, reasoning_details=[detail("text", text=t)]) for t in "ab")
    body += chunk(reasoning_details=[detail("text", signature="s"), detail("encrypted", data="e")])
    body += fragment("{}", "f", "c") + fragment("{}")
    body += chunk(tool_calls=[{"index": 0, "extra_content": signed}]) + chunk("stop") + DONE
    llm_server.add(Reply.capture(body))
    reply = llm_server.client("openrouter").stream("Hi").run()
    turn = to_wire([reply], "openrouter")["messages"][0]
    assert turn["reasoning_details"] == [
        detail("text", text="ab", signature="s"),
        detail("encrypted", data="e"),
    ]
    (call,) = turn["tool_calls"]
    assert (call["extra_content"], json.loads(call["function"]["arguments"])) == (signed, {})


@pytest.mark.parametrize(
    ("suffix", "path"),
    [
        ("/", "/openai/v1/chat/completions"),
        ("/openai/v1/", "/openai/v1/chat/completions"),
        ("?api-version=1", "/openai/deployments/fake-model/chat/completions?api-version=1"),
    ],
)
def test_azure_paths(suffix, path, llm_server):
    llm_server.add("Hi")
    llm_server.client("azure", base_url=llm_server.url + suffix).chat("Hi")
    assert llm_server.requests[0].path == path


@pytest.mark.parametrize(
    ("messages", "options", "words"),
    [
        ("Hi", {"model": None}, "no model is set"),
        ([], {}, "nothing to send"),
        ("", {}, "nothing to send"),
        (["Hi"], {}, r"messages\[0\].*Message.user"),
        ([{"content": "Hi"}], {}, r"messages\[0\] lacks 'role'"),
        ([{"role": "bot", "content": "Hi"}], {}, "unknown role 'bot'"),
        ([{"role": "user", "content": [{"type": "smell"}]}], {}, "'smell' is not supported"),
        ([{"role": "user", "content": [{"type": "file"}]}], {}, "lacks 'file'"),
        ("Hi", {"stop": [""]}, "none of them empty"),
        ("Hi", {"stop": list("abcde")}, "at most 4 stop sequences"),
        ("Hi", {"output": {"type": "json_object"}}, "the JSON Schema itself"),
        ("Hi", {"output": "json"}, "has no schema"),
        ("Hi", {"headers": {"X-A": "b\nc"}}, "line break"),
        ("Hi", {"tools": WEATHER}, "tools is a list"),
        ("Hi", {"tools": len}, "tools must be a list"),
        ("Hi", {"tools": [print]}, "a tool is a Tool"),
        ("Hi", {"tools": [WEATHER], "tool_choice": "weather"}, "name of a tool"),
        ("Hi", {"max_tokens": "5"}, "max_tokens"),
        ("Hi", {"thinking": 1000}, "takes no thinking budget"),
        ("Hi", {"extra_body": {"a": object()}}, "extra_body must hold JSON"),
    ],
)
def test_mistakes_are_raised_before_sending(messages, options, words, llm_server):
    client = llm_server.client(model=options.get("model", "m"))
    with pytest.raises(ConfigError, match=words):
        client.stream(messages, **options)


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("extra_headers", "Did you mean headers="),
        ("tags", "Did you mean metadata="),
        ("stop_sequences", "Did you mean stop="),
        ("response_format", "Did you mean output="),
        ("top_k", 'extra_body={"top_k"'),
    ],
)
def test_another_sdks_keyword_gets_advice(keyword, advice, llm_server):
    with pytest.raises(TypeError, match=advice):
        llm_server.client().chat("Hi", **{keyword: 1})


def test_a_calls_headers_are_for_that_call_and_are_masked(llm_server):
    secret = "tenant-secret-12345"
    echo = json.dumps({"error": {"message": f"{secret} is unknown"}}).encode()
    llm_server.add(Reply.capture(echo, status=400), "Hi")
    client, events = llm_server.client(headers={"X-Team": "a"}), []
    client.bus.on_any(events.append)
    with pytest.raises(StreamError, match="is unknown") as caught:
        client.chat("Hi", headers={"x-team": "b", "X-Tenant-Token": secret})
    client.chat("Hi")
    first, second = (request.headers for request in llm_server.requests)
    assert (first["x-team"], first["x-tenant-token"]) == ("b", secret)
    assert (second["x-team"], "x-tenant-token" in second) == ("a", False)
    assert secret not in f"{caught.value} {events}"


@pytest.mark.parametrize(
    ("provider", "format", "thinking", "asked"),
    [
        ("azure", "openai-responses", None, True),
        ("xai", "openai-responses", None, True),
        ("openai", None, True, True),
        ("ollama", "openai-responses", True, False),
    ],
)
def test_encrypted_reasoning_is_asked_for(provider, format, thinking, asked, llm_server):
    llm_server.add("Hi")
    llm_server.client(provider, format=format).chat("Hi", thinking=thinking)
    include = llm_server.requests[0].json.get("include")
    assert include == (["reasoning.encrypted_content"] if asked else None)


@pytest.mark.parametrize(
    ("tool", "choice", "sent"),
    [
        ({"type": "custom", "name": "sql"}, "sql", {"type": "custom", "name": "sql"}),
        ({"type": "file_search"}, "file_search", {"type": "file_search"}),
        (WEATHER, "get_weather", {"type": "function", "name": "get_weather"}),
    ],
)
def test_responses_forces_a_tool_by_its_own_type(tool, choice, sent):
    assert body_for("Hi", "openai", tools=[tool], tool_choice=choice)["tool_choice"] == sent


def test_gemini_gets_no_tool_choice_without_functions():
    body = body_for("Hi", "gemini", tools=[{"googleSearch": {}}], tool_choice="auto")
    assert "toolConfig" not in body and body["tools"] == [{"googleSearch": {}}]


def test_text_of_a_subclass_is_sent_and_arguments_that_are_not_json_are_not(llm_server):
    llm_server.add("Hi")
    client = llm_server.client("anthropic")
    client.chat([{"role": "user", "content": type("Safe", (str,), {})("Hello")}])
    assert llm_server.requests[0].json["messages"][0]["content"][0]["text"] == "Hello"
    with pytest.raises(TypeError, match="not JSON serializable"):
        client.chat([Message.user("Hi"), Message.assistant(ToolCall("c", "f", {"x": {1}}))])
