"""Runs the watched program, so that signals and its exit status pass through this process."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping

_FORWARDED = "SIGTERM SIGINT SIGQUIT SIGHUP SIGUSR1 SIGUSR2"
_TYPED = ("SIGINT", "SIGQUIT")  # A terminal sends these to the program itself.


def run(command: list[str], environment: Mapping[str, str]) -> int:
    """Return the program's `returncode`."""
    process: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        if process is None:
            early.append(number)
        elif signal.Signals(number).name not in _TYPED or not _is_in_foreground():
            process.send_signal(number)

    for name in _FORWARDED.split():
        # One that is ignored, as under `nohup`, stays ignored for the program too.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
    # The program keeps the descriptors that it was given, such as a supervisor's socket.
    process = subprocess.Popen(command, env=environment, close_fds=False)
    for number in early:
        process.send_signal(number)
    return process.wait()


def _is_in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def as_own_status(returncode: int) -> int:
    """If a signal killed the program, this process dies of the same one."""
    if returncode >= 0:
        return returncode
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(-returncode, signal.SIG_DFL)
    signal.raise_signal(-returncode)
    return 128 - returncode
