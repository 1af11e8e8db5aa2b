"""The keys that this process has made calls with, which are masked in all that it publishes.

A key turns up in unexpected places: a tool reads `.env`, an exception quotes a URL, or one model
repeats the key of another. So each is remembered for the whole process, and not for its own call.
What is sent to a provider, and the reply that the application gets back, are never changed.
"""

import copy
import logging
import operator
import os
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, TypeVar

import attrs
import msgspec

from llmevents.values.secret_set import HEAD, MASK, SecretSet, replaced

_T = TypeVar("_T")

_MOST_KEYS = 10_000  # Beyond this many, the one that was used longest ago is forgotten.
# A shorter secret, such as a placeholder key, may be an ordinary word of the conversation.
_KEY = re.compile(r"\S{12,8192}|(?=.*\d)\S{8,11}")
# At the end of a text, a shorter beginning of a key is mostly its vendor's prefix, and is kept.
_TELLING_PART = 12
_ESCAPED_HEAD = 48  # Spelt with escapes, a key's first characters take at most this many.

known = SecretSet()
_by_use: OrderedDict[str, None] = OrderedDict()
# These records, by `id()`, cannot change and hold no known key. A new key replaces the whole table.
searched: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit the lock while another thread holds it.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def remember(secrets: Iterable[str]) -> None:
    global searched
    with _lock:
        for key in filter(_KEY.fullmatch, secrets):
            if key in _by_use:
                _by_use.move_to_end(key)
                continue
            known.add(key)
            searched = weakref.WeakValueDictionary()
            _by_use[key] = None
            if len(_by_use) > _MOST_KEYS:
                known.remove(_by_use.popitem(last=False)[0])


def without_keys(record: _T) -> _T:
    """An event, a request or the like, or a copy of it if it holds a key."""
    if not known:
        return record
    try:  # One search of the whole record is much faster than a walk through its fields.
        text = msgspec.json.encode(record).decode()
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError):
        return _masked(record)  # type: ignore[no-any-return]
    # A file's bytes are base64 in that text, so the search cannot see into them.
    return _masked(record) if '"data":"' in text or known.find(text) else record


def _masked(value: Any) -> Any:
    """Return `value` itself if nothing in it changes."""
    if isinstance(value, str):
        return known.mask(value)
    if isinstance(value, bytes):
        text = value.decode("latin-1")
        return value if (masked := known.mask(text)) is text else masked.encode("latin-1")
    if isinstance(value, dict):
        old = [item for pair in value.items() for item in pair]
        new = _masked(old)
        return value if new is old else dict(zip(new[::2], new[1::2], strict=True))
    if isinstance(value, list | tuple):
        items = list(map(_masked, value))
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    if attrs.has(cls := type(value)):
        for field in attrs.fields(cls):
            if (new := _masked(old := getattr(value, field.name))) is not old:
                value = copy.copy(value)
                object.__setattr__(value, field.name, new)
    return value


class KeyFilter:
    """Masks the keys in one text as it arrives.

    Text is held back only once it has the first `HEAD` characters of a key, so the usual delta
    passes unchanged. Fewer characters than that may therefore be published ahead of the mask.
    """

    def __init__(self) -> None:
        self._seen = ""  # This is the end of the published text, followed by all that is held.
        self._held = 0
        self._begun = 0  # So many characters at the end of `_seen` are the beginning of a key.

    def feed(self, text: str) -> str:
        """Return what can be published now. That is `text` itself, unless a key is near."""
        window = self._seen + text
        heads, is_escaped = known.few_heads, "\\" in window or "%" in window or "&" in window
        if heads is not None and not is_escaped:  # This is the usual case, and runs once a token.
            for head in heads:
                if head in window:
                    break
            else:
                self._seen = window[1 - HEAD :]
                return text
        published, stop = len(self._seen) - self._held, known.unfinished(window)
        spans = [span for span in known.find(window) if span[0] < stop]
        end = max([published, stop, *(span[1] for span in spans)])
        context = _ESCAPED_HEAD if is_escaped else HEAD - 1
        self._seen = window[max(0, min(stop, len(window) - context)) :]
        self._held, self._begun = len(window) - end, len(window) - stop
        shown = replaced(window[:end], spans, published)
        return text if shown == text and not self._held else shown

    def flush(self) -> str:
        """Return what is held. More text may follow, and the rest of a key is then masked too."""
        held, self._held = self._seen[len(self._seen) - self._held :], 0
        is_telling = self._begun >= _TELLING_PART or known.find(self._seen[-self._begun :])
        return MASK if held and is_telling else held


def mask_logs_of(name: str) -> None:
    """Mask the keys in a logger's messages, and in the tracebacks that come with them."""
    logging.getLogger(name).addFilter(_mask_record)


def _mask_record(record: logging.LogRecord) -> bool:
    if known:
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        text = f"{record.getMessage()}\n{trace}"
        if known.find(text):
            record.msg, record.args, record.exc_info = known.mask(text).rstrip(), None, None
    return True


for _name in ("llmevents", "llmevents.relay", "llmevents.web"):
    mask_logs_of(_name)
