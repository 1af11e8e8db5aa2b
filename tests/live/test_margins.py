"""The answers that the live tests depend on must not hang on a processor's rounding."""

import attrs
import pytest
import requests
from test_llama_cpp import WEATHER

pytestmark = pytest.mark.live

TOOLS = [
    {"type": "function", "function": attrs.asdict(tool, filter=lambda _, value: value is not None)}
    for tool in WEATHER["tools"]
]
LEAST_LEAD = 2.5  # In log probability: each token is twelve times as likely as the runner-up.
PARIS = [{"role": "user", "content": "Weather in Paris?"}]
CALL = {"type": "function", "function": {"name": "get_weather", "arguments": {"city": "Paris"}}}
ANSWERED = [
    *PARIS,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Sunny, 21 C"},
]


def smallest_lead(tokens):
    assert len(tokens) > 5
    return min(t["top_logprobs"][0]["logprob"] - t["top_logprobs"][1]["logprob"] for t in tokens)


def post(url, **body):
    return requests.post(url, json=body, timeout=300).json()


@pytest.mark.parametrize("messages", [PARIS, ANSWERED], ids=["call", "answer"])
def test_ollama(messages, ollama_url):
    body = {"model": "smol", "think": True, "stream": False, "logprobs": True, "top_logprobs": 2}
    body["options"] = {"temperature": 0, "num_predict": 64}
    reply = post(f"{ollama_url}/api/chat", messages=messages, tools=TOOLS, **body)
    assert smallest_lead(reply["logprobs"]) > LEAST_LEAD


@pytest.mark.parametrize(
    ("messages", "settings"),
    [
        (PARIS, {}),
        (PARIS, {"broken": True}),
        (PARIS, {"enable_thinking": False}),
        ([{"role": "user", "content": "Weather in Paris and London?"}], {"enable_thinking": False}),
        (ANSWERED, {}),
    ],
)
def test_llama_cpp(messages, settings, llama_url):
    body = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": settings}
    prompt = post(f"{llama_url}/apply-template", **body)["prompt"]
    reply = post(f"{llama_url}/completion", prompt=prompt, temperature=0, n_predict=100, n_probs=2)
    assert smallest_lead(reply["completion_probabilities"]) > LEAST_LEAD
