"""The tap on the real `openai` SDK and a real llama.cpp server."""

import openai
import pytest
from test_llama_cpp import CAPITAL, NO_THINKING

from llmevents.proxy import Proxy
from llmevents.tap import Tap
from llmevents.testing import check_grammar

pytestmark = pytest.mark.live


def test_the_bus_hears_what_the_application_gets(llama_url, bus, event_recorder):
    with openai.OpenAI(base_url=f"{llama_url}/v1", api_key="made-up") as client, Tap(bus):
        *chunks, last = client.chat.completions.create(
            model="smol",
            messages=[{"role": "user", "content": CAPITAL}],
            max_tokens=24,
            stream=True,
            stream_options={"include_usage": True},
            **NO_THINKING,
        )
    check_grammar(event_recorder.events)
    start, message = event_recorder.events[0], event_recorder.events[-1].message
    assert (start.model, start.request.messages[0].text) == ("smol", CAPITAL)
    assert message.text == "".join(chunk.choices[0].delta.content or "" for chunk in chunks) != ""
    assert message.stop_reason == chunks[-1].choices[0].finish_reason
    assert message.usage.output_tokens == last.usage.completion_tokens


def test_the_proxy_in_front_of_it(llama_url, bus, event_recorder):
    ask = {"model": "smol", "messages": [{"role": "user", "content": CAPITAL}], **NO_THINKING}
    with (
        Proxy(llama_url, bus) as proxy,
        openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="made-up") as client,
    ):
        chunks = list(client.chat.completions.create(**ask, max_tokens=24, stream=True))
    check_grammar(event_recorder.events)
    message = event_recorder.events[-1].message
    assert message.text == "".join(each.delta.content or "" for c in chunks for each in c.choices)
    assert message.text and message.stop_reason in ("stop", "length")
