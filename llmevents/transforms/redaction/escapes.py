"""JSON's escapes, behind which a secret can hide."""

import json
import re

from llmevents.helpers import fix_surrogates

# The most levels of escaping, as in JSON inside JSON, that are decoded. What has more is replaced.
MAX_LEVELS = 10
_HIGH = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_UNFINISHED = r"\\(?:u[0-9a-fA-F]{0,3})?"
ESCAPE = re.compile(rf'{_HIGH}\\u[dD][c-fC-F][0-9a-fA-F]{{2}}|\\u[0-9a-fA-F]{{4}}|\\["\\/bfnrt]')
_OR_UNFINISHED = re.compile(rf"((?:{_HIGH})?{_UNFINISHED}\Z|{_HIGH}\Z)|{ESCAPE.pattern}")


def unescape(text: str) -> str:
    """Decode one level of escapes, and leave any other backslash as it is."""
    return ESCAPE.sub(lambda escape: fix_surrogates(json.loads(f'"{escape[0]}"')), text)


def split_unfinished(text: str) -> tuple[str, str]:
    """Split off the end of `text`, if more text could make an escape of it, or a longer one."""
    if "\\" in text[-12:]:
        for escape in _OR_UNFINISHED.finditer(text):
            if escape[1]:
                return text[: escape.start()], escape[1]
    return text, ""
