"""`Tap`, which installs the hooks and removes them."""

import importlib
from collections.abc import Iterable
from typing import Self

from llmevents.bus.bus import Bus
from llmevents.runtime.run import Run
from llmevents.runtime.scope import stop_and_wait
from llmevents.system.process import new_lock
from llmevents.tap.exchange import listeners
from llmevents.tap.import_hook import ImportWatcher
from llmevents.tap.patches import restore_all, warning_if_unknown
from llmevents.tap.recorder import Listener
from llmevents.values.errors import check_type
from llmevents.values.hosts import Hosts
from llmevents.values.policy import Policy

# The module in `hooks/` to install once each of these is imported. It is given that name.
_HOOKS = {
    "httpx": "httpx",
    "httpx2": "httpx",
    "requests": "requests",
    "aiohttp": "aiohttp",
    "botocore.httpsession": "botocore",
    "websockets.sync.client": "websockets",
    "websockets.asyncio.client": "websockets",
    "concurrent.futures.thread": "pools",
    "multiprocessing.pool": "pools",
}
_UNINSTALL_TIMEOUT = 5.0
_lock = new_lock()


def _hook(library: str) -> None:
    with warning_if_unknown(library.partition(".")[0]):
        # This import may wait for another thread, so it is outside the lock.
        hook = importlib.import_module(f"llmevents.tap.hooks.{_HOOKS[library]}")
        with _lock:
            if listeners:
                hook.install(library)


_watcher = ImportWatcher(list(_HOOKS), _hook)


class Tap:
    """Publishes the model calls that the whole process makes through any SDK or framework.

    It listens in httpx, httpx2, requests, aiohttp, botocore and websockets, and changes nothing
    that the application sees until its run is cancelled. It imports none of them, but hooks each
    when the application has. Use it in `with`, or call `install`.

    Args:
        bus: Where to publish.
        hosts: Read only these servers, such as `"api.openai.com"`, `"*.azure.com"` or
            `"localhost:8080"`. By default, all.
        policy: How strictly replies are read. It affects only the events.
        raise_on_cut: Make the application's own read raise `StreamError` if the reply breaks off.
        within: Read only the calls that are made under this run.
    """

    def __init__(
        self,
        bus: Bus,
        *,
        hosts: str | Iterable[str] | None = None,
        policy: Policy = Policy.DEFAULT,
        raise_on_cut: bool = False,
        within: Run | None = None,
    ) -> None:
        check_type("bus", bus, Bus, "a Bus, such as client.bus")
        check_type("policy", policy, Policy, "a Policy, such as Policy.STRICT")
        check_type("raise_on_cut", raise_on_cut, bool, "True or False")
        check_type("within", within, Run | None, "a Run")
        self._listener = Listener(
            bus,
            Hosts("hosts", "*" if hosts is None else hosts),
            policy,
            raise_on_cut,
            within.id if within else None,
        )

    def install(self) -> Self:
        """Begin to listen, also to clients that exist already. Calling it again does nothing."""
        with _lock:
            if self._listener not in listeners:
                listeners.append(self._listener)
        _watcher.start()
        return self

    def uninstall(self) -> None:
        """Stop listening. Open calls end as `cancelled` on the bus, but are not interrupted."""
        with _lock:
            if self._listener in listeners:
                listeners.remove(self._listener)
            if not listeners:
                _watcher.stop()
                restore_all()
        calls = [call for held in self._listener.calls.valuerefs() if (call := held())]
        stop_and_wait(calls, _UNINSTALL_TIMEOUT)

    def __enter__(self) -> Self:
        return self.install()

    def __exit__(self, *exc_info: object) -> None:
        self.uninstall()
