"""What is particular to Responses, Gemini, Ollama and Bedrock."""

import json

import pytest
from helpers import (
    DONE,
    POLICIES,
    chunk,
    closed_port_url,
    failure_of,
    feed,
    fragment,
    parse,
    reply_of,
    sse,
    verdict,
)
from hypothesis import given
from hypothesis import strategies as st
from scenarios import (
    ANSWER,
    OPEN_CALL,
    PATCH,
    SCENARIOS,
    STOP,
    completed,
    converse,
    gemini,
    partial,
)

from llmevents import Client, ConfigError, Policy, Usage
from llmevents.formats.gemini.partial_args import ArgumentWriter
from llmevents.testing import Reply
from llmevents.testing.writers.bedrock import frame


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, event_snapshot):
    format, body = SCENARIOS[name]
    events = parse(body, format)
    assert events == event_snapshot
    assert feed([body]) == events


@pytest.mark.parametrize(("limit", "reason"), [(5, "length"), (6, "stop"), (None, "stop")])
def test_responses_servers_that_call_a_cut_answer_completed(limit, reason, llm_server):
    llm_server.add(Reply("Hi", usage=Usage(output_tokens=5)))
    message = llm_server.client("openai").stream("Hi", max_tokens=limit).run()
    assert (message.stop_reason, message.raw_stop_reason) == (reason, "completed")


def test_an_incomplete_item_in_a_completed_response_is_not_whole():
    assert verdict(reply_of(completed(ANSWER | {"status": "incomplete"}), None)) == "other"


def test_a_built_in_call_that_is_marked_incomplete_is_not_runnable():
    message = reply_of(completed(PATCH | {"status": "incomplete"}), None)
    assert (message.stop_reason, message.tool_calls) == ("other", ())


@pytest.mark.parametrize("next_call", [b"", gemini({"functionCall": {"name": "g", "args": {}}})])
def test_a_gemini_call_that_was_to_continue_and_did_not_is_broken(next_call):
    message = reply_of(OPEN_CALL + next_call + STOP, "gemini")
    assert (verdict(message), message.parts[0].complete) == ("invalid_tool_call", False)


def test_a_whole_reply_has_one_delta_a_block():
    body = gemini({"text": "a"}, {"text": "b"}, finishReason="STOP").removeprefix(b"data: ")
    assert [e.delta for e in parse(body, "gemini") if e.type == "text_delta"] == ["ab"]


def leaves(value, path="$"):
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(member, f"{path}[{key!r}]")
    elif isinstance(value, str):
        yield {"jsonPath": path, "stringValue": value[:2], "willContinue": True}
        yield {"jsonPath": path, "stringValue": value[2:]}
    else:
        field = {bool: "boolValue", int: "numberValue"}.get(type(value), "nullValue")
        yield {"jsonPath": path, field: value}


keys = st.text("ab. ", min_size=1, max_size=2)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(keys, inner, min_size=1),
    max_leaves=8,
)


@given(st.dictionaries(keys, values, min_size=1), st.randoms())
def test_partial_args_give_the_value_even_when_members_interleave(arguments, rng):
    queues = [list(leaves({key: value})) for key, value in arguments.items()]
    in_order = [entry for queue in queues for entry in queue]
    mixed = [rng.choice([queue for queue in queues if queue]).pop(0) for _ in in_order]
    for entries in (in_order, mixed):
        writer = ArgumentWriter(200)
        text = "".join(map(writer.add, entries)) + writer.close()
        assert json.loads(text) == arguments
        if entries is in_order:
            assert text == json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))


@pytest.mark.parametrize("path", ["a", "$.a[999999]", "$[0]", None])
def test_a_bad_partial_args_path_is_malformed(path):
    assert (
        verdict(reply_of(OPEN_CALL + partial(path, numberValue=1) + STOP, "gemini")) == "malformed"
    )


def test_gemini_usage_adds_thoughts_and_survives_a_cut():
    counts = {"promptTokenCount": 9, "candidatesTokenCount": 2, "thoughtsTokenCount": 5}
    body = sse({"candidates": [{}], "usageMetadata": counts | {"cachedContentTokenCount": 4}})
    assert reply_of(body, "gemini").usage == Usage(
        input_tokens=9, output_tokens=7, total_tokens=16, cache_read_tokens=4, reasoning_tokens=5
    )


@pytest.mark.parametrize(("quota", "kind"), [("PerDay", "quota"), ("PerMinute", "rate_limit")])
def test_geminis_two_kinds_of_429(quota, kind, llm_server):
    details = [{"violations": [{"quotaId": f"Requests{quota}"}]}, {"retryDelay": "13s"}]
    body = {"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "details": details}}
    llm_server.add(Reply.capture(json.dumps(body).encode(), status=429))
    error = failure_of(llm_server.client("gemini", max_retries=0).stream("Hi")).error
    assert (error.kind, error.retry_after) == (kind, 13)


def test_bedrocks_error_type_comes_from_its_header(llm_server):
    headers = {
        "x-amzn-errortype": "ServiceQuotaExceededException:http://x",
        "x-amzn-requestid": "r",
    }
    llm_server.add(Reply.http_error(400, "Spent", headers=headers))
    error = failure_of(llm_server.client("bedrock").stream("Hi")).error
    assert (error.kind, error.code, error.request_id) == (
        "quota",
        "ServiceQuotaExceededException",
        "r",
    )


def test_any_flipped_bit_fails_a_bedrock_checksum():
    body = converse((None, {"text": "Hi"}))
    for position in range(1, len(body)):
        damaged = body[:position] + bytes([body[position] ^ 1]) + body[position + 1 :]
        assert "checksum" in feed([damaged], "bedrock")[-1].message.error.detail


@pytest.mark.parametrize("keep", [0, 20])
def test_bedrock_without_its_metadata(keep):
    body = frame("messageStart", {}) + frame("messageStop", {"stopReason": "end_turn"})
    body += frame("metadata", {})[:keep]
    verdicts = [verdict(reply_of(body, "bedrock", policy)) for policy in POLICIES.values()]
    assert verdicts == ["stop", "stop", "truncated"]


V = "?api-version=1"
DEPLOYMENT = "/openai/deployments/mine"
PLACE = "/v1/projects/p/locations/global"


@pytest.mark.parametrize(
    ("provider", "options", "path"),
    [
        ("gemini", {"model": "models/x-latest"}, "/v1beta/models/x-latest:generateContent"),
        ("gemini", {"suffix": "/v1alpha"}, "/v1alpha/models/fake-model:generateContent"),
        ("gemini", {"suffix": "/v1/gw"}, "/v1/gw/v1beta/models/fake-model:generateContent"),
        ("bedrock", {"model": "arn:a/b:0"}, "/model/arn%3Aa%2Fb%3A0/converse"),
        ("ollama", {"format": "openai-chat"}, "/v1/chat/completions"),
        ("ollama", {"format": "anthropic"}, "/v1/messages"),
        ("azure", {"format": "openai-responses"}, "/openai/v1/responses"),
        ("azure", {"format": "openai-responses", "suffix": V}, f"/openai/responses{V}"),
        ("azure", {"format": "anthropic"}, "/anthropic/v1/messages"),
        ("azure", {"format": "anthropic", "suffix": "/anthropic/"}, "/anthropic/v1/messages"),
        ("azure", {"suffix": f"/models{V}"}, f"/models/chat/completions{V}"),
        ("azure", {"suffix": DEPLOYMENT + V}, f"{DEPLOYMENT}/chat/completions{V}"),
        *[("azure", {"suffix": p}, p) for p in [f"{DEPLOYMENT}/chat/completions{V}"]],
        ("groq", {"suffix": "/v1/chat/completions"}, "/v1/chat/completions"),
        (
            "vertex",
            {"suffix": PLACE},
            f"{PLACE}/publishers/google/models/fake-model:generateContent",
        ),
        (
            "vertex-anthropic",
            {"suffix": PLACE, "model": "claude@1"},
            f"{PLACE}/publishers/anthropic/models/claude@1:rawPredict",
        ),
    ],
)
def test_paths(provider, options, path, llm_server):
    llm_server.add("Hi")
    given = {name: value for name, value in options.items() if name != "suffix"}
    llm_server.client(provider, base_url=llm_server.url + options.get("suffix", ""), **given).chat(
        "Hi"
    )
    assert llm_server.requests[0].path == path


@pytest.mark.parametrize("provider", ["vertex", "vertex-anthropic"])
def test_vertex_takes_its_project_and_token_from_the_environment(provider, llm_server, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "mine")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "us-east5")
    monkeypatch.setenv("CLOUDSDK_AUTH_ACCESS_TOKEN", "ya29.token")
    llm_server.add("Hi")
    assert Client(provider, model="m", base_url=llm_server.url).stream("Hi").run().text == "Hi"
    (request,) = llm_server.requests
    assert request.path.startswith("/v1/projects/mine/locations/us-east5/publishers/")
    assert request.headers["authorization"] == "Bearer ya29.token"


def test_ollama_host_may_lack_its_scheme(llm_server, monkeypatch):
    llm_server.add("Hi")
    for prefix in ("http://", "http://127.0.0.1"):
        monkeypatch.setenv("OLLAMA_HOST", llm_server.url.removeprefix(prefix))
        assert Client("ollama", model="m").chat("Hi").text == "Hi"


@pytest.fixture
def no_aws_files(monkeypatch, tmp_path):
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))


@pytest.mark.usefixtures("no_aws_files")
def test_sigv4_is_valid_for_the_request_that_arrives(llm_server, monkeypatch):
    from botocore import auth, awsrequest, credentials

    secrets = {
        "ACCESS_KEY_ID": "AKIDEXAMPLE",
        "SECRET_ACCESS_KEY": "s",
        "SESSION_TOKEN": "session-token",
    }
    for name, value in (secrets | {"REGION": "eu-west-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    llm_server.add(Reply.http_error(403, "expected session-token"))
    client = llm_server.client("bedrock", api_key=None, model="us.model:0")
    assert failure_of(client.stream("Hi")).error.detail == "expected ***"

    seen = llm_server.requests[0]
    scope, names, signature = seen.headers["authorization"].split(", ")
    assert scope.endswith("/eu-west-1/bedrock/aws4_request")
    headers = {name: seen.headers[name] for name in names.partition("=")[2].split(";")}
    body = json.dumps(seen.json, separators=(",", ":"))
    request = awsrequest.AWSRequest("POST", llm_server.url + seen.path, headers, body)
    request.context["timestamp"] = seen.headers["x-amz-date"]
    signer = auth.SigV4Auth(credentials.Credentials(*secrets.values()), "bedrock", "eu-west-1")
    expected = signer.signature(
        signer.string_to_sign(request, signer.canonical_request(request)), request
    )
    assert signature == f"Signature={expected}"


@pytest.mark.usefixtures("no_aws_files")
def test_bedrock_says_what_it_lacks(monkeypatch):
    with pytest.raises(ConfigError, match="set AWS_REGION"):
        Client("bedrock", base_url=closed_port_url())
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    with pytest.raises(ConfigError, match="set AWS_BEARER_TOKEN_BEDROCK"):
        Client("bedrock", base_url=closed_port_url())


@pytest.mark.parametrize("size", [1, 2, 5, 100])
@pytest.mark.parametrize("format", ["openai-chat", "anthropic", "ollama", "gemini"])
@pytest.mark.parametrize(
    ("said", "tags", "thinking", "text"),
    [
        ("\n<think>a </b</think>c<think>", True, "a </b", "c<think>"),
        ("<think>never closed</thi", True, "never closed</thi", ""),
        ("<thinker>", True, "", "<thinker>"),
        (" <th", True, "", " <th"),
        ("So <think>a</think>", True, "", "So <think>a</think>"),
        ("[T]a[/T]b", ("[T]", "[/T]"), "a", "b"),
        ("</think>b", True, "", "b"),
        ("a</think>b", ("", "</think>"), "a", "b"),
        ("<think>a</think>b", ("", "</think>"), "a", "b"),
        ("never closed", ("", "</think>"), "never closed", ""),
    ],
)
def test_think_tags(said, tags, thinking, text, format, size):
    body = Reply(said, delta_size=size).body(format)
    message = feed([body], format, Policy(think_tags=tags))[-1].message
    assert (message.thinking, message.text) == (thinking, text)


def test_think_tags_events(event_snapshot):
    body = b"".join(chunk(content=text) for text in ("<thi", "nk>Hm</", "think>", "Go"))
    assert (
        parse(body + fragment("{}", "f", "c") + DONE, policy=Policy(think_tags=True))
        == event_snapshot
    )
