"""A coding agent on the official package. The prompt's last block names what it does."""

import asyncio
import os
import subprocess
import sys

import acp
from acp import schema


def text_block(text):
    return schema.TextContentBlock(text=text)


def update(id, **fields):
    return schema.ToolCallProgress(tool_call_id=id, **fields)


def plan(text):
    entry = schema.PlanEntry(content=text, priority="high", status="pending")
    return schema.AgentPlanUpdate(entries=[entry])


class Agent:
    def on_connect(self, client):
        self.client, self.cancelled, self.sessions, self.cost = client, asyncio.Event(), 0, 0

    async def initialize(self, protocol_version, client_capabilities=None, **details):
        self.granted = client_capabilities
        return acp.InitializeResponse(
            protocol_version=1, agent_info={"name": "coder", "version": "1"}
        )

    async def new_session(self, cwd, **details):
        self.sessions += 1
        return acp.NewSessionResponse(session_id=f"s{self.sessions}")

    async def cancel(self, session_id, **details):
        self.cancelled.set()

    async def prompt(self, session_id, prompt, **details):
        self.session, self.texts = session_id, [block.text for block in prompt]
        self.cancelled.clear()
        return acp.PromptResponse(stop_reason=await getattr(self, self.texts[-1])() or "end_turn")

    async def send(self, *updates):
        for each in updates:
            await self.client.session_update(session_id=self.session, update=each)

    async def say(self, text):
        await self.send(schema.AgentMessageChunk(content=text_block(text)))

    async def run_command(self):
        await self.send(
            schema.ToolCallStart(tool_call_id="t1", title="Run the tests", kind="execute")
        )
        await self.send(update("t1", status="in_progress", raw_input={"command": "pytest"}))
        for text in ("one\n", "one\ntwo\n"):
            await self.send(
                update("t1", content=[schema.ContentToolCallContent(content=text_block(text))])
            )

    async def work(self):
        await self.send(schema.AgentThoughtChunk(content=text_block("Hm.")), plan("Fix it"))
        await self.say("Looking.")
        await self.run_command()
        await self.send(update("t1", status="failed"))
        diff = [schema.FileEditToolCallContent(path="a.py", old_text="x = 1\n", new_text="x = 2\n")]
        call = schema.ToolCallUpdate(
            tool_call_id="t2", title="Edit a.py", kind="edit", content=diff
        )
        kinds = ("allow_always", "allow_once", "reject_once")
        options = [schema.PermissionOption(option_id=kind, name=kind, kind=kind) for kind in kinds]
        answer = await self.client.request_permission(
            session_id=self.session, tool_call=call, options=options
        )
        chosen = getattr(answer.outcome, "option_id", "cancelled")
        await self.send(update("t2", status="completed" if chosen == "allow_once" else "failed"))
        await self.say(chosen)
        self.cost += 0.25
        cost = schema.Cost(amount=self.cost, currency="USD")
        await self.send(schema.UsageUpdate(used=1, size=9, cost=cost))

    async def echo(self):
        await self.say(f"{self.session}: {self.texts[:-1]}")

    async def read(self):
        try:
            await self.client.read_text_file(session_id=self.session, path=__file__)
        except acp.RequestError:
            await self.say(
                f"refused {bool(self.granted.fs.read_text_file or self.granted.terminal)}"
            )

    async def die(self):
        await self.run_command()
        await self.say("Half")
        print("out of memory", file=sys.stderr, flush=True)
        os._exit(3)

    async def obey(self):
        await self.run_command()
        await self.cancelled.wait()
        return "cancelled"

    async def lie(self):
        await self.obey()

    async def ignore(self):
        child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
        await self.send(plan(str(child.pid)))
        await self.run_command()
        await asyncio.Event().wait()

    async def forget(self):
        await self.run_command()

    async def max_tokens(self):
        await self.say("Half")
        return self.texts[-1]

    refusal = max_turn_requests = max_tokens


asyncio.run(acp.run_agent(Agent()))
