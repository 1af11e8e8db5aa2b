"""The options that choose calls: `--where`, `--since`, `--until`, `--tool` and `--failed`."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from llmevents import ConfigError
from llmevents.bus.where import matcher_of
from llmevents.cli.common import pairs_of

if TYPE_CHECKING:
    from llmevents.audit.selection import Selection


def where_of(pairs: list[tuple[str, str]]) -> Callable[[dict[str, Any]], bool]:
    """Every tag that the `--where` options name must have one of the values that they give it."""
    wanted: dict[str, list[Callable[[dict[str, Any]], object]]] = {}
    for key, value in pairs:
        wanted.setdefault(key, []).append(matcher_of({key: value}))
    return lambda tags: all(any(fits(tags) for fits in each) for each in wanted.values())


def selection_of(args: argparse.Namespace) -> "Selection":
    from llmevents.audit.selection import Selection
    from llmevents.audit.turn_reader import choosing, period_of

    period = period_of(args.since, args.until, "--")
    if period[0] >= period[1]:
        raise ConfigError(f"--since {args.since} is not before --until {args.until}")
    words = [f"--where {pair}" for pair in args.where]
    words += [f"--{name} {day}" for name in ("since", "until") if (day := getattr(args, name))]
    words += [f"--tool {name}" for name in args.tool] + ["--failed"] * args.failed
    fits = choosing(where_of(pairs_of("--where", args.where)), period)
    return Selection(fits, frozenset(args.tool), args.failed, tuple(words), period)
