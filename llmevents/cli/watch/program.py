"""Runs a script or a module in this process, as `python` itself would."""

import os
import runpy
import sys
import types
from pathlib import Path


def run_program(command: list[str], *, is_module: bool) -> None:
    """Whatever the program raises goes on up, so that Python gives its usual exit status."""
    sys.argv = list(command)
    target = command[0]
    try:
        if is_module:
            sys.path[0] = os.getcwd()
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        elif Path(target).suffix == ".pyz" or Path(target).is_dir():
            runpy.run_path(target, run_name="__main__")
        else:
            _run_script(Path(target))
    except SystemExit:
        raise
    except BaseException as error:
        _hide_our_frames(error.__traceback__)
        raise


def _run_script(path: Path) -> None:
    """`runpy` would take `__main__` away when the script returns, though its threads go on."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(path)
    sys.path[0] = str(path.resolve().parent)
    exec(compile(path.read_bytes(), main.__file__, "exec"), vars(main))


def _hide_our_frames(first: types.TracebackType | None) -> None:
    while first and first.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        first = first.tb_next
    hook = sys.excepthook
    sys.excepthook = lambda kind, error, _: hook(kind, error.with_traceback(first), first)
