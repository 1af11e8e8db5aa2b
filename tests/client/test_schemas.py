"""Tools' schemas are adapted to each provider, and no valid argument is lost."""

import dataclasses
import json
from typing import Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmevents import ConfigError, Message, Request, Tool
from llmevents.client.wire import encode, target_for
from llmevents.formats.schemas import for_tool
from llmevents.formats.schemas.nodes import walk

TARGETS = [
    ("openai", "gpt-5.4"),
    ("anthropic", "claude-sonnet-5-5"),
    ("gemini", "gemini-3-pro"),
    ("bedrock", "us.amazon.nova-pro-v1:0"),
    ("ollama", "qwen3"),
    ("vllm", "m"),
]
each_target = pytest.mark.parametrize(("provider", "model"), TARGETS)


def adapted(schema, provider, model, **options):
    return for_tool(Tool("f", "Does.", schema, **options), target_for(provider, None, model))


class Circle(pydantic.BaseModel):
    kind: Literal["circle"]
    radius: float


class Square(pydantic.BaseModel):
    kind: Literal["square"]
    side: float


NAMES = st.sampled_from("abc")
LEAVES = st.sampled_from(
    [
        True,
        {},
        {"type": "integer", "minimum": 1},
        {"type": "string", "pattern": "^(?!x)"},
        {"type": "string", "pattern": "^x"},
        {"type": ["string", "null"], "enum": ["x", None]},
        {"type": "array"},
        {"const": 1},
        {"$ref": "#/$defs/word"},
        {"$ref": "#/$defs/word", "maxLength": 1},
        {"$ref": "#/$defs/pair/properties/a"},
        {"not": {"type": "string", "pattern": "^(?!x)"}},
    ]
)
DEFINITIONS = {"word": {"type": "string"}, "pair": {"properties": {"a": {"type": "integer"}}}}


def objects(members):
    optional = {
        "properties": st.dictionaries(NAMES, members, max_size=3),
        "required": st.lists(NAMES, max_size=1),
        "additionalProperties": st.booleans(),
        "propertyNames": st.just({"maxLength": 1}),
    }
    return st.fixed_dictionaries({"type": st.just("object")}, optional=optional)


def choices(members):
    keys = st.sampled_from(["anyOf", "oneOf", "allOf"])
    return st.dictionaries(keys, st.lists(members, min_size=1, max_size=3), max_size=2)


MEMBERS = st.recursive(LEAVES, lambda inner: objects(inner) | choices(inner), max_leaves=4)
BRANCHES = objects(MEMBERS) | st.just({"$ref": "#/$defs/pair"})
SCHEMAS = st.builds(
    lambda a, b: a | b | {"$defs": DEFINITIONS}, objects(MEMBERS), choices(BRANCHES)
)
SCALARS = st.sampled_from([None, 0, 1, "x", "yy", []])
ARGUMENTS = st.dictionaries(NAMES, SCALARS | st.dictionaries(NAMES, SCALARS, max_size=1))


@settings(max_examples=150)
@given(SCHEMAS, st.lists(ARGUMENTS, min_size=8, max_size=8))
def test_no_valid_argument_is_lost(schema, arguments):
    before = json.dumps(schema)
    valid = list(filter(jsonschema.Draft202012Validator(schema).is_valid, arguments))
    for provider, model in TARGETS:
        sent = adapted(schema, provider, model).parameters
        assert sent["type"] == "object" and isinstance(sent["properties"], dict)
        assert not {"anyOf", "oneOf", "allOf", "$ref"} & sent.keys()
        for each in valid:
            jsonschema.Draft202012Validator(sent).validate(each)
    assert json.dumps(schema) == before


@each_target
def test_a_union_of_types_becomes_one_object(provider, model):
    tool = adapted(Circle | Square, provider, model)
    assert list(tool.parameters["properties"]) == ["kind", "radius", "side"]
    assert tool.parameters["required"] == ["kind"] and "must also fit" in tool.description


@each_target
def test_a_plain_schema_is_sent_as_it_is(provider, model):
    schema = {"type": "object", "properties": {"city": {"type": "string", "minLength": 1}}}
    assert adapted(schema, provider, model) == Tool("f", "Does.", schema)
    assert adapted({}, provider, model).parameters == {"type": "object", "properties": {}}
    with pytest.raises(ConfigError, match="must be an object"):
        adapted({"type": "array"}, provider, model)


def test_older_drafts_are_respelt():
    old = {
        "pair": {"type": "array", "items": [{"type": "string"}], "additionalItems": False},
        "count": {"type": "number", "minimum": 0, "exclusiveMinimum": True, "nullable": True},
    }
    sent = adapted({"properties": old}, "anthropic", "m").parameters
    jsonschema.Draft202012Validator.check_schema(sent)
    assert sent["properties"]["count"] == {"type": ["number", "null"], "exclusiveMinimum": 0}


@dataclasses.dataclass
class Place:
    city: str


@dataclasses.dataclass
class Trip:
    to: Place
    days: int = 1


def test_ollama_gets_references_written_out():
    assert not any("$ref" in node for node in walk(adapted(Trip, "ollama", "m").parameters))


@pytest.mark.parametrize(("provider", "model"), TARGETS[:2])
def test_a_strict_tool_is_closed(provider, model):
    sent = adapted(Trip, provider, model, strict=True).parameters
    assert [node["additionalProperties"] for node in walk(sent) if "properties" in node] == [
        False
    ] * 2
    assert ("days" in sent["required"]) == (provider == "openai")
    with pytest.raises(ConfigError, match="leave strict= out"):
        adapted({"properties": {"any": {}}}, provider, model, strict=True)


def test_a_strict_tool_on_gemini_is_validated():
    request = Request(model="m", messages=(Message.user("Hi"),), tools=(Tool("f", strict=True),))
    config = encode(request, target_for("gemini", None, "m"))["toolConfig"]
    assert config == {"functionCallingConfig": {"mode": "VALIDATED"}}


def test_references_that_multiply_are_refused():
    both = [{n: {"$ref": f"#/$defs/{level + 1}"} for n in "ab"} for level in range(40)]
    definitions = {str(level): {"properties": fields} for level, fields in enumerate(both)}
    with pytest.raises(ConfigError, match="10,000 parts"):
        adapted({"properties": both[0], "$defs": definitions}, "ollama", "m")
