"""`thinking=` becomes what each model takes."""

import pytest
from helpers import body_for

from llmevents import ConfigError, Tool

ADAPTIVE = {"type": "adaptive", "display": "summarized"}
ARN = "arn:aws:bedrock:us-east-1:1:application-inference-profile/abc"


def budget(tokens):
    return {"type": "enabled", "budget_tokens": tokens}


def thinking_of(provider, model, thinking, **options):
    """The value of the field that turns thinking on or off, whichever the provider has."""
    body = body_for("Hi", provider, model=model, thinking=thinking, **options)
    body = body.get("additionalModelRequestFields") or body.get("generationConfig") or body
    names = "thinking reasoning_effort reasoning reasoning_config reasoningConfig thinkingConfig"
    return next((body[name] for name in names.split() if name in body), None)


@pytest.mark.parametrize(
    ("provider", "model", "thinking", "sent"),
    [
        ("anthropic", "claude-haiku-4-5", True, budget(8192)),
        ("anthropic", "claude-haiku-4-5-20251001", "low", budget(2048)),
        ("anthropic", "claude-opus-4-20250514", 10, budget(1024)),
        ("anthropic", "claude-3.7-sonnet", 4000, budget(4000)),
        ("xai", "grok-4-0709", True, None),
        ("anthropic", "claude-sonnet-4-6", True, ADAPTIVE),
        ("anthropic", "claude-sonnet-4-6", 3000, budget(3000)),
        ("anthropic", "claude-sonnet-5", False, {"type": "disabled"}),
        ("anthropic", "claude-sonnet-5-5", False, {"type": "between_tools"}),
        ("anthropic", "claude-unheard-of-9", True, ADAPTIVE),
        ("vertex-anthropic", "claude-haiku-4-5@20251001", True, budget(8192)),
        ("bedrock", "us.anthropic.claude-haiku-4-5-20251001-v1:0", True, budget(8192)),
        ("bedrock", ARN, True, ADAPTIVE),
        ("bedrock", "openai.gpt-oss-120b-1:0", True, "medium"),
        ("bedrock", "qwen.qwen3-32b-v1:0", True, "high"),
        ("bedrock", "us.amazon.nova-2-lite-v1:0", False, {"type": "disabled"}),
        ("mistral", "mistral-small-latest", True, "high"),
        ("mistral", "mistral-medium-latest", False, "none"),
        ("groq", "qwen/qwen3-32b", "high", "default"),
        ("xai", "grok-3-mini", True, "high"),
        ("openai-chat", "gpt-4o", False, None),
        ("openai-chat", "gpt-5", False, "minimal"),
        ("gemini", "gemini-2.5-flash", False, {"thinkingBudget": 0}),
        ("gemini", "gemini-2.5-pro", "low", {"includeThoughts": True, "thinkingBudget": 2048}),
        (
            "gemini",
            "gemini-3.5-flash-lite",
            False,
            {"includeThoughts": True, "thinkingLevel": "MINIMAL"},
        ),
    ],
)
def test_the_setting_that_is_sent(provider, model, thinking, sent):
    assert thinking_of(provider, model, thinking) == sent


@pytest.mark.parametrize(
    ("provider", "model", "sent"),
    [
        ("anthropic", "claude-opus-5-5", ADAPTIVE),
        ("anthropic", "claude-fable-5", ADAPTIVE),
        ("groq", "openai/gpt-oss-20b", "low"),
        ("xai", "grok-4.5", "low"),
        ("mistral", "mistral-large-4", "low"),
        ("gemini", "gemini-2.5-pro", {"includeThoughts": True, "thinkingBudget": 128}),
    ],
)
def test_a_model_that_always_thinks_is_asked_for_the_least(provider, model, sent):
    with pytest.warns(UserWarning, match="cannot turn thinking off"):
        assert thinking_of(provider, model, False) == sent


@pytest.mark.parametrize(
    ("provider", "model", "thinking", "options", "words"),
    [
        (
            "anthropic",
            "claude-opus-4-7",
            2000,
            {},
            'no thinking budget: thinking is True, False, "',
        ),
        ("anthropic", "claude-sonnet-5-5", "huge", {}, "no thinking effort 'huge'"),
        ("anthropic", "claude-haiku-4-5", True, {"max_tokens": 500}, "within max_tokens"),
        ("anthropic", "claude-haiku-4-5", True, {"tool_choice": "f"}, "cannot be forced"),
        ("deepseek", "deepseek-chat", True, {"tool_choice": "required"}, "cannot be forced"),
        ("openai", "gpt-4o", True, {}, "cannot think"),
    ],
)
def test_a_setting_that_the_model_would_refuse(provider, model, thinking, options, words):
    with pytest.raises(ConfigError, match=words):
        thinking_of(provider, model, thinking, tools=[Tool("f")], **options)


def test_deepseek_does_not_think_when_a_call_is_forced():
    sent = thinking_of("deepseek", "deepseek-chat", None, tools=[Tool("f")], tool_choice="f")
    assert sent == {"type": "disabled"}


def test_thinking_leaves_room_for_the_answer():
    assert body_for("Hi", "anthropic", model="claude-opus-5", thinking="max")["max_tokens"] == 64000
    assert thinking_of("anthropic", "claude-haiku-4-5", True, max_tokens=4000) == budget(2000)


def test_a_name_that_the_user_chose_is_not_trusted():
    with pytest.warns(UserWarning, match="deployment gpt-4-prod"):
        assert thinking_of("azure", "gpt-4-prod", "high") == "high"
    with pytest.warns(UserWarning, match="does not name its model"):
        assert thinking_of("bedrock", ARN, False) is None
