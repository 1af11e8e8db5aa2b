"""pytest fixtures for llmevents.

pytest loads this in every project that has llmevents installed. So it lives outside the package,
and imports nothing of it until a test asks for a fixture.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from llmevents.testing import EventRecorder, FakeServer

_SNAPSHOT_NAMES = pytest.StashKey[dict[object, tuple[str, str]]]()


@pytest.fixture
def llm_server() -> Iterator["FakeServer"]:
    """A running `FakeServer`. Give it replies with `add`."""
    from llmevents.testing import FakeServer

    with FakeServer() as server:
        yield server


@pytest.fixture
def event_recorder() -> "EventRecorder":
    """A new `EventRecorder`, to subscribe."""
    from llmevents.testing import EventRecorder

    return EventRecorder()


def _snapshot(request: pytest.FixtureRequest, *, merged: bool) -> Any:
    from llmevents.testing.snapshots import SharedAssertion

    taken = request.node.stash.setdefault(_SNAPSHOT_NAMES, {})
    return SharedAssertion.beside(request.getfixturevalue("snapshot"), taken, merged=merged)


@pytest.fixture
def event_snapshot(request: pytest.FixtureRequest) -> Any:
    """`assert events == event_snapshot` freezes an exact event sequence."""
    return _snapshot(request, merged=False)


@pytest.fixture
def merged_event_snapshot(request: pytest.FixtureRequest) -> Any:
    """As `event_snapshot`, with each block's deltas merged into one."""
    return _snapshot(request, merged=True)
