"""The scripted coding turn that `llmevents tui --demo` plays. Its tools touch nothing."""

import time
from typing import TYPE_CHECKING

from llmevents import Client, Message, Run, Thinking, Tool, ToolCall, Usage
from llmevents.runtime.run import ToolRun

if TYPE_CHECKING:
    from llmevents.testing import RecordedRequest, Reply

QUESTION = "test_backoff fails on CI. Can you find out why, and fix it?"
TOOLS = [Tool(name) for name in ("read_file", "run", "edit_file", "ask_agent")]

_SOURCE = '''\
def delay(attempt, base=0.5, cap=30):
    """Return the seconds to wait before a retry."""
    return min(cap, base * 2 ^ attempt)'''
_FAILURE = """\
FAILED tests/test_retry.py::test_backoff
TypeError: unsupported operand type(s) for ^: 'float' and 'int'
1 failed, 23 passed in 0.41s"""
_ANSWER = '''\
## Fixed: `^` is not a power

In Python `^` is **exclusive or**, which a float does not support. See the \
[operator table](https://docs.python.org/3/library/operator.html).

```python
def delay(attempt, base=0.5, cap=30):
    """Return the seconds to wait before a retry."""
    return min(cap, base * 2**attempt)  # 0.5, 1, 2, 4, ...
```

| Attempt | Before | Now |
|---|---|--:|
| 1 | `TypeError` | 1 s |
| 6 | `TypeError` | 30 s, the cap |

### Next

1. All 24 tests pass, but I have *not* pushed the change.
2. Consider adding jitter:
   - clients that fail together now retry together

> Only `Client.send` calls `delay`, so nothing else changes.'''
_TASK = "Which functions call delay()?"
_STEPS: list[list[str | Thinking | ToolCall]] = [
    [
        Thinking(
            "The failure is probably in the delay calculation. I will read it and run the tests."
        ),
        "Let me look at the code and reproduce the failure.",
        ToolCall("call_1", "read_file", {"path": "src/retry.py"}),
        ToolCall("call_2", "run", {"command": "pytest -v tests/test_retry.py"}),
    ],
    [
        "The exponent uses the wrong operator. I will check who depends on it, then fix it.",
        ToolCall("call_3", "ask_agent", {"task": _TASK}),
        ToolCall("call_4", "edit_file", {"path": "src/retry.py", "old": "2 ^ ", "new": "2**"}),
        ToolCall("call_5", "run", {"command": "pytest -q"}),
        ToolCall("call_6", "run", {"command": "git push origin main"}),
    ],
    [_ANSWER],
]
_AGENT_STEPS: list[list[str | Thinking | ToolCall]] = [
    [ToolCall("call_7", "run", {"command": "grep -rn 'delay(' src"})],
    ["Only `Client.send` calls it."],
]


class CodingTurn:
    """Plays both the model and the tools. `pace` is the seconds between the model's frames."""

    def __init__(self, pace: float) -> None:
        self._pace = pace

    def reply(self, request: "RecordedRequest") -> "Reply":
        """Return the next step, judged by the tool results since the last prompt."""
        from llmevents.testing import Reply  # Every command imports this module, and few need this.

        step = 0
        for message in reversed(request.json["messages"][::2]):
            last = message["content"][-1]
            if not (isinstance(last, dict) and "tool_use_id" in last):
                break
            step += 1
        steps = _AGENT_STEPS if _TASK in str(request.json["messages"][0]) else _STEPS
        usage = Usage(input_tokens=410 + 655 * step, output_tokens=96 + 58 * step)
        return Reply(*steps[step], usage=usage, delta_size=8, pace=self._pace)

    def play(self, client: Client, run: Run, history: list[Message]) -> None:
        """Take the turn. Its tools run one at a time, so that it is the same each time."""
        while True:
            history.append(reply := client.stream(history, tools=TOOLS).run())
            if not reply.tool_calls:
                return
            for call in reply.tool_calls:
                with run.tool(call) as tool:
                    self._use_tool(client, call, tool)
                history.append(tool.message)

    def _use_tool(self, client: Client, call: ToolCall, tool: ToolRun) -> None:
        time.sleep(5 * self._pace)
        match call.id:
            case "call_1":
                tool.result(_SOURCE)
            case "call_2":
                for number in range(24):
                    if tool.cancelled:
                        return
                    name, mark = (
                        ("backoff", "FAILED") if number == 23 else (f"retry[{number}]", "PASSED")
                    )
                    tool.progress(f"tests/test_retry.py::test_{name} {mark}\n")
                    time.sleep(2 * self._pace)
                tool.fail(_FAILURE)
            case "call_3":
                self._ask_agent(client, tool)
            case "call_4":
                tool.result("Replaced 1 occurrence.")
            case "call_5":
                tool.result("24 passed in 0.39s")
            case "call_6":
                tool.deny("Pushing is not allowed in this session.")
            case _:
                tool.result("src/client.py:88:    time.sleep(delay(attempt))")

    def _ask_agent(self, client: Client, tool: ToolRun) -> None:
        history = [Message.user(_TASK)]
        with Run("searcher") as run:
            self.play(client, run, history)
        if not tool.cancelled:
            tool.result("1 caller found.")
