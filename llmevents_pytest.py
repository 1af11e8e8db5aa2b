"""pytest fixtures for llmevents.

pytest loads this in every project that has llmevents installed. So it lives outside the package,
and imports nothing of it until a test asks for a fixture.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from llmevents.testing import EventRecorder, FakeServer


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


@pytest.fixture
def event_snapshot(request: pytest.FixtureRequest) -> Any:
    """`assert events == event_snapshot` freezes an exact event sequence."""
    from llmevents.testing.snapshots import EventsExtension

    return request.getfixturevalue("snapshot").use_extension(EventsExtension)


@pytest.fixture
def merged_event_snapshot(request: pytest.FixtureRequest) -> Any:
    """As `event_snapshot`, with each block's deltas merged into one."""
    from llmevents.testing.snapshots import MergedEventsExtension

    return request.getfixturevalue("snapshot").use_extension(MergedEventsExtension)
