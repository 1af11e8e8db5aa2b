"""`Proxy`, which listens on a thread of its own."""

import asyncio
import socket
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Self
from urllib.parse import urlsplit

from llmevents.bus.bus import Bus
from llmevents.tap.recorder import Listener
from llmevents.values.errors import ConfigError, check_type, needs
from llmevents.values.hosts import Hosts
from llmevents.values.policy import Policy


class Proxy:
    """Forwards requests to one server unchanged, and publishes its model calls as the tap does.

    It listens as soon as it is made. Close it, or use `with`. Subscribers run on its thread.

    Args:
        upstream: The server's URL. A request's path is appended to it.
        bus: Where to publish. If a critical subscriber raises, the call is refused or broken off.
        host: The address to listen on. Anyone who can reach it can use the server through it.
        port: By default, any that is free.
        names: The other host names by which clients may reach it.

    Attributes:
        url: What clients use in place of `upstream`.
    """

    def __init__(
        self,
        upstream: str,
        bus: Bus,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        names: Iterable[str] = (),
    ) -> None:
        with needs("aiohttp", "the proxy"):
            from llmevents.proxy.forwarding import Forwarder

        check_type("bus", bus, Bus, "a Bus")
        check_type("upstream", upstream, str, "a URL")
        parts = urlsplit(upstream)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ConfigError("the upstream is a URL, such as http://127.0.0.1:11434")
        if "@" in parts.netloc or parts.query:
            raise ConfigError("the proxy holds no keys, so its upstream has no user and no query")
        if not 0 <= port < 2**16:
            raise ConfigError(f"a port is from 0 to 65535, not {port}")
        listener = Listener(bus, Hosts("hosts", "*"), Policy.DEFAULT, False, None)
        own_names = [host, *([names] if isinstance(names, str) else names)]
        self._forwarder = Forwarder(upstream.rstrip("/"), listener, own_names)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sock = socket.create_server((host, port), family=family, backlog=1024)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{sock.getsockname()[1]}"
        self._closing: Future[None] = Future()
        serving = self._forwarder.serve(sock, self._closing)
        self._thread = threading.Thread(
            target=asyncio.run, args=[serving], name="llmevents-proxy", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Stop listening. Open calls are broken off, and end as `cancelled`."""
        if not self._closing.done():
            self._closing.set_result(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
