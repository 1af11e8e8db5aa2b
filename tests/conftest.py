import gc
import os
import signal
import sys

import pytest
from helpers import PROFILE, ROOT
from hypothesis import HealthCheck, settings

from llmevents import Bus
from llmevents.bus import subscription
from llmevents.client.providers import PROVIDERS
from llmevents.values import keys

os.environ["NO_GCE_CHECK"] = "true"  # google-auth reads it on import, and then asks no host.
# `project/installs.py` has the examples run by a Python that lacks the tests' own packages.
sys.executable = os.environ.get("EXAMPLE_PYTHON", sys.executable)
collect_ignore = ["hosts"]  # `.ci/hosts` runs these, in an environment of their own.

pytest.register_assert_rewrite("sdk_matrix")

# `make test` uses "quick", `make test-full` uses "full", and `make fuzz` uses "long". Only "quick"
# takes a sample of each sweep (see `helpers.stride`), and only "long" differs from run to run.
settings.register_profile(
    "full", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", settings.get_profile("full"), max_examples=25)
settings.register_profile(
    "long", settings.get_profile("full"), derandomize=False, max_examples=1500
)
settings.load_profile(PROFILE)


def pytest_configure(config):
    """The tests of every folder keep their snapshots in one place."""
    config.option.snapshot_dirname = str(ROOT / "snapshots")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the SDKs makes many objects and little garbage, so the collector is paused."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _freeze_older_objects():
    """Each full garbage collection would otherwise go through all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_real_credentials(monkeypatch):
    """No test may pick up a developer's key, server or proxy."""
    rows = PROVIDERS.values()
    ours = {name for row in rows for name in (*row.key_variables, row.url_variable)}
    for name in list(os.environ):
        if name in ours or name.lower().endswith("_proxy") or name.startswith("AWS_"):
            monkeypatch.delenv(name)
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(autouse=True)
def _pythons_own_handler():
    """A shell that runs the tests in the background has told them to ignore SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _no_handler_of_pytest_timeout(monkeypatch):
    """A client would take it for the program's own, and so never send from the main thread."""

    def getsignal(number, real=signal.getsignal):
        is_its = getattr(handler := real(number), "__module__", None) == "pytest_timeout"
        return signal.SIG_DFL if is_its else handler

    monkeypatch.setattr(signal, "getsignal", getsignal)


@pytest.fixture(autouse=True)
def _no_keys_of_other_tests():
    yield
    for key in list(keys._by_use):
        keys.known.remove(key)
    keys._by_use.clear()


@pytest.fixture(autouse=True)
def _no_audit_logs_of_other_tests():
    """While any audit log is subscribed, a run that has no bus is refused."""
    yield
    subscription._logs.clear()


@pytest.fixture
def bus(event_recorder):
    """A bus that `event_recorder` listens to, and on which no failed assertion goes unheard."""
    bus = Bus(on_error="raise")
    bus.subscribe(event_recorder)
    return bus
