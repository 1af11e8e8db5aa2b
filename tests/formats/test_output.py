"""Structured output: the schema that is sent, and the value that comes back."""

import dataclasses
import json
from typing import Literal, TypedDict

import attrs
import pydantic
import pytest
from acceptance import CHECKS
from helpers import PROVIDER_OF, body_for, outcome_of

from llmevents import ConfigError, Message, OutputError, ToolCall
from llmevents.testing import Fault, Reply


@dataclasses.dataclass
class AsDataclass:
    city: str
    celsius: int


@attrs.define
class AsAttrs:
    city: str
    celsius: int


class AsTypedDict(TypedDict):
    city: str
    celsius: int


class AsPydantic(pydantic.BaseModel):
    city: str
    celsius: int = pydantic.Field(ge=-90)


@dataclasses.dataclass
class Nested:
    days: list[AsDataclass]
    sky: Literal["sun", "rain"]
    note: str | None = None


TYPES = [AsDataclass, AsAttrs, AsTypedDict, AsPydantic]
ANSWER = '{"city": "Oslo", "celsius": 3}'
SCHEMA_IN = {
    "openai-chat": lambda b: b["response_format"]["json_schema"]["schema"],
    "openai-responses": lambda b: b["text"]["format"]["schema"],
    "anthropic": lambda b: b["output_config"]["format"]["schema"],
    "gemini": lambda b: b["generationConfig"]["responseJsonSchema"],
    "gemini-interactions": lambda b: b["response_format"]["schema"],
    "ollama": lambda b: b["format"],
    "bedrock": lambda b: json.loads(
        b["outputConfig"]["textFormat"]["structure"]["jsonSchema"]["schema"]
    ),
}


def schema_sent(format, output):
    body = body_for("Hi", PROVIDER_OF[format], output=output)
    CHECKS[format](body, PROVIDER_OF[format])
    return SCHEMA_IN[format](body)


@pytest.mark.parametrize("output", TYPES)
@pytest.mark.parametrize("format", CHECKS)
def test_a_type_is_sent_as_the_providers_own_schema(format, output):
    schema = schema_sent(format, output)
    types = {name: field["type"] for name, field in schema["properties"].items()}
    assert types == {"city": "string", "celsius": "integer"}
    assert (schema["type"], sorted(schema["required"])) == ("object", ["celsius", "city"])


def test_openai_gets_the_strict_form():
    sent = body_for("Hi", "openai", output=Nested)["text"]["format"]
    schema = sent["schema"]
    assert (sent["strict"], schema["required"]) == (True, ["days", "sky", "note"])
    assert schema["additionalProperties"] is False
    assert schema["$defs"]["AsDataclass"]["additionalProperties"] is False


def test_a_constraint_that_claude_would_refuse_moves_to_the_description():
    field = schema_sent("anthropic", AsPydantic)["properties"]["celsius"]
    assert "minimum" not in field and "-90" in field["description"]


def test_an_open_object_is_sent_unenforced_or_refused():
    schema = {"type": "object", "additionalProperties": {"type": "integer"}}
    sent = body_for("Hi", "openai", output=schema)["text"]["format"]
    assert (sent["strict"], sent["schema"]) == (False, schema)
    with pytest.raises(ConfigError, match="keys that it does not name"):
        body_for("Hi", "anthropic", output=schema)


@pytest.mark.parametrize(
    ("provider", "output", "words"),
    [("openai", list[int], "only for an object"), ("deepseek", Nested, "no output schema")],
)
def test_a_schema_that_the_provider_cannot_take(provider, output, words):
    with pytest.raises(ConfigError, match=words):
        body_for("Hi", provider, output=output)


@pytest.mark.parametrize(
    "text", [ANSWER, f"```json\n{ANSWER}\n```", f"Here:\n```\n{ANSWER}\n```\n"]
)
@pytest.mark.parametrize("output", TYPES)
def test_parse(output, text):
    assert Reply(text).stream().run().parse(output) == output(city="Oslo", celsius=3)


def test_parse_without_a_type_and_into_a_container():
    assert Message.assistant(ANSWER).parse() == json.loads(ANSWER)
    assert Message.assistant(f"[{ANSWER}]").parse(list[AsPydantic])[0].city == "Oslo"


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (Reply(ANSWER, stop_reason="length"), r"not whole \(length"),
        (Reply(ANSWER, fault=Fault.error()), "not whole"),
        (Reply(ANSWER, ToolCall("c", "f", {})), "called a tool"),
        (Reply(ANSWER[:-1]), "does not fit"),
        (Reply('{"city": "Oslo"}'), "celsius"),
        (Reply("No."), "does not fit"),
    ],
)
@pytest.mark.parametrize("output", [AsDataclass, AsPydantic])
def test_an_answer_that_is_cut_off_or_does_not_fit(output, reply, words):
    message = outcome_of(reply.stream())
    with pytest.raises(OutputError, match=f"(?s){words}") as caught:
        message.parse(output)
    assert caught.value.message is message


@pytest.mark.parametrize("format", [f for f in CHECKS if f != "openai-responses"])
def test_stop_sequences(format):
    body = body_for("Hi", PROVIDER_OF[format], stop="END")
    CHECKS[format](body, PROVIDER_OF[format])
    assert '["END"]' in json.dumps(body)


def test_responses_has_no_stop_sequences():
    with pytest.raises(ConfigError, match="no stop sequences"):
        body_for("Hi", "openai", stop=["END"])


def test_a_union_of_classes():
    union = AsPydantic | Nested
    assert len(body_for("Hi", "ollama", output=union)["format"]["anyOf"]) == 2
    assert Message.assistant('{"days": [], "sky": "sun"}').parse(union) == Nested([], "sun")


def test_openais_wrapper_is_not_taken_for_a_schema():
    with pytest.raises(ConfigError, match='under "schema"'):
        body_for("Hi", "gemini", output={"name": "x", "schema": {"type": "object"}})
