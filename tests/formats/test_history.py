"""Any reply goes back to its own provider intact, and to every other in a form that it takes."""

import functools
import json

import attrs
import pytest
import scenarios
from acceptance import CHECKS, ResponseCreateParamsStreaming, misfit
from helpers import (
    CLAUDE_START,
    DONE,
    PROVIDER_OF,
    body_for,
    chunk,
    claude_call,
    claude_text,
    outcome_of,
    stride,
)

from llmevents import (
    ConfigError,
    Image,
    Message,
    Stream,
    StreamError,
    Thinking,
    Tool,
    ToolCall,
    message_from_dict,
    to_dict,
    to_wire,
)
from llmevents.client.providers import PROVIDERS
from llmevents.testing import Fault, Reply
from llmevents.testing.writers.script import SIGNATURE

PNG = Image(data=b"\x89PNG\r\n\x1a\n")
CONTENT = (
    Thinking("Private thoughts"),
    "Public words",
    ToolCall("functions.f:0|" + "x" * 70, "f", {"a": 1}),
    ToolCall("call_0", "g", {}),
)


@functools.cache
def replies_from(provider):
    """A whole reply first. Then one stopped at every event, and every other kind of ending."""
    format = PROVIDERS[provider].format
    replies = []
    for at in [None, *range(len(list(Reply(*CONTENT).stream(format))))]:
        stream = Reply(*CONTENT).stream(format, provider=provider)
        stream.on_any(lambda event, at=at, stream=stream: event.seq == at and stream.cancel())
        replies.append(stream.run())
    others = [
        Reply(*CONTENT, stop_reason="length"),
        Reply(*CONTENT, fault=Fault.error()),
        Reply(" "),
    ]
    bodies = [body for of, body in scenarios.SCENARIOS.values() if of == format]
    streams = [reply.stream(format, provider=provider) for reply in others]
    streams += [Stream(body, format, provider=provider) for body in bodies]
    return replies + list(map(outcome_of, streams))


def conversation(replies):
    """Only a reply's first call is answered, and the whole reply comes twice, ids and all."""
    history = [Message.system("Be brief."), Message.user("Look", PNG)]
    for reply in [*replies, replies[0]]:
        history += [reply, Message.user("Go on")]
        history += [Message.tool_result(call, ["Seen", PNG]) for call in reply.tool_calls[:1]]
    return history


@pytest.mark.parametrize("source", PROVIDERS)
def test_every_pair(source):
    history = conversation(replies_from(source))
    stored = [message_from_dict(json.loads(json.dumps(to_dict(message)))) for message in history]
    signed = SIGNATURE in json.dumps(to_dict(history[2]))
    # A sample begins at the source itself, so that each provider is a target at least once.
    names, step = list(PROVIDERS), stride(3)
    for target in names[names.index(source) % step :: step]:
        body = body_for(history, target)
        CHECKS[PROVIDERS[target].format](body, target)
        assert body_for(stored, target) == body
        text = json.dumps(body)
        assert "Public words" in text
        assert (SIGNATURE in text) == (signed and target == source), target
        assert target == source or "Private" not in text


@pytest.mark.parametrize("choice", [None, "auto", "required", "f"])
@pytest.mark.parametrize("thinking", [None, True, False, "high"])
@pytest.mark.parametrize("format", CHECKS)
def test_options_fit_the_sdks_types(format, thinking, choice):
    options = {"system": "Hm", "max_tokens": 5, "thinking": thinking, "tool_choice": choice}
    options["tools"] = (Tool("f", "Does it"), Tool("g"))
    if format != "anthropic":  # Its SDK speaks only the API version that has no sampling options.
        options["temperature"] = 0.5
    if format == "ollama" and choice in ("required", "f"):
        with pytest.raises(ConfigError, match="cannot force"):
            body_for([Message.user("Hi")], "ollama", **options)
    else:
        CHECKS[format](body_for([Message.user("Hi")], PROVIDER_OF[format], **options), format)


def test_the_type_check_can_fail():
    for wrong in ({"input": [{"role": "user", "contents": "Hi"}]}, {"max_tokens": 1}, {"store": 1}):
        assert misfit({"stream": True} | wrong, ResponseCreateParamsStreaming)


def own_turn(scenario):
    format, body = scenarios.SCENARIOS[scenario]
    return to_wire([Stream(body).run()], PROVIDER_OF[format])


def test_responses_items_return_as_they_came():
    items = [scenarios.REASONING, scenarios.SEARCH, scenarios.ANSWER]
    assert own_turn("openai-responses-search") == {"input": items}
    calls = [scenarios.HOSTED, scenarios.SHELL, scenarios.PATCH, scenarios.CUSTOM]
    assert own_turn("openai-responses-built-in-calls")["input"][:4] == calls


def test_responses_reasoning_that_the_server_forgot_takes_the_next_id_with_it():
    forgotten = scenarios.REASONING | {"encrypted_content": None}
    reply = Stream(scenarios.completed(forgotten, scenarios.ANSWER)).run()
    expected = {"role": "assistant", "content": "Hi", "phase": "final_answer"}
    assert to_wire([reply], "openai") == {"input": [expected]}


def test_gemini_signatures_return_on_the_parts_that_they_came_on():
    assert own_turn("gemini-signatures")["contents"][0]["parts"] == [
        {"text": "Hm", "thought": True, "thoughtSignature": "a"},
        {"text": "One "},
        {"text": "two ", "thoughtSignature": "b"},
        {"text": "three"},
        {"text": "", "thoughtSignature": "c"},
        {"executableCode": {"code": "1", "language": "PYTHON"}, "thoughtSignature": "d"},
        {"functionCall": {"name": "f", "args": {}}},
        {"text": "", "thoughtSignature": "e"},
    ]


def test_a_foreign_call_gets_geminis_placeholder_signature():
    (call,) = to_wire([Message.assistant(CONTENT[3])], "gemini")["contents"][0]["parts"]
    assert call["thoughtSignature"] == "skip_thought_signature_validator"


def test_bedrock_gets_its_own_blocks_back_and_a_tool_config_for_old_calls():
    blocks = own_turn("bedrock-server-tool")["messages"][0]["content"]
    assert [next(iter(b)) for b in blocks] == ["reasoningContent", "toolUse", "toolResult", "text"]
    body = body_for([Message.user("Hi"), Message.assistant(CONTENT[3])], "bedrock")
    assert [tool["toolSpec"]["name"] for tool in body["toolConfig"]["tools"]] == ["g"]


def test_a_servers_call_that_was_cut_off_from_its_result_is_left_out():
    body = CLAUDE_START + claude_text(0, "Hi") + claude_call(1, "{}", type="server_tool_use")
    (turn,) = to_wire([outcome_of(Stream(body))], "anthropic")["messages"]
    assert turn["content"] == [{"type": "text", "text": "Hi"}]


def test_a_result_for_a_call_that_was_left_out_is_told_in_words():
    cut = Reply("Hi", CONTENT[2], stop_reason="length").stream().run()
    turns = to_wire([cut, Message.tool_result(cut.parts[1], "42")], "openai-chat")["messages"]
    assert [turn["role"] for turn in turns] == ["assistant", "user"]
    assert "42" in str(turns[1]) and "tool_calls" not in turns[0]


def test_a_result_whose_call_was_trimmed_away_is_told_in_words():
    (turn,) = to_wire([Message.tool_result(CONTENT[3], "42")], "anthropic")["messages"]
    assert {block["type"] for block in turn["content"]} == {"text"} and "42" in str(turn)


def test_another_providers_gemini_call_gets_the_placeholder_signature():
    reply = Reply(CONTENT[3]).stream("gemini", provider="gateway").run()
    (call,) = to_wire([reply], "gemini")["contents"][0]["parts"]
    assert call["thoughtSignature"] == "skip_thought_signature_validator"


def test_a_result_alone_is_kept_for_a_server_that_holds_the_call():
    (item,) = to_wire([Message.tool_result(CONTENT[3], "42")], "openai")["input"]
    assert item == {"type": "function_call_output", "call_id": "call_0", "output": "42"}


@pytest.mark.parametrize("provider", ["ollama", "bedrock"])
def test_an_image_url_is_refused_where_it_cannot_be_sent(provider):
    with pytest.raises(ConfigError, match="no image URLs"):
        to_wire([Message.user(Image(url="http://127.0.0.1/a.png"))], provider)


CLOCK = ToolCall("call_1", "clock", {})
AFTER_A_CALL = [Message.user("Time?"), Message.assistant(CLOCK), Message.tool_result(CLOCK, "noon")]


@pytest.mark.parametrize("provider", ["bedrock", "anthropic", "openai-chat", "mistral"])
def test_a_name_that_the_model_made_up_is_made_acceptable(provider):
    call = ToolCall("call_1", "files.read", {})
    text = json.dumps(body_for([Message.user("Go"), Message.assistant(call)], provider))
    assert "files_read" in text and "files.read" not in text


def test_llama_on_bedrock_gets_results_in_a_turn_of_their_own():
    history = [*AFTER_A_CALL, Message.user("Thanks.")]
    turns = body_for(history, "bedrock", model="us.meta.llama4-scout-17b-instruct-v1:0")["messages"]
    kinds = [[kind for block in turn["content"] for kind in block] for turn in turns]
    assert kinds[2:] == [["toolResult"], ["text"], ["text"]]


@pytest.mark.parametrize(
    ("provider", "field"), [("gemini", "contents"), ("bedrock", "messages"), ("vllm", "messages")]
)
def test_a_trimmed_history_still_opens_with_the_user(provider, field):
    assert to_wire(AFTER_A_CALL[1:], provider, model="qwen.a")[field][0]["role"] == "user"


def test_a_turn_for_bedrock_to_continue_ends_in_no_space():
    turns = to_wire([Message.user("A colour?"), Message.assistant("It is ")], "bedrock")["messages"]
    assert turns[-1]["content"] == [{"text": "It is"}]


def test_a_chat_template_gets_one_system_message_and_alternating_roles():
    history = [Message.user("One."), Message.assistant(), Message.system("Metric.")]
    turns = body_for([*history, Message.user("Two.")], "llama-cpp", system="Brief.")["messages"]
    assert turns == [
        {"role": "system", "content": "Brief.\n\nMetric."},
        {"role": "user", "content": "One.\n\nTwo."},
    ]


def test_a_servers_own_call_id_goes_back_unchanged():
    call = ToolCall("functions.clock:0", "clock", {})
    reply = Reply(call).stream("openai-responses", provider="vllm").run()
    items = to_wire([reply], "vllm", format="openai-responses")["input"]
    assert [item["call_id"] for item in items] == [call.id] * 2


@pytest.mark.parametrize(
    "thought",
    [
        {"reasoning_content": "Check."},
        {"reasoning": "Check."},
        {
            "reasoning_content": "Check.",
            "thinking_blocks": [{"type": "thinking", "thinking": "Check.", "signature": "c2ln"}],
        },
    ],
)
def test_a_compatible_server_gets_thinking_back_in_the_field_that_it_used(thought):
    body = chunk(**thought) + chunk(content="Hi") + chunk("stop") + DONE
    reply = Stream(body, provider="openai-compatible").run()
    turn = {"role": "assistant", "content": "Hi", **thought}
    for kept in (reply, message_from_dict(to_dict(reply)), turn):
        assert to_wire([kept], "openai-compatible")["messages"] == [turn]


def test_claudes_container_goes_back_only_while_its_calls_are_pending():
    reply = attrs.evolve(Message.assistant(CLOCK), provider_data={"container": "c_1"})
    history = [Message.user("Go"), reply, Message.tool_result(CLOCK, "noon")]
    assert body_for(history, "anthropic")["container"] == "c_1"
    later = [*history, Message.assistant("Noon."), Message.user("Thanks")]
    assert "container" not in body_for(later, "anthropic")


@pytest.mark.parametrize("provider", ["anthropic", "bedrock"])
def test_thinking_that_claude_no_longer_takes_is_left_out_from_then_on(provider, llm_server):
    words = "messages.1.content.0: this `thinking` block is bound to a different conversation"
    refusal = Reply.capture(json.dumps({"message": words}).encode(), status=400)
    llm_server.add(Reply(Thinking("Old"), "A"), refusal, Reply(Thinking("New"), "B"), "C")
    client, history = llm_server.client(provider, max_retries=0), []
    for system in ("First", "Changed", "Changed"):
        history.append(Message.user("Go"))
        history.append(message_from_dict(to_dict(client.stream(history, system=system).run())))
    sent = [json.dumps(request.json) for request in llm_server.requests]
    assert [("Old" in s, "New" in s) for s in sent[1:]] == [(1, 0), (0, 0), (0, 1)]
    assert history[-1].text == "C"


def test_that_refusal_fails_a_call_that_has_no_thinking_to_leave_out(llm_server):
    words = b'{"message": "The block is bound to a different conversation"}'
    llm_server.add(Reply.capture(words, status=400))
    with pytest.raises(StreamError, match="different conversation"):
        llm_server.client("anthropic").chat("Hi")
    assert len(llm_server.requests) == 1


def test_an_empty_result_whose_call_is_gone_sends_no_empty_text():
    (turn,) = to_wire([Message.tool_result(CLOCK, "")], "gemini")["contents"]
    assert turn["parts"] == [{"text": "Result of clock: "}]


def test_a_shell_result_that_looks_like_deep_json_is_sent_as_text():
    call = ToolCall("c1", "shell_call", provider_data={"item": {"type": "shell_call"}})
    output = "[" * 100_000
    history = [Message.user("Go"), Message.assistant(call), Message.tool_result(call, output)]
    assert body_for(history, "openai")["input"][-1]["output"][0]["stdout"] == output
