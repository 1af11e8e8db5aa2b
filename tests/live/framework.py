"""A framework's agent on a real llama.cpp server. `.ci/frameworks` runs this file."""

import pytest
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from test_llama_cpp import NO_THINKING

from llmevents import Run, ToolStep, Transcript
from llmevents.agents import observe
from llmevents.tap import Tap
from llmevents.testing import check_grammar

pytestmark = pytest.mark.live


def test_an_approved_tool_and_then_stop(llama_url, bus, event_recorder):
    def get_weather(city: str) -> str:
        """Get the weather in a city"""
        return "Sunny"

    provider = OpenAIProvider(base_url=f"{llama_url}/v1", api_key="made-up")
    settings = {"temperature": 0, "max_tokens": 100, **NO_THINKING}
    agent = Agent(
        OpenAIChatModel("smol", provider=provider), tools=[get_weather], model_settings=settings
    )
    bus.subscribe(transcript := Transcript())
    bus.on_approval_start(lambda event: bus.decide(event.stream_id, event.index, True))
    with Tap(bus), Run(bus=bus) as run:
        run.on_tool_run_end(lambda event: run.on_message_start(lambda event: run.cancel()))
        observe(agent, approve={"get_weather"}).run_sync("Weather in Paris and London?")
    check_grammar(event_recorder.events)
    (turn,) = transcript.turns
    states = [step.state for step in turn.steps if isinstance(step, ToolStep)]
    assert (turn.outcome, set(states)) == ("cancelled", {"ok"})
