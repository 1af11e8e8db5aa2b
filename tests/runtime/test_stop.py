"""Stopping a run: by `cancel`, by cancelling its task, by a fork and at exit."""

import asyncio
import subprocess
import sys
import threading

import pytest
from helpers import WAIT, run_python

from llmevents import Run, RunCancelled, ToolCall
from llmevents.testing import Fault, Reply, check_grammar

SLEEPER = [sys.executable, "-c", "import time; print('up', flush=True); time.sleep(60)"]
CALL = ToolCall("c1", "shell")


@pytest.fixture(autouse=True)
def _grammar_holds(event_recorder):
    yield
    if event_recorder.events:
        check_grammar(event_recorder.events)


def outcomes(recorder):
    return [event.outcome for event in recorder.events if hasattr(event, "outcome")]


def test_stop_kills_a_tools_process_and_nothing_later_is_sent(llm_server, bus, event_recorder):
    with Run(bus=bus) as run:
        run.on_tool_run_progress(lambda event: threading.Thread(target=run.cancel).start())
        with run.tool(CALL) as tool, subprocess.Popen(SLEEPER, stdout=subprocess.PIPE) as process:
            tool.on_cancel(process.kill)
            for line in process.stdout:
                tool.progress(line.decode())
        assert run.cancelled and tool.cancelled and process.returncode != 0
        assert llm_server.client().chat("Go on").stop_reason == "cancelled"
        with run.tool(CALL, catch=Exception):
            pytest.fail("a later tool ran")
    assert outcomes(event_recorder) == ["cancelled"] * 2 and not llm_server.requests
    assert "stopped" in tool.message.parts[0].text


def test_cancel_runs_no_handler_and_keeps_a_result(bus, event_recorder, caplog):
    calls = []
    with Run(bus=bus) as run, run.tool(CALL) as tool:
        tool.on_cancel(lambda: 1 / 0)
        tool.on_cancel(lambda: calls.append("before"))
        tool.result("Done")
        run.cancel()
        run.cancel()
        tool.on_cancel(lambda: calls.append("after"))
        assert event_recorder.types == ["run_start", "tool_run_start"]
    assert (calls, outcomes(event_recorder)) == (["before", "after"], ["ok", "cancelled"])
    assert "ZeroDivisionError" in caplog.text


def test_ctrl_c_calls_on_cancel_and_a_normal_end_does_not(bus):
    calls = []
    with pytest.raises(KeyboardInterrupt), Run(bus=bus) as run:
        with run.tool(CALL) as tool:
            tool.on_cancel(lambda: calls.append("finished"))
        with run.tool(CALL) as tool:
            tool.on_cancel(lambda: calls.append("interrupted"))
            raise KeyboardInterrupt
    assert calls == ["interrupted"]


def test_stop_reaches_a_sub_agents_stream(llm_server, bus, event_recorder):
    llm_server.add(Reply("Hello there", fault=Fault.stall()))
    with Run(bus=bus) as run, run.tool(CALL, catch=Exception), Run():
        run.on_text_delta(lambda event: run.cancel())
        assert llm_server.client().stream("Hi").run().stop_reason == "cancelled"
        run.tool(CALL)
        pytest.fail("the outer run's RunCancelled was not raised")
    assert outcomes(event_recorder) == ["cancelled"] * 3


def test_cancelling_a_sub_agent_leaves_its_parent_running(bus, event_recorder):
    with Run(bus=bus) as run, run.tool(CALL), Run() as inner:
        inner.cancel()
        inner.tool(CALL)
    assert outcomes(event_recorder) == ["cancelled", "ok", "ok"]


def test_another_runs_refusal_is_an_error(bus, event_recorder):
    with Run(bus=bus) as ended:
        ended.cancel()
    with pytest.raises(RunCancelled), Run(bus=bus):
        ended.tool(CALL)
    assert outcomes(event_recorder) == ["cancelled", "error"]


async def waiting_tool(run):
    async with run.tool(CALL) as tool:
        tool.progress("Waiting")
        await asyncio.sleep(WAIT)
    assert not asyncio.current_task().cancelling()
    return tool.message


def test_stop_interrupts_awaits_and_the_task_goes_on(bus, event_recorder):
    async def main():
        async with Run(bus=bus) as run:
            stop = threading.Thread(target=run.cancel)
            run.on_tool_run_progress(lambda event: event.index == 2 and stop.start())
            answers.extend(await asyncio.gather(*(waiting_tool(run) for _ in range(3))))
            async with asyncio.TaskGroup() as group:
                group.create_task(waiting_tool(run))

    answers = []
    asyncio.run(main())
    assert len(answers) == 3 and outcomes(event_recorder) == ["cancelled"] * 4


def test_cancelling_the_task_ends_its_tools_and_propagates(bus, event_recorder):
    async def turn():
        async with Run(bus=bus) as run:
            others.append(asyncio.create_task(waiting_tool(run)))
            await waiting_tool(run)

    async def main():
        task = asyncio.create_task(turn())
        bus.on_tool_run_progress(lambda event: event.index == 1 and task.cancel())
        with pytest.raises(asyncio.CancelledError):
            await task
        assert others[0].result().parts[0].is_error

    others = []
    asyncio.run(main())
    assert outcomes(event_recorder) == ["cancelled"] * 3


def test_an_abandoned_async_generator_does_not_cancel_its_reader(bus, event_recorder):
    async def lines(run):
        async with run.tool(CALL):
            yield "line"

    async def main():
        async with Run(bus=bus) as run:
            await anext(generator := lines(run))
        await asyncio.sleep(0)
        await generator.aclose()

    asyncio.run(main())
    assert outcomes(event_recorder) == ["unknown", "ok"]


PROGRAM = """
import os, sys, threading
from llmevents import Run, ToolCall

run = Run()
run.on_any(lambda event: print(event.type, getattr(event, "outcome", ""), flush=True))
call = ToolCall("c", "f")
"""


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        (
            """
def turn():
    with run, run.tool(call):
        inside.set()
        threading.Event().wait()
inside = threading.Event()
threading.Thread(target=turn, daemon=True).start()
inside.wait()
""",
            "cancelled",
        ),
        (
            """
with run, run.tool(call):
    if not os.fork():
        sys.exit()
    os.wait()
""",
            "ok",
        ),
    ],
    ids=["exit", "fork"],
)
def test_each_end_comes_once_in_a_real_process(code, outcome):
    printed = run_python("-c", PROGRAM + code).stdout.split()
    of_tool = "ok" if outcome == "ok" else "unknown"  # At exit, the tool is still at work.
    assert printed == ["run_start", "tool_run_start", "tool_run_end", of_tool, "run_end", outcome]


def test_a_tool_that_was_refused_interrupts_nothing_later(bus):
    async def main():
        async with Run(bus=bus) as run:
            tool = run.tool(CALL)
            run.cancel()
            async with tool:
                pytest.fail("it ran")
        await asyncio.sleep(0)
        return asyncio.current_task().cancelling()

    assert asyncio.run(main()) == 0


@pytest.mark.parametrize("turns", [None, 0, 1, 2])
@pytest.mark.parametrize("waits", [False, True])
def test_a_run_swallows_its_own_stop_but_never_its_tasks_cancel(turns, waits):
    async def use_tool(run):
        async with run.tool(ToolCall("c", "work")):
            await asyncio.Event().wait()

    def cancel_after(count):
        if count:
            asyncio.get_running_loop().call_soon(cancel_after, count - 1)
        else:
            tasks[0].cancel()

    async def turn():
        async with Run() as run, asyncio.TaskGroup() as group:
            asyncio.get_running_loop().call_soon(run.cancel)
            if turns is not None:
                asyncio.get_running_loop().call_soon(cancel_after, turns)
            group.create_task(use_tool(run))
            if waits:
                await asyncio.Event().wait()
        for _ in range(5):
            await asyncio.sleep(0)

    async def main():
        tasks.append(asyncio.create_task(turn()))
        await asyncio.wait(tasks)

    tasks = []
    asyncio.run(main())
    assert tasks[0].cancelled() if turns is not None else tasks[0].result() is None


def in_executor(function):
    return asyncio.get_running_loop().run_in_executor(None, function)


@pytest.mark.parametrize("on_a_thread", [asyncio.to_thread, in_executor])
def test_a_tool_whose_thread_goes_on_after_stop_ends_as_unknown(bus, event_recorder, on_a_thread):
    async def main():
        async with Run(bus=bus) as run, run.tool(ToolCall("c", "pay")):
            await on_a_thread(lambda: (run.cancel(), paid.wait(WAIT)))
        paid.set()

    paid = threading.Event()
    asyncio.run(main())
    assert outcomes(event_recorder) == ["unknown", "cancelled"]
