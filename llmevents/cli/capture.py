"""Undoes what shells and curl add to a saved response."""

import codecs
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from llmevents.runtime.http_errors import http_error
from llmevents.runtime.source import READ_SIZE
from llmevents.values.errors import Failure, malformed
from llmevents.values.jsonvalue import encoding_of

_MAX_HEADERS = 65536
_STATUS = re.compile(rb"HTTP/[\d.]+ (\d{3})([^\r\n]*)")
_BLANK_LINE = re.compile(rb"\r*\n\r*\n|\r\r(?!\n)")


def read_capture(file: Any) -> Iterator[bytes]:
    """The response body, as promptly as the file gives it."""
    chunks = _to_utf8(iter(lambda: file.read1(READ_SIZE), b""))
    head, status, reason = b"", 200, b""
    while True:
        head = _fill(head, chunks, lambda data: len(data.lstrip()) >= 8)
        text = head.removeprefix(codecs.BOM_UTF8).lstrip()
        if not text.startswith(b"HTTP/"):
            break
        # `curl -i` prints one set of headers for each proxy, redirect and "100 Continue".
        head = _fill(text, chunks, lambda d: bool(_BLANK_LINE.search(d)) or len(d) > _MAX_HEADERS)
        line, end = _STATUS.match(head), _BLANK_LINE.search(head)
        if not line or not end:
            raise malformed("the capture has HTTP headers that never end")
        head, status, reason = head[end.end() :], int(line[1]), line[2].strip()
    if status >= 300:
        body = _fill(head, chunks, lambda data: len(data) > _MAX_HEADERS)
        raise Failure(http_error(status, reason.decode("latin-1"), {}, body), "http_error")
    if head.startswith(b"\x1f\x8b"):
        raise malformed("the capture is gzipped: pipe it through gunzip, or give curl --compressed")
    yield head
    yield from chunks


def _fill(head: bytes, chunks: Iterator[bytes], enough: Callable[[bytes], bool]) -> bytes:
    """`head` with more chunks added, until it is `enough` or there are no more."""
    while not enough(head) and (more := next(chunks, None)) is not None:
        head += more
    return head


def _to_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Return the chunks in UTF-8, since PowerShell's `>` writes UTF-16."""
    head = _fill(b"", chunks, lambda data: len(data) >= 4)
    everything = itertools.chain([head], chunks)
    if (encoding := encoding_of(head)).startswith("utf-8"):
        return everything
    return (text.encode() for text in codecs.iterdecode(everything, encoding, "replace"))
