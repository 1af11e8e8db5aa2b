"""Runs the watched program, so that signals and its exit status pass through this process."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping

_FORWARDED = "SIGTERM SIGINT SIGQUIT SIGHUP SIGUSR1 SIGUSR2 SIGALRM SIGWINCH"
# Without a terminal these have no meaning of their own, and gunicorn takes them as commands.
_FORWARDED_TO_A_SERVICE = "SIGTTIN SIGTTOU"
_TYPED = ("SIGINT", "SIGQUIT", "SIGWINCH")  # A terminal sends these to the program itself.


def run(command: list[str], environment: Mapping[str, str]) -> int:
    """Return the program's `returncode`."""
    process: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        if process is None:
            early.append(number)
        elif signal.Signals(number).name not in _TYPED or not _is_in_foreground():
            process.send_signal(number)

    for name in f"{_FORWARDED} {'' if _terminal_group() else _FORWARDED_TO_A_SERVICE}".split():
        # One that is ignored, as under `nohup`, stays ignored for the program too.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
    # The program keeps the descriptors that it was given, such as a supervisor's socket.
    process = subprocess.Popen(command, env=environment, close_fds=False)
    for number in early:
        process.send_signal(number)
    return process.wait()


def _is_in_foreground() -> bool:
    return sys.platform == "win32" or _terminal_group() == os.getpgrp()


def _terminal_group() -> int | None:
    """The process group that has the terminal, if there is a terminal."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno())
    return None


def as_own_status(returncode: int) -> int:
    """If a signal killed the program, this process dies of the same one."""
    if returncode >= 0:
        return returncode
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(-returncode, signal.SIG_DFL)
    signal.raise_signal(-returncode)
    return 128 - returncode
