"""`llmevents audit verify`, `keygen` and `checkpoint`.

Every command imports this module as it starts, so each action imports `llmevents.audit` itself.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from llmevents import ConfigError
from llmevents.cli.audit.progress import ProgressBar
from llmevents.cli.common import KEY_VARIABLE, Commands, key_from_environment
from llmevents.subscribers.wording import one_line

if TYPE_CHECKING:
    from llmevents.audit import Report
    from llmevents.audit.checkpoints import Checkpoint


def register(actions: Commands) -> None:
    key = f"The log's own key, if it has one, is read from ${KEY_VARIABLE}."
    verify = actions.add_parser(
        "verify", help="check the hash chain", description=f"Check the hash chain. {key}"
    )
    checkpoint = actions.add_parser(
        "checkpoint",
        help="print a signed note of the log's length and head",
        description=f"Verify a log, and print a signed note of its id, length and head. {key}",
    )
    keygen = actions.add_parser(
        "keygen",
        help="make a key for signing checkpoints",
        description="Write NAME.key, which signs checkpoints, and NAME.pub, which checks them.",
    )
    for parser, run in ((verify, _verify), (checkpoint, _checkpoint)):
        parser.set_defaults(run=run)
        parser.add_argument("logs", type=Path, nargs="+", metavar="FILE", help="a log, or a folder")
        parser.add_argument("--after", metavar="HASH", help="the head of files that were archived")
    verify.add_argument("--expect-head", metavar="HASH", help="a head that the chain must reach")
    for option, help in (
        ("--checkpoint", "a file of checkpoints that the log must agree with"),
        ("--public-key", "a NAME.pub that may have signed them"),
    ):
        verify.add_argument(
            option, type=Path, action="append", default=[], metavar="FILE", help=help
        )
    checkpoint.add_argument(
        "--signing-key", type=Path, required=True, metavar="FILE", help="NAME.key, from keygen"
    )
    keygen.set_defaults(run=_keygen)
    keygen.add_argument("name", type=Path, metavar="NAME", help="such as audit-2026")


def _keygen(args: argparse.Namespace) -> int:
    from llmevents.audit.checkpoints import write_key_pair

    private, public = write_key_pair(args.name)
    print(one_line(f"{private} signs checkpoints. Keep it secret."))
    print(one_line(f"{public} checks them. Give it to whoever is to check the log."))
    return 0


def _checkpoint(args: argparse.Namespace) -> int:
    from llmevents.audit import AuditError, checkpoint
    from llmevents.audit.discover import find_logs
    from llmevents.audit.verification import NO_KEY

    for path in find_logs(args.logs):
        with ProgressBar() as bar:
            key = key_from_environment()
            try:
                note = checkpoint(path, args.signing_key, key, after=args.after, progress=bar)
            except AuditError as error:
                if key or NO_KEY not in str(error):
                    raise
                raise AuditError(f"{path} has a key: set {KEY_VARIABLE} to it") from None
        sys.stdout.write(note)
    return 0


def _verify(args: argparse.Namespace) -> int:
    from llmevents.audit import AuditError
    from llmevents.audit.chain_end import id_of
    from llmevents.audit.checkpoints import read_checkpoints
    from llmevents.audit.discover import find_logs

    paths = find_logs(args.logs)
    try:
        notes = read_checkpoints(args.checkpoint, args.public_key)
    except AuditError as error:
        print(one_line(f"FAILED: {error}"))
        return 1
    if len(paths) == 1:
        return _verify_one(paths[0], notes, args)
    if args.expect_head is not None or args.after is not None:
        raise ConfigError("each log has its own head: give --expect-head and --after one log")
    by_log: dict[str | None, list[Checkpoint]] = {}
    for note in notes:
        by_log.setdefault(note.log_id, []).append(note)
    failed, ids = 0, [id_of(path) if notes else None for path in paths]
    for path, id in zip(paths, ids, strict=True):
        print(one_line(f"== {path}"))
        failed += _verify_one(path, by_log.get(id, []), args)
    for id in (missing := sorted(map(str, by_log.keys() - set(ids)))):
        print(f"FAILED: the log {id} has a checkpoint, and is missing")
    failed, total = failed + len(missing), len(paths) + len(missing)
    print(f"FAILED: {failed:,} of {total:,} logs" if failed else f"ok: {total:,} logs")
    return int(failed > 0)


def _verify_one(path: Path, notes: "list[Checkpoint]", args: argparse.Namespace) -> int:
    from llmevents.audit.verification import verify_against

    with ProgressBar() as bar:
        key = key_from_environment()
        report = verify_against(path, key, notes, args.expect_head, args.after, bar)
    if not report.intact:
        place = f"{report.bad_file}, line {report.bad_line}" if report.bad_line else path
        print(one_line(f"FAILED: {place}: {report.problem}"))
        print(f"good records before that: {report.records:,}")
        if not report.records and "key" in str(report.problem):
            print(f"The key is read from {KEY_VARIABLE}.")
        return 1
    if report.lost:
        print(one_line(f"FAILED: {path}: {report.problem}"))
    print(f"{'intact' if report.lost else 'ok'}: {report.records:,} records")
    print(f"head: {report.head}")
    if args.expect_head:
        grown = args.expect_head.strip().lower() != report.head
        print(f"expected head: found{', and the log has grown since' if grown else ''}")
    if notes and report.unvouched_removals:
        print(f"erasures and prunes that no checkpoint covers: {report.unvouched_removals:,}")
    for line in (*_findings(report), _vouching(report, notes)):
        print(one_line(line))
    return int(not report.ok)


def _findings(report: "Report") -> Iterator[str]:
    from llmevents.audit.report.text import time_text

    for file, number in report.torn:
        yield f"torn by a crash: {file}, line {number}"
    runs = set(report.unfinished_runs)
    for id in report.unfinished:
        yield f"unfinished {'run' if id in runs else 'stream'}: {id}"
    if report.erased:
        yield f"calls and runs erased: {report.erased:,}"
    for each in report.erasures:
        who = f"by {each.by or '-'}, reason {each.reason or '-'}"
        yield f"erasure of {each.calls:,} at {time_text(each.time)}: {who}"
    if report.erasure_unfinished:
        yield "an erasure was not finished: run it again"
    if report.pruned:
        limit = time_text(report.pruned_before or 0)
        yield f"records pruned: {report.pruned:,}, from before {limit}"
    if report.pruned_checkpoints:
        yield f"checkpoints of records that were pruned since: {report.pruned_checkpoints:,}"


def _vouching(report: "Report", notes: "list[Checkpoint]") -> str:
    latest = max(notes, key=lambda note: note.length, default=None)
    source = (
        f"the checkpoint of {latest.time} by {latest.signer}" if latest else "the expected head"
    )
    if not report.unvouched:
        return f"end: vouched for by {source}"
    if report.unvouched < report.records:
        return f"end: not vouched for. The last {report.unvouched:,} records came after {source}"
    return "end: not vouched for. Only a checkpoint can show that no records were cut off"
