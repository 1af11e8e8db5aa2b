"""What a decoder is: it tells the assembler what each frame said, and keeps no brackets."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from llmevents.formats.failures import error_from_body
from llmevents.grammar.assembler import Assembler
from llmevents.message import Citation

W = TypeVar("W", bound=msgspec.Struct)
Json = dict[str, Any]


class Wire(msgspec.Struct, gc=False):
    """The fields of a frame that we read. Others are skipped; a wrong type is `malformed`."""


class Decoder(ABC, Generic[W]):
    """Reads one attempt at one reply."""

    wire: type[W]
    # What a proper ending consists of.
    has_finish_reason: ClassVar[bool] = True
    has_end_marker: ClassVar[bool] = True
    ends_with_done: ClassVar[bool] = False
    # Whether content can follow the finish reason, and whether every call should have an id.
    finish_closes_content: ClassVar[bool] = True
    has_call_ids: ClassVar[bool] = True

    def __init__(self, assembler: Assembler) -> None:
        self.assembler = assembler
        self.attempt = assembler.attempt

    @classmethod
    @functools.cache
    def typed_decoder(cls) -> Callable[[bytes], Any]:
        """Bytes straight to a wire struct: several times faster than a dict."""
        return msgspec.json.Decoder(cls.wire).decode

    @staticmethod
    @abstractmethod
    def recognises(name: str, frame: Json) -> bool:
        """Whether this frame, or whole reply, can only be of this format."""

    @staticmethod
    def owns(name: str) -> bool:
        """Whether this is one of the format's own event names."""
        return False

    @abstractmethod
    def read(self, name: str, frame: W) -> None:
        """Tell `self.assembler` what the frame says."""

    def read_reply(self, body: Json) -> bool:
        """If `body` is a whole reply and not a chunk, tell `self.assembler` and return true."""
        return False

    def flush(self) -> None:
        """The stream has ended well: hand over whatever still waits for a closing frame."""

    def finalise(self) -> None:
        """The stream has ended, well or not: hand over what was put off for speed."""

    def identify(self, id: object, model: object) -> None:
        if id and isinstance(id, str) and not self.attempt.id:
            self.attempt.id = self.assembler.keep(id)
        if model and isinstance(model, str) and model != self.attempt.model:
            self.attempt.model = self.assembler.keep(model)

    def fail(self, body: object) -> None:
        self.assembler.fail(error_from_body(body))


def string(value: object) -> str:
    return value if isinstance(value, str) else ""


def count(usage: object, *path: str) -> int | None:
    """A token count. A strange one is no reason to lose an answer, so it counts as unreported."""
    for name in path:
        usage = usage.get(name) if isinstance(usage, dict) else None
    if isinstance(usage, float) and usage.is_integer():
        usage = int(usage)
    return usage if type(usage) is int and 0 <= usage < 2**53 else None


def first(*counts: int | None) -> int | None:
    """The first real count; else zero, if one says so."""
    return next((n for n in counts if n), 0 if 0 in counts else None)


def total(*counts: int | None) -> int | None:
    known = [n for n in counts if n is not None]
    return sum(known) if known else None


def to_citation(data: Json, *nested: object) -> Citation:
    """Providers name the same three things in many ways, at the top or one level down."""
    records = [record for record in (*nested, data) if isinstance(record, dict)]

    def pick(*names: str) -> str | None:
        return next((v for r in records for n in names if (v := string(r.get(n)))), None)

    return Citation(
        url=pick("url", "uri"),
        title=pick("title", "document_title", "filename"),
        text=pick("cited_text", "text", "content", "snippet", "summary"),
        data=data,
    )


class SplitInputUsage:
    """Running counts for providers whose input count leaves the cache out."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._input: list[int | None] = [None, None, None]

    def report(
        self, fresh: int | None, read: int | None, written: int | None, **others: int | None
    ) -> None:
        latest = [fresh, read, written]
        self._input = [first(new, old) for new, old in zip(latest, self._input, strict=True)]
        self._assembler.usage(
            final=False,
            input_tokens=total(*self._input),
            cache_read_tokens=self._input[1],
            cache_write_tokens=self._input[2],
            **others,
        )
