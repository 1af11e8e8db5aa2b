"""The `llmevents` command. Each module with a `register` function adds a subcommand."""

import argparse
import importlib
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence

import llmevents
from llmevents.subscribers.wording import one_line
from llmevents.values.errors import ConfigError, LLMEventsError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="llmevents", description="Streaming LLM responses as bracketed events."
    )
    parser.add_argument("--version", action="version", version=llmevents.__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        if hasattr(module, "register"):
            module.register(commands)
    return parser


def _prepare_stdout() -> None:
    """Files and pipes get UTF-8, since Windows would give them a code page that lacks most text."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        is_chosen = sys.stdout.isatty() or os.environ.get("PYTHONIOENCODING")
        sys.stdout.reconfigure(encoding=None if is_chosen else "utf-8", errors="replace")


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 1 if a stream or a check failed, 2 for bad usage, 130 on Ctrl-C."""
    args = build_parser().parse_args(argv)
    _prepare_stdout()
    # The commands' subscribers are critical, so their errors end up below, as one line.
    logging.getLogger("llmevents").addHandler(logging.NullHandler())
    try:
        return int(args.run(args))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Python would try to flush the closed pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (LLMEventsError, ImportError, OSError) as error:
        reason = str(error)
        if isinstance(error, OSError) and error.filename:
            reason = f"{error.filename}: {error.strerror}"
        print(f"llmevents: {one_line(reason)}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError | ImportError) else 1
