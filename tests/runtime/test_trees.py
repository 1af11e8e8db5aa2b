"""Any tree of runs, tools and streams keeps the grammar and a valid history, however it stops."""

import asyncio
import contextlib
import itertools
import random
import threading

import pytest
from acceptance import CHECKS
from helpers import DROPPED_IN_FINALIZERS, PROVIDER_OF, body_for, raising_at, stride

from llmevents import Bus, Message, Run, RunCancelled, StreamError, ToolCall
from llmevents.runtime.blocks import family_lock
from llmevents.testing import Fault, Reply, check_grammar

pytestmark = DROPPED_IN_FINALIZERS


class InjectedError(Exception):
    pass


STOPS = (InjectedError, KeyboardInterrupt, RunCancelled, StreamError, asyncio.CancelledError)


def plan(rng, depth=0):
    """A run's steps. Each is a reply, how its tools overlap, and what each of them does."""
    steps = []
    for _ in range(rng.randint(1, 2)):
        calls = [ToolCall(f"c{rng.getrandbits(40)}", "f", {}) for _ in range(rng.randint(0, 3))]
        reply = Reply("Some text", *calls, fault=Fault.error() if rng.random() < 0.1 else None)
        actions = ["result", "deny", "raise", "nothing", "background", "undriven"]
        tools = [
            plan(rng, depth + 1) if depth < 2 and rng.random() < 0.3 else rng.choice(actions)
            for _ in calls
        ]
        steps.append((reply, rng.choice(["serial", "joined", "left"]), tools))
    return steps


class Application:
    """Runs a plan, and has `stop` happen at the `at`th of its own steps and of its events."""

    def __init__(self, stop, at):
        self.stop, self.at, self.points = stop, at, itertools.count()
        self.bus, self.events, self.histories, self.runs, self.workers = Bus(), [], [], [], []
        self.bus.subscribe(self.events.append)
        self.bus.subscribe(lambda event: self.point(), critical=True)
        self.task = None

    def point(self):
        if next(self.points) != self.at:
            return
        if self.stop == "cancel":
            self.runs[self.at % len(self.runs)].cancel()
        elif self.stop == "task":
            self.task.get_loop().call_soon_threadsafe(self.task.cancel)
        else:
            raise self.stop

    def new_run(self):
        self.runs.append(Run(bus=self.bus))
        self.histories.append([Message.user("Go")])
        return self.runs[-1], self.histories[-1]

    def act(self, tool, action):
        tool.progress("Working")
        self.point()
        if action == "raise":
            raise OSError("broken")
        if action in ("result", "deny"):
            getattr(tool, action)("Because")
        elif action in ("background", "undriven"):
            stream = Reply("In a tool").stream()
            if action == "background":
                stream.start()

    def turn(self, steps):
        run, history = self.new_run()
        with run:
            for reply, overlap, actions in steps:
                history.append(reply.stream().run())
                self.point()
                for job in zip(history[-1].tool_calls, actions, strict=False):
                    if overlap == "serial":
                        self.tool(run, history, *job)
                        continue
                    thread = threading.Thread(target=self.quietly, args=(run, history, *job))
                    self.workers.append(thread)
                    thread.start()
                    if overlap == "joined":
                        thread.join()

    def quietly(self, *job):
        with contextlib.suppress(*STOPS):
            self.tool(*job)

    def tool(self, run, history, call, action):
        with run.tool(call, catch=OSError) as tool:
            self.turn(action) if isinstance(action, list) else self.act(tool, action)
        history.append(tool.message)

    async def aturn(self, steps):
        run, history = self.new_run()
        async with run:
            for reply, overlap, actions in steps:
                history.append(await reply.stream())
                self.point()
                jobs = zip(history[-1].tool_calls, actions, strict=False)
                tasks = [asyncio.create_task(self.atool(run, history, *job)) for job in jobs]
                self.workers += tasks
                await (asyncio.sleep(0) if overlap == "left" else asyncio.gather(*tasks))

    async def atool(self, run, history, call, action):
        async with run.tool(call, catch=OSError) as tool:
            await asyncio.sleep(0)
            await self.aturn(action) if isinstance(action, list) else self.act(tool, action)
        history.append(tool.message)

    async def main(self, steps):
        self.task = asyncio.create_task(self.aturn(steps))
        await asyncio.gather(self.task, return_exceptions=True)
        await asyncio.gather(*self.workers, return_exceptions=True)

    def play(self, steps, on_tasks):
        if on_tasks:
            with contextlib.closing(asyncio.new_event_loop()) as loop:
                main = loop.create_task(self.main(steps))
                while not main.done():  # Each task that `KeyboardInterrupt` leaves stops the loop.
                    with contextlib.suppress(KeyboardInterrupt):
                        loop.run_until_complete(main)
            return self
        with contextlib.suppress(*STOPS):
            self.turn(steps)
        for thread in self.workers:
            thread.join()
        return self


@pytest.mark.parametrize(
    ("on_tasks", "stop"),
    [
        *itertools.product([False, True], ["cancel", InjectedError, KeyboardInterrupt]),
        (True, "task"),
    ],
)
def test_any_tree_with_a_stop_at_any_point(on_tasks, stop, caplog):
    outcomes, step = set(), stride(5)
    for seed in range(0, 60, step):
        rng = random.Random(seed)
        steps = plan(rng)
        points = next(Application(stop, -1).play(steps, on_tasks).points)
        played = Application(stop, rng.randrange(points)).play(steps, on_tasks)
        check_grammar(played.events)
        assert played.events[-1].stream_id == played.runs[0].id, seed
        outcomes |= {event.outcome for event in played.events if event.type == "tool_run_end"}
        for format, check in CHECKS.items():
            provider = PROVIDER_OF[format]
            check(body_for(rng.choice(played.histories), provider), provider)
    # Whether a tool on a thread is caught by the stop depends on how the threads are scheduled.
    expected = {"ok", "error", "denied", *["cancelled"] * on_tasks}
    # An interrupt ends a run at once if it lands while that run waits for a tool to stop.
    possible = {*expected, "cancelled", *["unknown"] * (stop in ("task", KeyboardInterrupt))}
    assert expected <= outcomes <= possible and "still running" not in caplog.text


@pytest.mark.parametrize("lines", [False, True])
def test_ctrl_c_between_any_two_instructions(lines):
    """Only the outermost block is spared: Python can interrupt `__exit__` before it begins."""
    call = ToolCall("c", "f")
    for number in itertools.count(0, stride(13)):
        events, outer = [], Run()
        outer.subscribe(events.append)
        interrupting = raising_at(number, KeyboardInterrupt, lines=lines)
        with outer, contextlib.suppress(KeyboardInterrupt), interrupting as raised:  # noqa: SIM117
            with Run() as run, run.tool(call) as tool:
                run.emit("approved")
                tool.progress("output")
                Reply("Never driven").stream()
                tool.result("Done")
        check_grammar(events)
        assert Run()._scope.above is None and not family_lock._is_owned(), number
        if not raised:
            break
    assert number > 300
