"""A coding agent's process, and the connection to it."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from llmevents.agents.program import ErrorOutput
from llmevents.helpers import Json

_MAX_LINE = 50 * 2**20
_EXIT_TIMEOUT = 1.0


@attrs.frozen
class Permission:
    """A `session/request_permission`. Its `answer` is an option's id, or `None` for cancelled."""

    tool_call: Json
    options: list[Json]
    answer: asyncio.Future[str | None]


class Process:
    """Starts the agent, and gives `listener` its updates and requests in the order of their coming.

    Attributes:
        listener: It takes a `Permission`, or a message's JSON. The package handles each
            notification in a task of its own and drops one that it does not know, so the JSON is
            taken from its hook for observers.
    """

    def __init__(self) -> None:
        self.errors = ErrorOutput()
        self.listener: Callable[[Json | Permission], object] | None = None
        self.connection: Any = None
        self._process: asyncio.subprocess.Process | None = None
        self._keeper: asyncio.Task[None] | None = None

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.returncode is None

    @property
    def status(self) -> int | None:
        return self._process.returncode if self._process else None

    async def start(self, words: list[str], cwd: str, env: Mapping[str, str]) -> None:
        import acp

        pipe = asyncio.subprocess.PIPE
        # In a process group of its own, it can be ended together with the commands that it runs.
        self._process = process = await asyncio.create_subprocess_exec(
            *words,
            cwd=cwd,
            env=env,
            stdin=pipe,
            stdout=pipe,
            stderr=self.errors.file,
            limit=_MAX_LINE,
            start_new_session=True,
        )
        client: Any = self
        self.connection = acp.connect_to_agent(
            client, process.stdin, process.stdout, observers=[self._observe]
        )
        self._keeper = asyncio.ensure_future(self._keep(process))

    async def end(self) -> None:
        if keeper := self._keeper:
            # One that has closed its pipes is about to exit, and its own status says more.
            for number in (0, signal.SIGTERM, signal.SIGKILL):
                self._signal(number)
                await asyncio.wait(
                    [keeper], timeout=_EXIT_TIMEOUT if number else _EXIT_TIMEOUT / 10
                )

    async def _keep(self, process: asyncio.subprocess.Process) -> None:
        """Wait for the exit, or cause it if the loop closes."""
        try:
            # `wait` would also wait for any child of the agent that has its pipes.
            while process.returncode is None:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT / 4)
        finally:
            self._signal(signal.SIGTERM)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT)
            self._signal(signal.SIGKILL)
            with contextlib.suppress(Exception):
                await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT)
                await self.connection.close()
            self._keeper = None

    def _signal(self, number: int) -> None:
        if self._process and self._keeper:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, number)

    def _observe(self, event: Any) -> None:
        if event.direction == "incoming" and self.listener:
            self.listener(event.message)

    # The package calls these two. It refuses every other request, such as for a file or a terminal.

    async def session_update(self, **details: Any) -> None:
        pass

    async def request_permission(self, tool_call: Any, options: list[Any], **details: Any) -> Json:
        def plain(model: Any) -> Json:
            return dict(model.model_dump(mode="json", by_alias=True, exclude_none=True))

        chosen = None
        if self.listener:
            asked = Permission(
                plain(tool_call),
                list(map(plain, options)),
                asyncio.get_running_loop().create_future(),
            )
            self.listener(asked)
            chosen = await asked.answer
        return {
            "outcome": {"outcome": "selected", "optionId": chosen}
            if chosen
            else {"outcome": "cancelled"}
        }
