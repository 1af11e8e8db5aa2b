"""`AcpAgent`: the agent's life, its session, and the start and end of each turn."""

import asyncio
import base64
import os
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import quote

from llmevents import ConfigError, File, Image, Message, Run, Text, ToolCall, ToolResult
from llmevents.agents.acp.process import Process
from llmevents.agents.acp.turn import AcpTurn
from llmevents.agents.program import AgentError, Command, masker_of, words_of
from llmevents.helpers import Json, check_seconds, dumps, encoding_of, needs
from llmevents.subscribers.wording import result_text
from llmevents.system.aio import first_of, threadsafe
from llmevents.system.loop_thread import LoopThread

_STOP_TIMEOUT = 2.0


class AcpAgent:
    """A coding agent, as the first argument of one `Chat`. It starts with the first turn.

    It is given no access to files or terminals through us. It has its own, as any program has.

    Args:
        command: The command that starts the agent in its ACP mode.
        cwd: The folder that it works in. By default, the current one.
        env: Its whole environment. By default, this process's, without the audit log's key.
        timeout: The seconds that it may take to start.
        idle_timeout: The seconds for which it may be silent in a turn, unless a tool is open.
    """

    def __init__(
        self,
        command: Command,
        *,
        cwd: str | os.PathLike[str] = ".",
        env: Mapping[str, str] | None = None,
        timeout: float = 60,
        idle_timeout: float = 300,
    ) -> None:
        with needs("agent-client-protocol", "AcpAgent"):
            import acp  # noqa: F401
        self._words, self._cwd = words_of(command), os.path.abspath(cwd)
        if not os.path.isdir(self._cwd):
            raise ConfigError(f"cwd is not a folder: {self._cwd}")
        self._env = (
            {k: v for k, v in os.environ.items() if k != "LLMEVENTS_AUDIT_KEY"}
            if env is None
            else dict(env)
        )
        self._masker = masker_of(self._env)
        self._timeout = check_seconds("timeout", timeout)
        self._idle_timeout = check_seconds("idle_timeout", idle_timeout)
        self._name = Path(self._words[0]).name
        self._loop, self._process = LoopThread("llmevents-acp"), Process()
        self._takes: Any = None
        self._session = ""
        self._heard: list[Message] = []  # This is the history up to the session's latest prompt.
        self._cost = Decimal(0)  # The protocol gives the session's total.
        self._is_busy = False

    def __repr__(self) -> str:
        return f"<AcpAgent {self._name}>"

    @property
    def model(self) -> str:
        """The agent's name, which stands for the model on its events."""
        return self._name

    async def __call__(self, run: Run, history: list[Message]) -> None:
        """Take the turn whose prompt is the last of `history`."""
        await self._loop.run(self._take_turn(run, history))

    def close(self) -> None:
        """End the agent's process, and those that it has started."""
        self._loop.close()

    async def _take_turn(self, run: Run, history: list[Message]) -> None:
        if self._is_busy:
            raise ConfigError("an AcpAgent takes one turn at a time: give each chat its own")
        self._is_busy, stopped = True, asyncio.Event()
        run.on_cancel(threadsafe(asyncio.get_running_loop(), stopped.set))
        try:
            if ready := await first_of(self._prepare(history), stopped):
                await self._prompt(run, history, ready.result(), stopped)
            else:
                await self._process.end()
        finally:
            self._is_busy = False

    async def _prepare(self, history: list[Message]) -> list[Json]:
        """Have a session ready, and return the prompt for it."""
        known, rest = history[: len(self._heard)], history[len(self._heard) : -1]
        # The protocol cannot rewind. Any other history needs a new session, which is told of it.
        goes_on = self._process.is_alive and bool(self._heard) and known == self._heard
        goes_on = goes_on and len(history) > len(known) and all(m.role != "user" for m in rest)
        try:
            async with asyncio.timeout(self._timeout):
                if not self._process.is_alive:
                    await self._start()
                if not goes_on:
                    session = await self._process.connection.new_session(
                        cwd=self._cwd, mcp_servers=[]
                    )
                    self._session, self._heard, self._cost = session.session_id, [], Decimal(0)
        except Exception as error:
            await self._process.end()
            raise self._error("could not be started", error, self._timeout) from None
        recap = (
            [] if goes_on or len(history) == 1 else [{"type": "text", "text": _recap(history[:-1])}]
        )
        return [*recap, *map(self._block, history[-1].parts)]

    async def _start(self) -> None:
        from acp.schema import ClientCapabilities

        self._process = Process()
        await self._process.start(self._words, self._cwd, self._env)
        hello = await self._process.connection.initialize(
            protocol_version=1, client_capabilities=ClientCapabilities()
        )
        if hello.protocol_version != 1:
            raise ValueError(f"it speaks version {hello.protocol_version} of the protocol, not 1")
        self._name = hello.agent_info.name if hello.agent_info else self._name
        self._takes = hello.agent_capabilities and hello.agent_capabilities.prompt_capabilities

    async def _prompt(
        self, run: Run, history: list[Message], blocks: list[Json], stopped: asyncio.Event
    ) -> None:
        process, turn = self._process, AcpTurn(run, self._name, self._session, self._cost)
        if not await turn.begin(history):
            return
        process.listener, self._heard = turn.inbox.put_nowait, history
        asking = asyncio.ensure_future(
            process.connection.prompt(session_id=self._session, prompt=blocks)
        )
        asking.add_done_callback(lambda _: turn.inbox.put_nowait(None))
        following = asyncio.ensure_future(turn.follow(self._idle_timeout))
        failure = None
        try:
            if not await first_of(asyncio.shield(following), stopped):
                await asyncio.wait_for(
                    process.connection.cancel(session_id=self._session), _STOP_TIMEOUT
                )
                await asyncio.wait_for(following, _STOP_TIMEOUT)
            following.result()
            turn.stop_reason = asking.result().stop_reason
        except Exception as error:
            if not asking.done() or isinstance(error, ConnectionError):
                await process.end()  # It cannot be left at work where nobody sees it.
            failure = self._error("did not finish its turn", error, self._idle_timeout)
        finally:
            process.listener, self._cost = None, turn.session_cost
            asking.cancel()
            following.cancel()
            await turn.end(failure)
        if failure and not run.cancelled:
            raise failure

    def _error(self, what: str, error: Exception, timeout: float) -> AgentError:
        cause = f"{error} {dumps(data)}" if (data := getattr(error, "data", None)) else str(error)
        if isinstance(error, TimeoutError):
            cause = f"it was silent for {timeout:g} s"
        elif isinstance(error, ConnectionError):
            cause = f"it has exited with the status {self._process.status}"
        said = "" if self._process.is_alive else self._process.errors.quote(self._masker)
        return AgentError(f"the agent {self._name} {what}: {self._masker.text(cause)}{said}")

    def _block(self, part: Any) -> Json:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        if isinstance(part, Image | File) and part.url:
            return {
                "type": "resource_link",
                "uri": part.url,
                "name": getattr(part, "name", None) or part.url,
            }
        data = base64.b64encode(getattr(part, "data", None) or b"").decode()
        if data and isinstance(part, Image) and getattr(self._takes, "image", False):
            return {"type": "image", "data": data, "mimeType": part.media_type}
        if isinstance(part, File) and part.data and (part.media_type or "").startswith("text/"):
            try:
                text = part.data.decode(encoding_of(part.data))
            except UnicodeError:
                raise ConfigError(f"the file {part.name or ''} is not UTF-8 or UTF-16") from None
            return {"type": "text", "text": f"The file {part.name or ''}:\n{text}"}
        if data and isinstance(part, File) and getattr(self._takes, "embedded_context", False):
            uri = f"attachment:{quote(part.name or 'file')}"
            return {
                "type": "resource",
                "resource": {"uri": uri, "blob": data, "mimeType": part.media_type},
            }
        raise ConfigError(f"the agent {self._name} cannot take this {part.type} in a prompt")


def _recap(earlier: list[Message]) -> str:
    lines = ["This continues a conversation. Here it is so far, and then the user's new message."]
    for message in earlier:
        for part in message.parts:
            if isinstance(part, Text):
                lines.append(f"{message.role}: {part.text}")
            elif isinstance(part, ToolCall):
                lines.append(f"call: {part.name} {dumps(part.arguments)}")
            elif isinstance(part, ToolResult):
                lines.append(f"result: {result_text(part)}")
    return "\n\n".join(lines)
