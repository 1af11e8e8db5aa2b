"""`llmevents chat`: one prompt to one model."""

import argparse
import contextlib
from pathlib import Path

from llmevents.cli.audit import add_audit_option, auditing
from llmevents.cli.common import (
    Commands,
    add_json_option,
    add_provider_options,
    client_from,
    private_opener,
    show,
)


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "chat",
        help="send one prompt to a model",
        description="Send one prompt. The answer goes to stdout, and all else to stderr.",
    )
    parser.add_argument("prompt", metavar="PROMPT")
    add_provider_options(parser)
    add_json_option(parser)
    add_audit_option(parser)
    parser.add_argument(
        "--record", type=Path, metavar="FILE", help="save the response body, for `llmevents parse`"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from llmevents.client.http.transport import record_body  # It imports `requests`, which is slow.

    with contextlib.ExitStack() as stack:
        client = stack.enter_context(client_from(args))
        stream = client.stream(args.prompt, system=args.system)
        stack.enter_context(auditing(args, client.bus))
        if args.record:
            file = stack.enter_context(open(args.record, "wb", buffering=0, opener=private_opener))
            record_body(stream, file)
        return show(stream, as_json=args.json)
