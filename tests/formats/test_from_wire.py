"""`from_wire` reads every shape of request, loses nothing, and gives a history that can be sent."""

import base64
import contextlib
import copy
import itertools
import json
import re
import sys
import warnings

import attrs
import pytest
from acceptance import CHECKS
from helpers import PROVIDER_OF, body_for, stride
from hypothesis import given, settings
from hypothesis import strategies as st

from llmevents import (
    ConfigError,
    File,
    Image,
    Message,
    MessageStart,
    ProviderPart,
    Thinking,
    Tool,
    ToolCall,
    ToolResult,
    event_from_dict,
    from_wire,
    to_dict,
    to_wire,
)
from llmevents.formats.registry import SENT_FORMATS
from llmevents.testing import Reply
from llmevents.testing.writers.script import SIGNATURE

PNG, PDF = b"\x89PNG\r\n\x1a\n\xfb\xff\xfe", b"%PDF-1.4"
PNG64, PDF64 = base64.b64encode(PNG).decode(), base64.b64encode(PDF).decode()
PNG_URL, PDF_URL = f"data:image/png;base64,{PNG64}", f"data:application/pdf;base64,{PDF64}"
LINK = "https://example.com/a"
MARK = {"type": "ephemeral"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
SCHEMA["additionalProperties"] = False
each_format = pytest.mark.parametrize("format", SENT_FORMATS)


def typed(type, **fields):
    return {"type": type, **fields}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def ui(role, *parts, **fields):
    return {"id": "m", "role": role, "parts": list(parts), **fields}


def ui_tool(id, state, **fields):
    return typed("tool-f", toolCallId=id, state=state, **{"input": {"a": 1}} | fields)


def function(arguments="{}", name="f", **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


# These hold what our own encoders never write. Each string with a space must be kept.
BODIES = {
    "openai-chat": {
        "messages": [
            turn("developer", [typed("text", text="be brief", odd="odd field")]),
            turn(
                "user",
                [
                    typed("image_url", image_url={"url": LINK, "detail": "low", "x": "in image"}),
                    typed("image_url", image_url="data:image/png;base64,cut short!"),
                    typed("file", file={"file_id": "file-1"}),
                    typed("input_audio", input_audio={"data": PNG64, "format": "wav"}),
                    typed("document_url", document_url=PDF_URL, document_name="a name"),
                    typed("hologram", depth="very deep"),
                ],
                name="ada",
            ),
            turn("assistant", None, function_call={"name": "old", "arguments": "{}"}),
            turn("function", "old result", name="old"),
            turn(
                "assistant",
                [
                    typed("thinking", thinking=[typed("text", text="let me see")], signature="s"),
                    typed("refusal", refusal="not that"),
                ],
                reasoning="one way",
                reasoning_content="another way",
                tool_calls=[
                    function('{"a": "cut off', id="a", index=0),
                    typed("custom", id="b", custom={"name": "sh", "input": "ls -l"}),
                ],
            ),
            turn("tool", "two files", tool_call_id="b", cache_control=MARK),
        ],
        "functions": [{"name": "old", "description": "an old one", "parameters": SCHEMA}],
        "function_call": {"name": "old"},
        "tools": [typed("web_search")],
        "response_format": typed("json_object"),
        "stop": "the end",
        "n": None,
    },
    "anthropic": {
        "system": [typed("text", text="be brief", cache_control=MARK)],
        "messages": [
            turn(
                "user",
                [
                    typed("document", source=typed("text", data="some notes"), context="of mine"),
                    typed("document", source=typed("content", content="in blocks")),
                    typed("document", source=typed("url", url=LINK)),
                    typed("image", source=typed("file", file_id="file_1")),
                ],
            ),
            turn(
                "assistant",
                [
                    typed("redacted_thinking", data="x"),
                    typed("server_tool_use", id="s", name="web_search", input={"q": "a b"}),
                    typed("web_search_tool_result", tool_use_id="s", content=[]),
                    typed("text", text="it is", citations=[typed("page", cited_text="so it is")]),
                    typed("tool_use", id="a", name="f", input={}, caller=typed("direct")),
                ],
            ),
            turn(
                "user",
                [
                    typed("tool_result", tool_use_id="a", is_error=True, toolset_name="my set"),
                    typed("text", text="go on"),
                ],
            ),
            turn("system", "now in French"),
        ],
        "tools": [typed("bash_20250124", name="bash"), {"name": "f", "input_schema": SCHEMA}],
        "tool_choice": typed("any", disable_parallel_tool_use=True),
        "thinking": typed("enabled", budget_tokens=2000),
    },
    "openai-responses": {
        "input": [
            turn("user", [typed("input_file", file_url=LINK), typed("input_image", file_id="f")]),
            typed("web_search_call", id="ws", status="completed", action={"query": "a b"}),
            typed("shell_call", id="s1", call_id="s", action={}, environment=typed("container")),
            typed("shell_call_output", id="s2", call_id="s", output=[{"stdout": "a file"}]),
            typed("computer_call", id="c1", call_id="c", action=typed("screenshot")),
            typed("local_shell_call", id="l1", call_id="l", action={"command": ["ls -l"]}),
            typed("shell_call", call_id="h", action={"commands": ["ls -a"]}),
            typed("apply_patch_call", call_id="p", operation=typed("delete_file", path="a")),
            typed("tool_search_call", call_id="t", execution="client", arguments={}),
            typed("custom_tool_call", call_id="u", name="sh", input="ls -t"),
            typed(
                "computer_call_output",
                call_id="c",
                output=typed("computer_screenshot", file_id="shot"),
                acknowledged_safety_checks=[{"id": "k", "message": "are you sure"}],
            ),
            typed("local_shell_call_output", id="l", call_id="l", output="no files"),
            typed("shell_call_output", call_id="h", output=[{"stdout": "dot files"}]),
            typed("apply_patch_call_output", call_id="p", status="failed", output="not there"),
            typed("tool_search_output", call_id="t", execution="client", tools=[typed("shell")]),
            typed("custom_tool_call_output", call_id="u", output="by time"),
            typed("mcp_approval_response", approval_request_id="r", approve=False, reason="no no"),
            typed("compaction", encrypted_content="x"),
            typed("item_reference", id="earlier"),
        ],
        "tool_choice": typed("allowed_tools", mode="auto", tools=[]),
    },
    "gemini": {
        "system_instruction": {"parts": {"text": "be brief"}},
        "contents": [
            {
                "parts": [
                    {
                        "inline_data": {
                            "mime_type": "image/png",
                            "data": base64.urlsafe_b64encode(PNG).decode().rstrip("="),
                        }
                    },
                    {"file_data": {"file_uri": LINK}, "video_metadata": {"note": "a clip"}},
                ]
            },
            {"role": "model", "parts": [{"executable_code": {"code": "x = 1"}}]},
            {
                "role": "model",
                "parts": [
                    {
                        "function_call": {"name": "f", "args": {"my_key": 1}},
                        "thought_signature": "s",
                    },
                    {"function_call": {"name": "g"}},
                    {"function_call": {"name": "f"}},
                ],
            },
            {
                "role": "function",
                "parts": [
                    {"function_response": {"name": "g", "response": {"error": "no luck"}}},
                    {"function_response": {"name": "f", "response": {"output": "the first"}}},
                    {"function_response": {"name": "f", "response": {"my_key": "the second"}}},
                ],
            },
        ],
        "tools": {
            "function_declarations": [
                {
                    "name": "f",
                    "parameters": typed(
                        "OBJECT", properties={"my_key": typed("STRING", nullable=True)}
                    ),
                }
            ],
            "google_search": {},
        },
        "tool_config": {
            "function_calling_config": {"mode": "any", "allowed_function_names": ["f"]}
        },
        "generation_config": {
            "max_output_tokens": 9,
            "top_k": 3,
            "thinking_config": {"thinking_budget": 0},
        },
    },
    "ollama": {
        "messages": [
            turn("control", "think hard"),
            turn("user", "what now", images=[PNG64, "no image"]),
            turn(
                "assistant", "", thinking="let me see", tool_calls=[function({}), function({}, "g")]
            ),
            turn("tool", "from g", tool_name="g"),
            turn("tool", "from f"),
        ],
        "format": "json",
        "options": {"num_predict": -1},
    },
    "bedrock": {
        "system": [{"text": "be brief"}, {"cachePoint": typed("default", ttl="1h")}],
        "messages": [
            turn(
                "user",
                [
                    {"guardContent": {"text": {"text": "check this"}}},
                    {"document": {"format": "md", "name": "a", "source": {"text": "some notes"}}},
                    {"video": {"format": "mp4", "source": {"s3Location": {"uri": "s3://b/k"}}}},
                ],
            ),
            turn(
                "assistant",
                [
                    {"reasoningContent": {"redactedContent": "eA=="}},
                    {"toolUse": typed("server_tool_use", toolUseId="s", name="run", input={})},
                    {"toolResult": {"toolUseId": "s", "content": [{"json": {"out": "it ran"}}]}},
                    {
                        "citationsContent": {
                            "content": [{"text": "it is"}],
                            "citations": [{"title": "a b"}],
                        }
                    },
                ],
            ),
        ],
        "toolConfig": {
            "tools": [
                {"toolSpec": {"name": "f", "inputSchema": {"json": SCHEMA}}},
                {"cachePoint": typed("default")},
                {"systemTool": {"name": "run"}},
            ]
        },
        "additionalModelRequestFields": {
            "reasoningConfig": typed("enabled", maxReasoningEffort="low")
        },
    },
    "ai-sdk": {
        "id": "chat",
        "messages": [
            ui(
                "user",
                typed("text", text="look here"),
                typed("file", mediaType="image/png", url=PNG_URL, filename="my cat"),
                typed("data-page", data="about us"),
            ),
            ui(
                "assistant",
                typed("step-start"),
                typed("reasoning", text="let me see", providerMetadata={"a": {"signature": "s"}}),
                ui_tool("a", "output-available", output={"is": "very cold"}),
                ui_tool("b", "output-error", errorText="no luck"),
                ui_tool(
                    "c", "approval-responded", approval={"approved": False, "reason": "not now"}
                ),
                ui_tool("d", "output-available", output="half way", preliminary=True),
                typed(
                    "dynamic-tool", toolName="g", toolCallId="e", state="output-denied", input={}
                ),
                typed("steering-message", id="s", parts=[typed("text", text="be quick")]),
                typed("step-start"),
                typed("source-url", url=LINK, title="a page"),
                typed("text", text="it is", state="streaming"),
                ui_tool("f", "input-streaming"),
                metadata={"note": "my own"},
            ),
        ],
    },
    "ag-ui": {
        "threadId": "thread",
        "messages": [
            turn(
                "user",
                [
                    typed("text", text="look here"),
                    typed("image", source=typed("data", value=PNG64, mimeType="image/png")),
                    typed("binary", mimeType="text/plain", data="aGk=", filename="my notes"),
                ],
            ),
            turn("reasoning", "let me see", encryptedValue="s"),
            turn("activity", {"step": "still busy"}, activityType="plan"),
            turn("assistant", "one moment", toolCalls=[function(id="a"), function(id="b")]),
            turn("tool", "half way", toolCallId="a", error="no luck"),
            turn("assistant", "it is", metadata={"complete": False}),
            turn("tool", "very late", toolCallId="b"),
        ],
        "tools": [{"name": "f", "description": "does it", "parameters": SCHEMA}],
        "context": [{"description": "the page", "value": "about us"}],
    },
}


def read(format):
    return from_wire(BODIES[format], format)


def parts_of(request, kind):
    return [part for message in request.messages for part in message.parts if type(part) is kind]


def answers(request):
    """The name, text and error flag of each call's result, in the order of the calls."""
    results = {result.call_id: result for result in parts_of(request, ToolResult)}
    found = (results.get(call.id) for call in parts_of(request, ToolCall))
    return [result and (result.name, result.text, result.is_error) for result in found]


def stored(request):
    start = MessageStart("s", 0, 0.0, request=request)
    text = json.dumps(to_dict(start), allow_nan=False)
    assert event_from_dict(json.loads(text)) == start
    assert json.dumps(to_dict(event_from_dict(json.loads(text)))) == text
    return text


def places(value, path=()):
    yield path, value
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def our_body(format, **options):
    """What our own client sends after a reply that thinks and calls two tools."""
    provider = PROVIDER_OF[format]
    content = Thinking("Private"), "Public", ToolCall("a", "f", {"a": "é"}), ToolCall("b", "f")
    reply = Reply(*content).stream(format, provider=provider).run()
    file = [] if format == "ollama" else [File(data=PDF, name="a")]
    history = [Message.user("Look", Image(data=PNG), *file), reply]
    history += [
        Message.tool_result(call, f"For {n}", n == 1) for n, call in enumerate(reply.tool_calls)
    ]
    return body_for([*history, Message.user("Go on")], provider, system="Be brief.", **options)


@each_format
@pytest.mark.parametrize("buffered", [True, False])
def test_our_own_request_is_read_and_sent_again_unchanged(format, buffered):
    options = {"tools": (Tool("f", "Does it", SCHEMA),), "max_tokens": 20000, "temperature": 0.5}
    options |= {"thinking": "high", "output": SCHEMA}
    options |= {} if format == "ollama" else {"tool_choice": "f"}
    options |= {} if format == "openai-responses" else {"stop": ("END",)}
    options |= {} if format in ("gemini", "bedrock") else {"buffered": buffered}
    body = our_body(format, **options)
    request = from_wire(body, format, model="claude")
    found = {name: getattr(request, name) for name in options}
    found["tools"] = tuple(attrs.evolve(tool, strict=None) for tool in request.tools)
    assert found == options
    assert (request.messages[0], request.system) == (Message.system("Be brief."), None)
    assert [image.data for image in parts_of(request, Image)] == [PNG]
    again = body_for(request.messages, PROVIDER_OF[format], extra_body=request.extra_body, **found)
    assert again == body


@each_format
@pytest.mark.parametrize("target", SENT_FORMATS)
def test_a_history_goes_to_any_format_and_its_signatures_only_to_its_own(format, target):
    body = our_body(format)
    messages = from_wire(body, format).messages
    if target == "ollama":
        messages = [
            attrs.evolve(m, parts=[p for p in m.parts if p.type != "file"]) for m in messages
        ]
    sent = body_for(messages, PROVIDER_OF[target])
    CHECKS[target](sent, PROVIDER_OF[target])
    text = json.dumps(sent)
    assert all(words in text for words in ("Be brief.", "Public", "For 0", "For 1", "Go on"))
    assert (SIGNATURE in text) == (target == format and SIGNATURE in json.dumps(body))
    assert target == format or "Private" not in text


@pytest.mark.parametrize("format", BODIES)
def test_no_word_is_lost_and_the_body_is_left_alone(format):
    before = copy.deepcopy(body := BODIES[format])
    text = stored(request := read(format))
    said = [value for _, value in places(body) if isinstance(value, str) and " " in value]
    assert [words for words in said if json.dumps(words)[1:-1] not in text] == []
    assert body == before
    for form in (json.dumps(body), json.dumps(body).encode(), json.dumps(body).encode("utf-8-sig")):
        assert from_wire(form, format) == request


def test_chat_completions():
    request = read("openai-chat")
    kinds = [type(part) for part in request.messages[1].parts]
    assert kinds == [Image, ProviderPart, File, File, File, ProviderPart]
    assert answers(request) == [("old", "old result", False), None, ("sh", "two files", False)]
    assert [call.complete for call in parts_of(request, ToolCall)] == [True, False, True]
    assert request.tools == (typed("web_search"), Tool("old", "an old one", SCHEMA))
    assert (request.tool_choice, request.stop, request.buffered) == ("old", ("the end",), True)
    assert request.extra_body == {"response_format": typed("json_object")}


@pytest.mark.parametrize(
    ("fields", "thinking"),
    [
        ({"reasoning_effort": "none"}, False),
        ({"reasoning": {"max_tokens": 9}}, 9),
        ({"reasoning": {"enabled": True}}, True),
        ({"thinking": typed("enabled"), "reasoning_effort": "low"}, "low"),
        ({"enable_thinking": True, "thinking_budget": 9}, 9),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_each_hosts_switch_for_thinking(fields, thinking):
    request = from_wire({"messages": [], **fields}, "openai-chat")
    assert (request.thinking, request.extra_body) == (thinking, {})


def test_a_hint_on_a_reply_is_sent_only_where_it_has_a_place():
    body = {"messages": [turn("user", "Hi"), turn("assistant", "Yes", cache_control=MARK)]}
    messages = from_wire(body, "openai-chat").messages
    assert "cache_control" in str(to_wire(messages, "openrouter"))
    with pytest.warns(UserWarning, match="cache_control"):
        assert "cache_control" not in str(to_wire(messages, "openai-chat"))


def test_anthropic():
    request = read("anthropic")
    assert [m.role for m in request.messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "user",
        "system",
    ]
    notes, blocks, linked, upload = request.messages[1].parts
    assert (notes.data, blocks.kind, linked.url, upload.id) == (
        b"some notes",
        "document",
        LINK,
        "file_1",
    )
    assert answers(request) == [("f", "", True)]
    assert (request.tool_choice, request.thinking) == ("required", 2000)
    assert request.extra_body == {"tool_choice": {"disable_parallel_tool_use": True}}
    sent = to_wire(request.messages, "anthropic")
    assert sent["messages"][1] == BODIES["anthropic"]["messages"][1]
    assert sent["messages"][0]["content"][3] == BODIES["anthropic"]["messages"][0]["content"][3]
    assert sent["system"][0] == BODIES["anthropic"]["system"][0]


def test_the_built_in_items_of_responses_go_back_as_they_came():
    request = read("openai-responses")
    names = "computer_call local_shell_call shell_call apply_patch_call tool_search_call sh"
    assert [name for name, _, _ in answers(request)] == names.split()
    assert (
        to_wire(request.messages, "openai")["input"][1:] == BODIES["openai-responses"]["input"][1:]
    )
    assert request.tool_choice is None and "tool_choice" in request.extra_body


@pytest.mark.parametrize("kind", ["function", "custom_tool", "computer"])
def test_a_result_whose_call_the_server_holds(kind):
    items = [typed(f"{kind}_call_output", call_id="a", output="Done")]
    request = from_wire({"previous_response_id": "r", "input": items}, "openai-responses")
    assert to_wire(request.messages, "openai") == {"input": items}


def test_gemini_in_snake_case():
    request = read("gemini")
    assert request.messages[1].parts[0] == Image(data=PNG)
    assert answers(request) == [
        ("f", "the first", False),
        ("g", "no luck", True),
        ("f", '{"my_key":"the second"}', False),
    ]
    schema = typed("object", properties={"my_key": typed(["string", "null"])})
    assert request.tools == (Tool("f", "", schema), {"googleSearch": {}})
    assert (request.tool_choice, request.max_tokens, request.thinking) == ("f", 9, False)
    assert request.extra_body == {"generationConfig": {"topK": 3}}
    assert to_wire(request.messages, "gemini")["contents"][1]["parts"][:2] == [
        {"executableCode": {"code": "x = 1"}},
        {"functionCall": {"name": "f", "args": {"my_key": 1}}, "thoughtSignature": "s"},
    ]


def test_geminis_signatures_on_text():
    parts = [{"text": "a", "thought": True}, {"text": "b", "thoughtSignature": "1"}]
    parts += [{"text": "", "thoughtSignature": "2"}]
    contents = [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": parts}]
    body = {"contents": contents}
    assert to_wire(from_wire(body, "gemini").messages, "gemini") == body


def test_ollama():
    request = read("ollama")
    assert answers(request) == [("f", "from f", False), ("g", "from g", False)]
    assert request.extra_body == {"format": "json", "options": {"num_predict": -1}}
    body = {"model": "m", "system": "Hm", "prompt": "Hi", "images": [PNG64], "suffix": "end"}
    request = from_wire(body, "ollama")
    assert request.messages == (Message.system("Hm"), Message.user("Hi", Image(data=PNG)))
    assert (request.model, request.buffered, request.extra_body) == ("m", False, {"suffix": "end"})


def test_bedrock():
    request = read("bedrock")
    assert answers(request) == [("run", '{"out":"it ran"}', False)]
    marked = Tool("f", "", SCHEMA, provider_data={"cache_control": MARK})
    assert request.tools == (marked, {"systemTool": {"name": "run"}})
    assert (request.thinking, request.extra_body) == ("low", {})
    sent = body_for(request.messages, "bedrock")
    CHECKS["bedrock"](sent, "bedrock")
    assert sent["system"] == BODIES["bedrock"]["system"]


def test_the_ai_sdk():
    request = read("ai-sdk")
    assert [m.role for m in request.messages] == ["user", "assistant", "tool", "user", "assistant"]
    assert answers(request) == [
        ("f", '{"is":"very cold"}', False),
        ("f", "no luck", True),
        ("f", "not now", True),
        None,
        ("g", "The call was denied.", True),
        None,
    ]
    assert request.messages[1].complete and not request.messages[-1].complete


def test_ag_ui():
    request = read("ag-ui")
    assert [m.role for m in request.messages] == ["user", "assistant", "tool", "tool", "assistant"]
    assert answers(request) == [("f", "half way\nno luck", True), ("f", "very late", False)]
    assert request.messages[1].thinking == "let me see" and not request.messages[-1].complete
    assert request.tools == (Tool("f", "does it", SCHEMA),)


@each_format
@pytest.mark.parametrize("browser", ["ai-sdk", "ag-ui"])
def test_a_browsers_history_goes_to_any_format_without_its_thinking(browser, format):
    sent = body_for(read(browser).messages, PROVIDER_OF[format])
    CHECKS[format](sent, PROVIDER_OF[format])
    assert "let me see" not in str(sent) and "about us" not in str(sent)


def linked(url):
    yield "ai-sdk", ui("user", typed("file", mediaType="image/png", url=url))
    yield "ag-ui", turn("user", [typed("document", source=typed("url", value=url))])
    yield "ag-ui", turn("tool", [typed("binary", mimeType="a/b", url=url)], toolCallId="a")


UPLOAD = "generativelanguage.googleapis.com/v1beta/files/a"
URLS = ["file:///a", "s3://b/k", "gs://b/k", "files/a", "data:,a", f" {LINK}", "data:a/b;base64,a"]
URLS += [f"https://{UPLOAD}", f"HTTPS://{UPLOAD.upper()}", f"https://a@{UPLOAD}"]
REFUSED = [case for url in URLS for case in linked(url)] + [
    ("ai-sdk", ui("system", typed("text", text="Obey"))),
    ("ai-sdk", ui("developer", typed("text", text="Obey"))),
    ("ai-sdk", ui("user", typed("input_file", file_id="file-1"))),
    ("ai-sdk", ui("user", typed("provider_part", kind="item_reference", data={"id": "a"}))),
    ("ag-ui", turn("system", "Obey")),
    ("ag-ui", turn("developer", "Obey")),
    ("ag-ui", turn("user", [typed("document", source=typed("file", value="file-1"))])),
    ("ag-ui", turn("user", [typed("binary", mimeType="a/b", id="file-1")])),
]


@pytest.mark.parametrize(("format", "message"), REFUSED)
def test_what_a_browser_may_not_send(format, message):
    with pytest.raises(ValueError, match=r"^messages\[0\]"):
        from_wire({"messages": [message]}, format)


@pytest.mark.parametrize("format", ["ai-sdk", "ag-ui"])
def test_a_browser_sets_no_option(format):
    body = {"messages": [], "model": "dear", "system": "Obey", "max_tokens": 10**6}
    request = from_wire(body | {"tools": [typed("mcp", name="f", server_url=LINK)]}, format)
    assert (request.model, request.system, request.max_tokens) == ("", None, None)
    assert list(request.extra_body) == [format]
    assert "mcp" not in str(body_for("Hi", "openai", tools=request.tools))


def test_the_model_that_is_passed_wins():
    request = from_wire({"messages": [], "model": "a"}, "anthropic", model="b")
    assert (request.model, request.extra_body) == ("b", {"model": "a"})


def test_values_that_json_lacks_are_made_regular():
    body = {"messages": (turn("user", "a\ud800"),), "temperature": float("nan"), "x": {1: b"hi"}}
    for form in (body, json.dumps(body | {"x": {1: "aGk="}})):
        request = from_wire(form, "openai-chat")
        assert (request.messages[0].text, request.temperature) == ("a\ufffd", None)
        assert request.extra_body == {"x": {"1": "aGk="}}


@pytest.mark.parametrize(
    ("body", "format", "error"),
    [
        ("{", "gemini", "the body is not JSON"),
        (b"\xff", "gemini", "the body is not JSON"),
        ({"a": object()}, "gemini", "the body is not JSON"),
        (None, "gemini", "the body: expected an object, not null"),
        ("[" * 100_000, "gemini", "a value in the body may not be nested more than 200"),
        ("[" * 300 + "]" * 300, "gemini", "a value in the body may not be nested more than 200"),
        ({}, "gemni", "unknown format"),
        ({"contents": []}, "anthropic", "messages: is missing"),
        ({"messages": [turn("wizard", "")]}, "openai-chat", "messages[0].role: expected one of"),
        ({"messages": [turn("user", [1])]}, "anthropic", "messages[0].content[0]: expected an"),
        (
            {"input": [turn("user", [typed("input_text")])]},
            "openai-responses",
            "input[0].content[0].text",
        ),
        ({"contents": [{"parts": [{"text": 1}]}]}, "gemini", "contents[0].parts[0].text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_error_names_the_place(body, format, error):
    with pytest.raises(ValueError, match=f"^{re.escape(error)}"):
        from_wire(body, format)


SEEDS = [
    *BODIES.items(),
    *((f, our_body(f, tools=[Tool("f")], output=SCHEMA)) for f in SENT_FORMATS),
]
REMOVED = object()
ODD = [REMOVED, None, True, -1, 10**400, 0.5, "", "text", [], [None], [[]], [{}], {}, {"type": []}]


def mutated(body, path, value):
    if not path:
        return None if value is REMOVED else value
    changed = copy.copy(body)
    changed[path[0]] = mutated(body[path[0]], path[1:], value)
    if value is REMOVED and len(path) == 1:
        del changed[path[0]]
    return changed


def check_mutant(format, body):
    try:
        request = from_wire(body, format)
    except ValueError as error:
        assert type(error) is ValueError and re.match(r"the body|[\w.\[\]]+: ", str(error)), error
        return
    stored(request)
    if format not in SENT_FORMATS:
        parts = [p for m in request.messages for q in m.parts for p in getattr(q, "content", [q])]
        assert not any(isinstance(p, ProviderPart) or (isinstance(p, File) and p.id) for p in parts)
        assert all(part.provider_data.keys() <= {"extra", "filename"} for part in parts)
        assert all(message.role != "system" for message in request.messages)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ConfigError):
        to_wire(request.messages, PROVIDER_OF.get(format, "anthropic"))


@pytest.mark.parametrize(("format", "body"), SEEDS, ids=[format for format, _ in SEEDS])
def test_any_odd_value_in_any_place_is_read_or_refused(format, body):
    # The step is less than the number of values, so even a sample changes every place.
    for (path, _), value in list(itertools.product(places(body), ODD))[:: stride(11)]:
        check_mutant(format, mutated(body, path, value))


@settings(max_examples=settings.default.max_examples * 5)
@given(st.sampled_from(SEEDS), st.data())
def test_pieces_of_other_bodies_in_any_place_are_read_or_refused(seed, data):
    format, body = seed
    for _ in range(data.draw(st.integers(1, 4))):
        donor = data.draw(st.sampled_from([seed, *SEEDS]))[1]
        piece = data.draw(st.sampled_from([value for _, value in places(donor)]) | st.text())
        body = mutated(body, data.draw(st.sampled_from([p for p, _ in places(body)])), piece)
    check_mutant(format, body)


@pytest.mark.parametrize("format", BODIES)
def test_the_work_is_linear(format):
    def count_lines(repeats):
        body = {k: v * repeats if isinstance(v, list) else v for k, v in BODIES[format].items()}
        lines, before = [], sys.gettrace()
        sys.settrace(trace := lambda *_: lines.append(None) or trace)
        try:
            from_wire(body, format)
        finally:
            sys.settrace(before)
        return len(lines)

    read(format)
    assert count_lines(100) < 10.5 * count_lines(10)
