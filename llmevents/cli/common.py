"""What the subcommands share."""

import argparse
import contextlib
import json
import os
import re
import sys
from typing import TypeAlias

from llmevents import Client, ConfigError, Event, Stream, StreamError, to_dict
from llmevents.client.providers import PROVIDERS
from llmevents.subscribers import ConsoleRenderer

KEY_VARIABLE = "LLMEVENTS_AUDIT_KEY"

# argparse has no public name for what `add_subparsers` returns.
Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"  # noqa: SLF001


def add_provider_options(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument("--provider", required=required, metavar="P", help=", ".join(PROVIDERS))
    parser.add_argument("--model", required=required, metavar="M", help="the model's name")
    parser.add_argument("--base-url", metavar="U", help="the server, if not the provider's own")
    parser.add_argument("--system", metavar="S", help="a system prompt")


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one event a line, as JSON")


def pairs_of(option: str, given: list[str]) -> list[tuple[str, str]]:
    """Read the values of an option that takes KEY=VALUE."""
    if bad := [pair for pair in given if pair.find("=") < 1]:
        raise ConfigError(f"{option} takes KEY=VALUE, such as user=u-17, not {bad[0]!r}")
    return [(key, value) for key, _, value in (pair.partition("=") for pair in given)]


def key_from_environment() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    if key == "":  # A secret probably failed to load, which must not mean "no key".
        raise ConfigError(f"{KEY_VARIABLE} is empty: set it to the key, or unset it")
    return key


def client_from(args: argparse.Namespace) -> Client:
    try:
        return Client(args.provider, model=args.model, base_url=args.base_url)
    except ConfigError as error:  # Its advice names Python arguments, and not our flags.
        advice = re.sub("base_url=?", "--base-url", str(error).removesuffix(", or pass api_key="))
        raise ConfigError(advice) from None


def print_json(event: Event) -> None:
    print(json.dumps(to_dict(event)), flush=True)


def _renderer() -> object:
    """Rich if it is installed and neither output is redirected."""
    if sys.stdout.isatty() and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        with contextlib.suppress(ImportError):
            from llmevents.ui.rich import RichRenderer

            return RichRenderer(fold=False)
    return ConsoleRenderer(notes=sys.stderr)


def show(stream: Stream, *, as_json: bool) -> int:
    """Run a stream, with the answer on standard output. Returns the exit status."""
    # The printer is critical, so that a closed pipe stops the model too.
    stream.subscribe(print_json if as_json else _renderer(), critical=True)
    try:
        stream.run()
    except StreamError as error:
        if error.error.kind == "subscriber" and error.__cause__:
            raise error.__cause__ from None
        if as_json:
            raise
        return 1  # The renderer's closing line has named the cause.
    return 0


def private_opener(path: str, flags: int) -> int:
    """An `opener` for `open` that leaves a file, new or not, readable by its owner alone."""
    descriptor = os.open(path, flags, 0o600)
    if os.path.isfile(path):  # A device such as /dev/stdout is not ours to change.
        os.chmod(path, 0o600)
    return descriptor
