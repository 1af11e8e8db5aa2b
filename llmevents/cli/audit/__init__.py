"""`llmevents audit`: check and read an audit log. Also the `--audit` option of other commands."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from llmevents import Bus, ConfigError
from llmevents.cli.common import KEY_VARIABLE, Commands, add_json_option


def add_audit_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--audit",
        type=Path,
        metavar="FILE",
        help=f"append every event to this audit log, keyed with ${KEY_VARIABLE} if that is set",
    )


@contextlib.contextmanager
def auditing(args: argparse.Namespace, bus: Bus) -> Iterator[None]:
    """Within the block, `bus` is logged as `--audit` asks."""
    if args.audit is None:
        yield
        return
    from llmevents.audit import AuditLog

    with AuditLog(args.audit, key=key_from_environment()) as log, bus.subscribe(log, critical=True):
        yield


def key_from_environment() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    if key == "":  # Most likely a secret that failed to load, which must not mean "no key".
        raise ConfigError(f"{KEY_VARIABLE} is empty: set it to the key, or unset it")
    return key


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "audit", help="check, read or replay an audit log", description="Work with an audit log."
    )
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add(name: str, help: str, more: str = "") -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=help, description=f"{help.capitalize()}. {more}")
        action.add_argument("file", type=Path, metavar="FILE")
        action.set_defaults(run=run, action=name)
        return action

    verify = add("verify", "check the hash chain", f"A key is read from ${KEY_VARIABLE}.")
    verify.add_argument("--expect-head", metavar="HASH", help="a head that the chain must reach")
    verify.add_argument("--after", metavar="HASH", help="the head of the files that were archived")
    add("list", "list the calls and runs")
    show = add("show", "print requests, replies and tool runs")
    replay = add("replay", "play the replies again")
    for action in (show, replay):
        action.add_argument("stream", nargs="?", metavar="STREAM", help="an id, or its beginning")
    replay.add_argument(
        "--speed", type=float, default=1.0, metavar="X", help="times the recorded pace, or inf"
    )
    add_json_option(replay)
    add("stats", "add up calls and tokens by model")


def run(args: argparse.Namespace) -> int:
    from llmevents.cli.audit import actions  # Here, so that other commands start sooner.

    if args.action == "verify":
        return actions.verify(args.file, key_from_environment(), args.expect_head, args.after)
    if args.action == "replay":
        actions.replay(args.file, args.stream, args.speed, as_json=args.json)
    elif args.action == "show":
        actions.show(args.file, args.stream)
    elif args.action == "list":
        actions.list_calls(args.file)
    else:
        actions.stats(args.file)
    return 0
