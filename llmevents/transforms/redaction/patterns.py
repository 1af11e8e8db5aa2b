"""Compiles a user's regular expression for a search in text that is still arriving."""

import re
from typing import Any

import attrs

from llmevents import ConfigError

_FLAGS = ("ASCII", "IGNORECASE", "MULTILINE", "DOTALL", "VERBOSE")
_CLASS = r"\[\^?\]?(?:\\.|[^\]\\])*\]"
_TOKEN = re.compile(rf"\\.|{_CLASS}|[$(|)]", re.DOTALL)
# These depend on the characters that follow them, which the `regex` package does not take for a
# partial match. So each is made to look at those first.
_LOOKS_AHEAD = {"\\b": 1, "\\B": 1, "$": 2}
# This matches the start of a pattern that begins with a run of one class, as in `\b([\w.]+)@`.
_LEADING_RUN = re.compile(
    r"(?:\(\?[aimsu]+\))?(?P<edge>\\b)?(?P<group>\((?:\?:|\?P<\w+>)?)?"
    rf"(?P<item>{_CLASS}|\\[dDsSwW]|\.)(?:[+*]|\{{\d+,\}})(?(group)\))(?![?*+{{])"
)
_REFERS_BACK = re.compile(r"\\[1-9gGK]|\(\*|\(\?(?:P[=>]|[(&R\d+-])")


@attrs.frozen
class Pattern:
    """One pattern, compiled in two forms.

    Attributes:
        whole: It matches what the given pattern matches.
        undecided: It never matches, but is a partial match wherever more text could change what
            `whole` matches.
    """

    whole: Any
    undecided: Any


def compile_pattern(pattern: Any) -> Pattern:
    import regex  # It is slow to import, and most programs redact nothing.

    source, flags = getattr(pattern, "pattern", pattern), getattr(pattern, "flags", 0)
    if not isinstance(source, str):
        raise ConfigError(
            f"patterns to redact are regular expressions for text, not {type(pattern).__name__}"
        )
    if isinstance(pattern, re.Pattern):
        flags = sum(getattr(regex, name) for name in _FLAGS if flags & getattr(re, name))
    try:
        flags = regex.compile(source, flags).flags
    except regex.error as error:  # The pattern is not quoted, since it may be the secret itself.
        raise ConfigError(f"a pattern to redact is not a regular expression: {error}") from None
    is_verbose = bool(flags & regex.VERBOSE)
    skip = "" if is_verbose else _skip_of_leading_run(source)
    looking = _TOKEN.sub(_looking_ahead, source) + "\n" * is_verbose
    return Pattern(
        regex.compile(source + skip, flags), regex.compile(rf"(?>{looking})[\s\S](?!){skip}", flags)
    )


def _looking_ahead(token: re.Match[str]) -> str:
    count = _LOOKS_AHEAD.get(token[0])
    return rf"(?:(?=[\s\S]{{{count}}}|){token[0]})" if count else token[0]


def _skip_of_leading_run(source: str) -> str:
    r"""An alternative to append, which keeps the search of a long word linear.

    If `\w+@` fails at a word's first letter, it fails at all its others. The search would still
    read the rest of the word from each of them, so it is told to skip the word. Before `regex`
    2026.12.10 a skip made partial matches begin too early, which is why setup.cfg asks for that.
    """
    run, depth = _LEADING_RUN.match(source), 0
    if not run or _REFERS_BACK.search(source) or "[:" in run["item"]:
        return ""
    for token in _TOKEN.findall(source):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            return ""
    return f"|{run['edge'] or ''}{run['item']}+(*SKIP)(*FAIL)"
