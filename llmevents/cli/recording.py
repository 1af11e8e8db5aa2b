"""What `watch` and `proxy` do with the calls that they see: log them, show them and count them."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

import attrs

from llmevents import Bus, ConfigError, Event
from llmevents import events as ev
from llmevents.cli.common import key_from_environment, pairs_of
from llmevents.cli.display import CallDisplay, summary
from llmevents.helpers import has_list_prices
from llmevents.subscribers import CallRecorder
from llmevents.subscribers.wording import one_line

_LOG_OPTIONS = ("tag", "best_effort", "level", "redact", "daily", "max_bytes")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--audit", metavar="FILE", help="also append the calls to this audit log")
    add("--tag", action="append", default=[], metavar="KEY=VALUE", help="a tag for every call")
    add("--best-effort", action="store_true", help="let a call go ahead if it cannot be logged")
    add("--level", choices=["events", "blocks", "metadata"], help="how much the log keeps")
    add("--redact", action="append", metavar="PATTERN", help="keep matches out of the log")
    add("--daily", action="store_true", help="begin a new file on each day, in UTC")
    add("--max-bytes", type=int, metavar="N", help="begin a new file at this size")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--show", action="store_true", help="with --audit, show calls even if not on a terminal")
    add("--quiet", action="store_true", help="show only the totals at the end")


@attrs.define
class Recording:
    """Publish the calls on `bus`. `lost` is set at the end, to the events that the log lacks."""

    bus: Bus
    lost: int = 0


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # The terminal may have gone.
        print(f"llmevents: {one_line(text)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def recording(args: argparse.Namespace) -> Iterator[Recording]:
    from llmevents.audit import AuditError, AuditLog

    for name in () if args.audit else _LOG_OPTIONS:
        if getattr(args, name):
            raise ConfigError(f"--{name.replace('_', '-')} goes with --audit")
    tags, reported, open_ids = dict(pairs_of("--tag", args.tag)), set[type](), set[str]()

    def report(error: Exception, event: Event | None = None, subscriber: object = None) -> None:
        """A full disk or a closed pipe fails at every event, so it is reported only once."""
        if type(error) not in reported:
            reported.add(type(error))
            say(str(error))

    def count(event: Event) -> None:
        if isinstance(event, ev.MessageStart | ev.RequestStart):
            open_ids.add(event.stream_id)
        elif isinstance(event, ev.End):
            open_ids.discard(event.stream_id)
        calls.on_any(event)

    def write(event: Event) -> None:
        if tags and isinstance(event, ev.Start | ev.End):
            event = attrs.evolve(event, metadata=tags | event.metadata)
        assert log
        log.on_any(event)

    has_prices = has_list_prices()
    state, calls, log = Recording(Bus(on_error=report)), CallRecorder(prices=has_prices), None
    if args.audit:
        options = {"redact": args.redact, "daily": args.daily, "max_bytes": args.max_bytes}
        key = key_from_environment()
        log = AuditLog(args.audit, key=key, level=args.level or "events", **options)
        state.bus.subscribe(write, critical=not args.best_effort)
    state.bus.subscribe(count)
    # A service's standard error goes to logs that erasure and retention do not reach.
    if not args.quiet and (args.show or not log or sys.stderr.isatty()):
        state.bus.subscribe(CallDisplay(sys.stderr))
    try:
        yield state
    finally:
        try:
            if log:
                log.close()
        except AuditError as error:
            report(error)
    unfinished = f" | never ended: {len(open_ids):,}" if open_ids else ""
    say(summary(calls.totals.values(), has_prices) + unfinished)
    if log and not (calls.totals or open_ids):
        say("no call to a model was seen. If there were any, they are not in the log")
    if log and log.lost:
        state.lost = log.lost
        say(f"events are missing from {args.audit}: {log.lost:,}")
