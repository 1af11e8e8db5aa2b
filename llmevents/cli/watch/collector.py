"""Takes the events of the watched Python processes, and publishes them in this one.

A connection begins with the token, on a line. Each further line is an event's JSON form, and is
answered with an empty line once it has been published, or else with the reason why it could not be.
A process that cannot be followed sends one line that says which it is.
"""

import contextlib
import hmac
import os
import socket
import socketserver
import threading
from collections.abc import Callable

from llmevents import Bus, event_from_dict
from llmevents.helpers import loads
from llmevents.subscribers.wording import one_line


class Collector(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, bus: Bus, say: Callable[[str], None]) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.bus, self.port, self.token = bus, self.server_address[1], os.urandom(16).hex()
        self._say, self._said = say, set[str]()
        self._is_closed = False
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()  # This wakes `accept`.
        self._thread.join()
        self.server_close()

    def take(self, line: bytes) -> str:
        """Return why the line could not be published, if it could not."""
        if self._is_closed:
            return "llmevents watch has ended"
        try:
            data = loads(line.decode())
            if "type" in data:
                self.bus.publish(event_from_dict(data))
            elif (problem := str(data["unfollowed"])) not in self._said:
                self._said.add(problem)
                self._say(f"{problem}, so only its calls through a base-URL variable are seen")
        except Exception as error:
            return one_line(str(error) or type(error).__name__)
        return ""

    def _accept(self) -> None:
        while not self._is_closed:
            self.handle_request()


class _Connection(socketserver.StreamRequestHandler):
    server: Collector
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # Its process may have been killed.
            if hmac.compare_digest(self.rfile.readline(100).strip(), self.server.token.encode()):
                while (line := self.rfile.readline()).endswith(b"\n"):
                    self.wfile.write(f"{self.server.take(line)}\n".encode(errors="replace"))
