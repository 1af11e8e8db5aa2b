"""Takes the audit key out of the environment, which the watched program would otherwise share."""

import os

from llmevents.cli.common import KEY_VARIABLE


def hide_key() -> None:
    """Whoever has the key can rewrite the log, and an agent's shell tool can run `env`."""
    if KEY_VARIABLE not in os.environ:
        return
    if os.name == "posix":
        import ctypes

        # `ps` and /proc show the environment that the process began with, so it is overwritten.
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        name = os.fsencode(KEY_VARIABLE)
        if address := getenv(name):
            ctypes.memset(address, 0, len(ctypes.string_at(address)))
    del os.environ[KEY_VARIABLE]
