"""Builds and runs an agent of each framework, so that one table of scenarios serves them all."""

import asyncio
import os

from helpers import OFFLINE

os.environ |= OFFLINE

import agents
import openai
import pydantic_ai
import strands
from langchain.agents import create_agent
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from strands.models.openai import OpenAIModel

KEY, MODEL = "made-up-key", "gpt-4.1"


class Driver:
    def __repr__(self):
        return type(self).__name__

    def run(self, agent, how, prompt="Go."):
        """Return the answer. `how` is "sync", "async" or "streamed"."""
        if how == "sync":
            return self.sync(agent, prompt)
        return asyncio.run((self.whole if how == "async" else self.streamed)(agent, prompt))


class PydanticAi(Driver):
    def make(self, url, tools, **options):
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url + "/v1", api_key=KEY))
        return pydantic_ai.Agent(model, tools=tools, **options)

    def sync(self, agent, prompt):
        return agent.run_sync(prompt).output

    async def whole(self, agent, prompt):
        return (await agent.run(prompt)).output

    async def streamed(self, agent, prompt):
        async with agent.run_stream_events(prompt) as events:
            return [event async for event in events][-1].result.output


class OpenAiAgents(Driver):
    def make(self, url, tools, **options):
        client = openai.AsyncOpenAI(base_url=url + "/v1", api_key=KEY)
        tools = [
            agents.function_tool(each) if not hasattr(each, "name") else each for each in tools
        ]
        model = agents.OpenAIResponsesModel(MODEL, client)
        return agents.Agent(options.pop("name", "main"), model=model, tools=tools, **options)

    def sync(self, agent, prompt):
        return agents.Runner.run_sync(agent, prompt).final_output

    async def whole(self, agent, prompt):
        return (await agents.Runner.run(agent, prompt)).final_output

    async def streamed(self, agent, prompt):
        result = agents.Runner.run_streamed(agent, prompt)
        async for _ in result.stream_events():
            pass
        return result.final_output


class LangGraph(Driver):
    def make(self, url, tools, **options):
        # LangChain's own HTTP clients are shared by the process, and would outlive the event loop.
        model = ChatOpenAI(
            model=MODEL,
            base_url=url + "/v1",
            api_key=KEY,
            http_client=openai.DefaultHttpxClient(),
            http_async_client=openai.DefaultAsyncHttpxClient(),
        )
        tools = [
            t if hasattr(t, "name") else langchain_tool(t, description="A tool.") for t in tools
        ]
        return create_agent(model, tools, **options)

    def sync(self, agent, prompt):
        return agent.invoke({"messages": [prompt]})["messages"][-1].text

    async def whole(self, agent, prompt):
        return (await agent.ainvoke({"messages": [prompt]}))["messages"][-1].text

    async def streamed(self, agent, prompt):
        parts = agent.astream({"messages": [prompt]}, stream_mode=["messages", "values"])
        states = [value async for mode, value in parts if mode == "values"]
        return states[-1]["messages"][-1].text


class Strands(Driver):
    def make(self, url, tools, **options):
        model = OpenAIModel(client_args={"base_url": url + "/v1", "api_key": KEY}, model_id=MODEL)
        tools = [t if hasattr(t, "tool_name") else strands.tool(t) for t in tools]
        return strands.Agent(model=model, tools=tools, callback_handler=None, **options)

    def sync(self, agent, prompt):
        return str(agent(prompt)).strip()

    async def whole(self, agent, prompt):
        return str(await agent.invoke_async(prompt)).strip()

    async def streamed(self, agent, prompt):
        return str([event async for event in agent.stream_async(prompt)][-1]["result"]).strip()


DRIVERS = [PydanticAi(), OpenAiAgents(), LangGraph(), Strands()]
