"""What a provider would refuse is sent in a form that it takes, or is refused here."""

import asyncio
import json
from decimal import Decimal

import aiohttp
import pytest
from helpers import WAIT, outcome_of

from llmevents import (
    AsyncClient,
    Client,
    ConfigError,
    File,
    Image,
    Message,
    ProviderPart,
    Stream,
    Text,
    Tool,
    ToolCall,
    ToolResult,
    from_wire,
    to_wire,
)
from llmevents.formats.models import TABLE
from llmevents.subscribers import CallRecorder
from llmevents.testing import Fault, Reply

SONNET, FABLE = "claude-sonnet-5-5", "us.anthropic.claude-fable-5-2"
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}
WIDE = {"type": "object", "properties": {f"f{n}": {"type": "string"} for n in range(25)}}
HEIC = [Message.user("Hi", Image(data=b"x", media_type="image/heic"))]
PDF = [Message.user("Hi", File(url="https://example.com/a.pdf"))]
FORCED = {"tools": [Tool("f")], "tool_choice": "required"}


@pytest.fixture
def sent(llm_server):
    def sent(provider, model, messages="Hi", format=None, **options):
        llm_server.add("{}")
        llm_server.client(provider, model=model, format=format).chat(messages, **options)
        return llm_server.requests[-1]

    return sent


@pytest.mark.parametrize(
    ("provider", "model", "options", "words"),
    [
        ("anthropic", SONNET, FORCED, "cannot be forced"),
        ("anthropic", "claude-opus-9", FORCED, "cannot be forced"),
        ("anthropic", SONNET, {"temperature": 0}, "no temperature"),
        ("anthropic", "claude-haiku-4-5", {"temperature": 0, "thinking": True}, "while it thinks"),
        ("openai", "gpt-5.6-sol", {"temperature": 0}, "thinking=False"),
        ("anthropic", SONNET, {"output": TREE}, "recursive"),
        ("anthropic", SONNET, {"output": WIDE}, "25 optional"),
        ("anthropic", SONNET, {"tools": [{"type": "computer_20250124"}]}, "toolset"),
        ("anthropic", SONNET, {"tools": [Tool("f", "", {"properties": {"$top": {}}})]}, "rename"),
        ("vertex-anthropic", SONNET, {"messages": PDF}, "no URLs"),
        ("anthropic", SONNET, {"messages": HEIC}, "convert it"),
        ("openai", "gpt-5.4", {"messages": HEIC}, "convert it"),
        ("bedrock", FABLE, {"messages": HEIC}, "convert it"),
        ("bedrock", FABLE, {"tools": [Tool("f", strict=True)]}, "enforces no schemas"),
        ("azure", "gpt-6-astra", {"tools": [Tool("f")], "format": "openai-chat"}, "responses"),
    ],
)
def test_what_has_no_equivalent_is_refused(sent, llm_server, provider, model, options, words):
    with pytest.raises(ConfigError, match=words):
        sent(provider, model, **options)
    assert not llm_server.requests


@pytest.mark.parametrize(
    ("provider", "model", "thinking", "ending"),
    [
        ("azure", "gpt-5.6-sol", None, "/responses"),
        ("azure", "gpt-7", None, "/responses"),
        ("openai-chat", "gpt-5.4", True, "/responses"),
        ("openai-chat", "gpt-5.4", None, "/completions"),
        ("openai-chat", "gpt-5.6-sol", False, "/completions"),
    ],
)
def test_tools_with_thinking_go_to_responses(sent, provider, model, thinking, ending):
    assert sent(provider, model, tools=[Tool("f")], thinking=thinking).path.endswith(ending)


def test_other_makers_formats_on_the_clouds(sent, llm_server):
    assert "x-api-key" in sent("azure", SONNET, format="anthropic").headers
    options = {"model": "m", "format": "openai-responses", "api_key": "made-up"}
    Client("bedrock", base_url=llm_server.url, **options).chat("Hi")
    assert llm_server.requests[-1].path == "/openai/v1/responses"
    assert sent("bedrock", "m", format="anthropic").path.endswith("/anthropic/v1/messages")


@pytest.mark.filterwarnings("ignore:.*cannot turn thinking off")
@pytest.mark.parametrize(
    ("provider", "model", "thinking", "field"),
    [
        ("vllm", "moonshotai/Kimi-K2.6", False, '"thinking": false'),
        ("mistral", "zai-glm-latest", "xhigh", '"reasoning_effort": "max"'),
        ("openai", "gpt-5.2-codex", False, '"effort": "low"'),
        ("xai", "grok-4.6", "xhigh", '"reasoning_effort": "xhigh"'),
    ],
)
def test_thinking(sent, provider, model, thinking, field):
    assert field in json.dumps(sent(provider, model, thinking=thinking).json)


def test_every_row_has_its_source():
    assert all(row.source for row in TABLE)


def test_a_later_system_message_stands_before_the_reply():
    history = [Message.system("A"), Message.user("Hi"), Message.assistant("Hello")]
    history += [Message.system("B"), Message.user("More")]
    wire = to_wire(history, "anthropic", model=SONNET)
    assert wire["system"] == "A" and [m["role"] for m in wire["messages"][2:]] == ["user", "system"]
    assert to_wire(history, "anthropic", model="claude-haiku-4-5")["system"] == "A\n\nB"


def test_a_toolsets_result_names_it():
    use = {"type": "tool_use", "id": "t", "name": "go", "input": {}, "toolset_name": "browser"}
    body = {"type": "message", "role": "assistant", "content": [use], "stop_reason": "tool_use"}
    reply = Stream([json.dumps(body).encode()], "anthropic").run()
    state = Message.tool_result(
        reply.tool_calls[0], ["Done", ProviderPart("browser_state", {"tabs": []})]
    )
    (result,) = to_wire([Message.user("Go"), reply, state], "anthropic")["messages"][2]["content"]
    assert result["toolset_name"] == reply.tool_calls[0].toolset == "browser"
    assert result["content"][1] == {"type": "browser_state", "tabs": []}


def test_mistral_and_writer_on_bedrock():
    failed = Message("tool", [ToolResult("call_0", "f", (Text("No"),), is_error=True)])
    history = [Message.user("Hi"), Message.assistant(ToolCall("call_0", "f")), failed]
    mistral, writer = (
        to_wire(history, "bedrock", model=model)["messages"][2]["content"][0]["toolResult"]
        for model in ("us.mistral.pixtral-large-2502-v1:0", "us.writer.palmyra-x5-v1:0")
    )
    assert len(mistral["toolUseId"]) == 9 and mistral["toolUseId"].isalnum()
    assert writer == {"toolUseId": "call_0", "content": [{"text": "Error:"}, {"text": "No"}]}


@pytest.mark.parametrize("stated", ["application/octet-stream", ""])
def test_a_browsers_untyped_file(stated):
    file = {
        "type": "file",
        "mediaType": "",
        "filename": "a.md",
        "url": f"data:{stated};base64,SGk=",
    }
    posted = from_wire({"messages": [{"id": "1", "role": "user", "parts": [file]}]}, "ai-sdk")
    assert (
        to_wire(posted.messages, "anthropic")["messages"][0]["content"][0]["source"]["data"] == "Hi"
    )


def test_audio_and_explicit_caching_in_responses(sent):
    question = [Message.user("What is said?", File(data=b"RIFF\0\0\0\0WAVE"))]
    explicit = {"prompt_cache_options": {"mode": "explicit"}}
    part = sent("openai", "gpt-5.6", question, cache=True, extra_body=explicit).json["input"][0][
        "content"
    ][1]
    assert part["audio_url"].startswith("data:audio/wav;") and part["prompt_cache_breakpoint"]


def test_a_video_call_is_the_applications_to_run():
    item = {"type": "video_read_call", "id": "v", "call_id": "c", "execution": "client"}
    body = {"object": "response", "status": "completed", "output": [item]}
    reply = Stream([json.dumps(body).encode()], "openai-responses").run()
    history = [Message.user("Go"), reply, Message.tool_result(reply.tool_calls[0], "No frames")]
    assert to_wire(history, "openai")["input"][-1]["type"] == "video_read_call_output"


def test_a_reply_that_is_not_streamed_is_not_bought_again(llm_server):
    llm_server.add(Reply("Late", fault=Fault.stall_before_headers()))
    reply = outcome_of(llm_server.client(idle_timeout=0.05).stream("Hi", buffered=True))
    assert llm_server.wait_for_request().hung_up.wait(WAIT)
    assert (reply.error.kind, reply.error.retryable, len(llm_server.requests)) == (
        "timeout",
        False,
        1,
    )


def test_waiting_for_a_pooled_connection_and_a_long_header(llm_server):
    llm_server.add(Reply("One two three", pace=0.15, headers={"x-long": "x" * 20_000}))

    async def main():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1)) as session:
            options = {"session": session, "connect_timeout": 0.5, "max_retries": 0}
            client = AsyncClient("vllm", model="m", base_url=llm_server.url, **options)
            return await asyncio.gather(client.stream("1"), client.stream("2"))

    assert [reply.complete for reply in asyncio.run(main())] == [True, True]


def cost_of(body, provider, **options):
    stream, records = Stream([json.dumps(body).encode()], provider=provider), []
    stream.subscribe(CallRecorder(records.append, prices=True, **options))
    stream.run()
    return records[0].cost


def claude(model, **usage):
    usage |= {"input_tokens": 1000, "output_tokens": 100}
    return {
        "type": "message",
        "model": model,
        "content": [],
        "stop_reason": "end_turn",
        "usage": usage,
    }


def chat(**more):
    choice = {"message": {"content": "Hi"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100}
    return {"model": "gpt-5.6-sol", "choices": [choice], "usage": usage} | more


def test_an_advisor_is_billed_at_its_own_rate():
    advice = {"type": "advisor_message", "input_tokens": 40_000, "output_tokens": 2000}
    alone = cost_of(claude("claude-haiku-4-5"), "anthropic")
    known, unknown = (
        cost_of(claude("claude-haiku-4-5", iterations=[advice | {"model": model}]), "anthropic")
        for model in ("claude-opus-4-5", "unlisted")
    )
    assert (known, unknown) == (alone + Decimal("0.25"), None)


def test_tiers_are_priced_or_are_not_known():
    tiers = "default", "priority", "flex", "unheard_of"
    standard, *others = (cost_of(chat(service_tier=tier), "openai") for tier in tiers)
    assert others == [standard * 2, standard / 2, None]
    fast, usual = (claude("claude-opus-5-5", speed=speed) for speed in ("fast", "standard"))
    assert cost_of(fast, "anthropic") == 2 * cost_of(usual, "anthropic")


def test_whose_prices_apply_behind_a_gateway():
    assert cost_of(chat(), "openai-compatible") is None
    for priced_as in ("openai", {"openai-compatible": "openai"}):
        assert cost_of(chat(), "openai-compatible", priced_as=priced_as) == cost_of(
            chat(), "openai"
        )


def test_thinking_that_only_the_total_shows():
    body = chat(usage={"prompt_tokens": 31, "completion_tokens": 12, "total_tokens": 843})
    usage = Stream([json.dumps(body).encode()]).run().usage
    assert (usage.output_tokens, usage.reasoning_tokens) == (812, 800)


def request_of(server, provider, model, messages="Hi", base="", **options):
    server.add("Hello")
    with Client(provider, model=model, base_url=server.url + base, api_key="made-up") as client:
        client.chat(messages, **options)
    return server.requests[-1]


def test_a_call_that_moves_to_responses_keeps_its_deployment(llm_server):
    base = "/openai/deployments/prod?api-version=2024-10-21"
    request = request_of(llm_server, "azure", "gpt-5.6-sol", base=base, tools=[Tool("f")])
    assert (request.path, request.json["model"]) == ("/openai/v1/responses", "prod")
    with pytest.raises(ConfigError, match="leave out stop="):
        request_of(llm_server, "azure", "gpt-5.6-sol", tools=[Tool("f")], stop="x")


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
@pytest.mark.parametrize("last", ["user", "tool", "assistant"])
def test_explicit_caching_gets_a_breakpoint(provider, last, llm_server):
    call = ToolCall("c", "f")
    history = [Message.user("Hi")] + {
        "user": [],
        "tool": [Message("assistant", [call]), Message.tool_result(call, "Done")],
        "assistant": [Message("assistant", [Text("Well,")])],
    }[last]
    explicit = {"prompt_cache_options": {"mode": "explicit"}}
    request = request_of(
        llm_server, provider, "gpt-5.6-sol", history, cache=True, extra_body=explicit
    )
    body = json.dumps(request.json)
    assert body.count("prompt_cache_breakpoint") == 1 and "cache_control" not in body


def test_claudes_limits_are_on_the_whole_request(llm_server):
    schema = {"type": "object", "properties": {f"a{n}": {"type": "string"} for n in range(13)}}
    with pytest.raises(ConfigError, match="26 optional"):
        request_of(
            llm_server, "anthropic", SONNET, tools=[Tool(n, "", schema, strict=True) for n in "ab"]
        )
    with pytest.raises(ConfigError, match="20 strict tools"):
        request_of(
            llm_server, "anthropic", SONNET, tools=[Tool(f"t{n}", strict=True) for n in range(21)]
        )


def test_a_choice_is_never_made_impossible_or_left_unexplained(llm_server):
    def only(name):
        fields = {name: {"type": "array", "items": {"type": "string"}}}
        return {"properties": fields, "required": [name], "additionalProperties": False}

    schema = {
        "type": "object",
        "oneOf": [{"$ref": "#/$defs/x"}, {"$ref": "#/$defs/y"}],
        "$defs": {name: only(name) for name in "xy"},
    }
    format = request_of(llm_server, "openai", "gpt-5.6-sol", output=schema).json["text"]["format"]
    assert format["strict"] is False and not format["schema"].get("required")
    with pytest.raises(ConfigError, match="a choice between objects"):
        request_of(llm_server, "openai", "gpt-5.6-sol", tools=[Tool("f", "", schema, strict=True)])
    (tool,) = request_of(llm_server, "ollama", "m", tools=[Tool("f", "", schema)]).json["tools"]
    assert '"$defs"' in tool["function"]["description"]
