"""A tool run's wait for a decision.

Any thread may decide, and that only notes the decision and wakes the tool. The tool's own thread or
task then publishes `approval_end`. So it learns of a critical subscriber's failure before it runs.
"""

import math
from collections.abc import Callable, Generator
from time import monotonic
from typing import Any, NoReturn

import attrs

from llmevents.system.threads import Latch
from llmevents.values.events import Decision

TIMED_OUT = "No decision was made in time."


@attrs.frozen
class Answer:
    decision: Decision
    by: str | None = None
    reason: str | None = None


class Question:
    """Takes the first answer that it is given in time."""

    def __init__(self, timeout: float | None) -> None:
        self.answered = Latch()
        self._deadline = math.inf if timeout is None else monotonic() + timeout
        self._answers: list[Answer] = []  # Appending takes no lock, so a signal handler may do it.

    @property
    def time_left(self) -> float | None:
        return None if self._deadline == math.inf else max(0, self._deadline - monotonic())

    def offer(self, answer: Answer) -> Answer:
        """Return the answer that counts, which is this very one if it has won."""
        is_late = self.time_left == 0
        self._answers.append(Answer("denied", None, TIMED_OUT) if is_late else answer)
        del self._answers[1:]
        self.answered.set()
        return self._answers[0]


class PendingApproval:
    """What `ToolRun.ask` returns. `wait()` or `await` says whether the tool may run."""

    def __init__(self, question: Question, conclude: Callable[[], bool]) -> None:
        self._question, self._conclude = question, conclude

    def wait(self) -> bool:
        """Block until the decision. Unless the result is true, the tool run has been settled."""
        while not self._question.answered.is_set and self._question.time_left != 0:
            self._question.answered.wait(self._question.time_left)
        return self._conclude()

    def __await__(self) -> Generator[Any, None, bool]:
        from llmevents.system.aio import wait_for_latch

        while not self._question.answered.is_set and self._question.time_left != 0:
            yield from wait_for_latch(self._question.answered, self._question.time_left).__await__()
        return self._conclude()

    def __bool__(self) -> NoReturn:
        raise TypeError("write `await tool.ask()` or `tool.ask().wait()` to get the decision")
