"""Python runs this as it starts, under `llmevents watch`. Any Python 3 must be able to run it."""

import importlib
import os
import sys


def _report(problem: str) -> None:
    import json
    import socket

    told = json.loads(os.environ["LLMEVENTS_WATCH"])
    lines = "\n".join([told["token"], json.dumps({"unfollowed": problem}), ""])
    try:
        with socket.create_connection(("127.0.0.1", told["port"])) as connection:
            connection.sendall(lines.encode())
            connection.recv(1)
    except OSError:  # `watch` has ended.
        pass


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        # The program's own comes first, since it may set up what importing llmevents needs.
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        if "LLMEVENTS_WATCH" in os.environ:
            try:
                importlib.import_module("llmevents.cli.watch.agent").follow()
            except Exception as error:
                _report(sys.executable + " cannot load llmevents (" + type(error).__name__ + ")")


if __name__ == "sitecustomize":
    _start()
