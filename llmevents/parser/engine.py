"""Joins framing, a decoder and the assembler, one frame at a time. No I/O, no threads."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import attrs
import msgspec

from llmevents import events as ev
from llmevents.errors import Failure, malformed, out_of_memory, over_limit
from llmevents.formats.decoder import Decoder
from llmevents.formats.failures import error_from_body, is_error_body
from llmevents.formats.framing import frames
from llmevents.formats.framing.sniff import SniffingFramer
from llmevents.formats.registry import FORMATS, check_format, decoder_for, sniff
from llmevents.grammar.assembler import Assembler
from llmevents.grammar.ending import judge_incomplete, truncated
from llmevents.grammar.toolcalls import all_parse
from llmevents.jsonvalue import loads_frame
from llmevents.masking import Masker
from llmevents.message import Message
from llmevents.outcome import ErrorInfo, ErrorKind, Observation, StopReason, Usage
from llmevents.parser.published import Published
from llmevents.policy import Policy
from llmevents.request import Request

_NOT_DECODED = (msgspec.DecodeError, UnicodeError, RecursionError)
_BAD_INPUT = (Failure, msgspec.ValidationError, UnicodeError, RecursionError)
_MAX_PLAIN_NAMES = 100


class Reader:
    """The engine behind `Parser` and `Stream`. Its events collect in `out`.

    `ask_retry` may answer an error with a delay. The reader then emits `retry`, sets
    `retry_delay`, and is ready for the next attempt's bytes.

    Whoever takes an event from `out` adds it to `published`. After any exception, `abort` can then
    end the stream.
    """

    def __init__(self, format: str | None, policy: Policy, stream_id: str) -> None:
        if not isinstance(policy, Policy):
            raise TypeError("policy must be a Policy, such as Policy.STRICT")
        self.format = format and check_format(format)
        self.policy = policy
        self.assembler = Assembler(stream_id, policy)
        self.out = self.assembler.out
        self.published = Published()
        self.request: Request | None = None
        self.provider: str | None = None
        self.model: str | None = None
        self.metadata: dict[str, Any] = {}
        self.request_id: str | None = None
        self.raw_frames = False
        self.decoded_chunks = False  # An SDK has read the wire, and swallowed the end marker.
        self.masker = Masker()
        self.ask_retry: Callable[[ErrorInfo, int], float | None] | None = None
        self.retry_delay: float | None = None
        self.done = False
        self._mid_step = False  # An exception leaves this set, and the assembler half changed.
        self._attempts = 1
        self._earlier_usage = Usage()
        self._begin_attempt()

    def start(self) -> None:
        if not self.assembler.seq:
            with self._step():
                self._emit_start()

    def read(self, frame: frames.Frame) -> None:
        """Read one frame. Bad input ends the stream, and raises nothing."""
        name, data = frame
        self._mid_step = True  # As `_step`, which costs too much for every frame.
        try:
            try:
                wire = self._decode(data) if name in self._plain_names else None
            except _NOT_DECODED:
                wire = None
            if wire is None:
                self._read_carefully(name, data)
            else:
                attempt = self._attempt
                attempt.frames += 1
                attempt.bytes += len(data)
                attempt.last_frame = "json"
                self._apply(name, wire)
            if self.assembler.stopping:
                self._conclude("end_marker")
        except _BAD_INPUT as error:
            self._end_with(self._as_failure(error))
        self._mid_step = False

    def close(self) -> None:
        """The body ended cleanly, and the framer's last frames have been read."""
        with self._step():
            try:
                self._conclude("clean_eof")
            except _BAD_INPUT as error:
                self._end_with(self._as_failure(error))

    def fail(self, error: ErrorInfo, outcome: str = "read_error") -> None:
        with self._step():
            self._end_with(Failure(error, outcome))

    def abort(self, error: Exception | None = None) -> None:
        """End the stream, unless it has ended: as cancelled, or as failed by an unexpected error.

        It may be called whatever an exception has interrupted, an earlier `abort` included.
        """
        failure = None if error is None else self._as_failure(error)
        if self._mid_step:
            self._close_from_published(failure)
        elif not self.done:
            self.start()
            with self._step():
                if failure:
                    self._end_with(failure)
                else:
                    self.assembler.end_blocks(broken=True)
                    self._emit_end("cancelled", StopReason.CANCELLED, None)

    def frames_before_failure(self) -> list[frames.Frame]:
        """A last frame that is whole but for its blank line did arrive, and may be the marker."""
        last = self.framer.close()
        whole = last[:1] == [(frames.UNTERMINATED, b"")] and not self.policy.strict_framing
        return last[1:2] if whole else []

    def message(self, reason: StopReason | None = None, error: ErrorInfo | None = None) -> Message:
        parts, sources = self.assembler.parts(), tuple(self.assembler.sources)
        told = Message("assistant", parts, stop_reason=reason, error=error, sources=sources)
        return self._with_details(told)

    def _with_details(self, message: Message) -> Message:
        """Adds what the wire has said of the reply, and no event has."""
        attempt = self._attempt
        return attrs.evolve(
            message,
            id=attempt.id,
            model=attempt.model or self.model,
            format=self.format,
            provider=self.provider,
            raw_stop_reason=attempt.raw_finish,
            usage=attempt.usage() if attempt.counts else self._earlier_usage,
        )

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        self._mid_step = True
        yield
        self._mid_step = False

    def _emit_start(self) -> None:
        self.assembler.token_limit = self.request.max_tokens if self.request else None
        metadata = dict(self.metadata)
        self.assembler.emit(ev.MessageStart, self.provider, self.model, self.request, metadata)

    # Frames

    def _begin_attempt(self) -> None:
        self.framer = SniffingFramer(self.policy.max_frame_bytes)
        self._attempt = self.assembler.attempt
        self._decoder: Decoder[Any] | None = None
        self._plain_names: set[str] = set()  # Frames of these names go straight to the decoder.
        self._first_object: dict[str, Any] | None = None
        self._looks_like: str | None = None
        if self.format:
            self._use(self.format)

    def _use(self, format: str) -> None:
        self.format = format
        self._decoder = decoder_for(format)(self.assembler)
        self._decode = self._decoder.typed_decoder()
        self._apply = self._decoder.read

    def _read_carefully(self, name: str, data: bytes) -> None:
        """Every frame but a plain one in the middle of a stream."""
        if name.startswith("\n"):
            self._read_notice(name, data)
            return
        attempt, text = self._attempt, data.strip()
        attempt.frames += 1
        attempt.bytes += len(data)
        if self.raw_frames:
            shown = self.masker.text(data.decode("utf-8", "replace"))
            self.assembler.emit(ev.RawFrame, self.masker.text(name) or None, shown)
        if name == "error":
            attempt.last_frame = "json" if text.startswith(b"{") else "not_json"
            self._read_error(data)
        elif text in (b"", b"null"):
            attempt.last_frame = "empty"
        elif text.startswith(b":"):
            attempt.last_frame = "comment"
            attempt.comments += 1
        elif text == frames.DONE:
            self._read_done()
        elif self._is_foreign(name, data):
            attempt.last_frame = "empty"
        else:
            self._read_json(name, data)

    def _is_own_name(self, name: str) -> bool:
        formats = [self.format] if self.format else FORMATS
        return name in ("", "message") or any(decoder_for(f).owns(name) for f in formats)

    def _is_foreign(self, name: str, data: bytes) -> bool:
        """An event type of some proxy's own is skipped, unless it wraps a frame that we know."""
        if self._is_own_name(name):
            return False
        try:
            body = loads_frame(data)
        except ValueError:
            return not data.lstrip().startswith(b"{") or name == "ping"
        return not (isinstance(body, dict) and (body.get("error") or sniff(name, body)))

    def _read_notice(self, notice: str, data: bytes) -> None:
        if notice == frames.COMMENT:
            self._attempt.comments += 1
            self._attempt.last_frame = "comment"
        elif notice == frames.PARTIAL:
            self._attempt.last_frame = "partial"
        elif notice == frames.OVERSIZE:
            raise over_limit("a frame", "max_frame_bytes", self.policy.max_frame_bytes)
        elif notice == frames.CORRUPT:
            self._attempt.last_frame = "not_json"
            raise malformed(data.decode("utf-8", "replace"))
        elif self.policy.strict_framing:
            self._attempt.last_frame = "partial"
            raise Failure(truncated("the last frame lacks its blank line"), "clean_eof")

    def _read_done(self) -> None:
        if self._decoder is None or self._decoder.ends_with_done:
            self._attempt.last_frame = "end_marker"
            self.assembler.end_marker()
        else:
            self._attempt.last_frame = "empty"

    def _read_error(self, data: bytes) -> None:
        try:
            body = loads_frame(data)
        except ValueError:
            body = data.decode("utf-8", "replace")
        if self._decoder and isinstance(body, dict) and self._decoder.recognises("", body):
            self._apply("", msgspec.convert(body, self._decoder.wire))  # For its usage.
        self.assembler.fail(error_from_body(body))

    def _read_json(self, name: str, data: bytes) -> None:
        self._attempt.last_frame = "not_json"
        try:
            if self.policy.strict_framing:
                data.decode()
            body = loads_frame(data)
        except UnicodeDecodeError:
            raise malformed("a frame is not valid UTF-8") from None
        except ValueError:
            raise malformed(f"a frame is not JSON: {data.decode('utf-8', 'replace')}") from None
        self._attempt.last_frame = "json"
        if isinstance(body, list) and body and isinstance(body[0], dict) and body[0].get("error"):
            body = body[0]
        if not isinstance(body, dict):
            raise malformed(f"a frame is not a JSON object: {data.decode('utf-8', 'replace')}")
        if self._attempt.saw_reply or not self._read_opening(name, body):
            assert self._decoder is not None
            self._apply(name, msgspec.convert(body, self._decoder.wire))
        if self.framer.is_json and self._attempt.frames == 1:
            self.assembler.merge_deltas()
        plain = self._attempt.saw_reply and not (self.raw_frames or self.policy.strict_framing)
        if plain and self._is_own_name(name) and len(self._plain_names) < _MAX_PLAIN_NAMES:
            self._plain_names.add(name)

    def _read_opening(self, name: str, body: dict[str, Any]) -> bool:
        """Until the reply begins, a frame may name the format, be an error, or be all of it."""
        format = sniff(name, body)
        if format is None and is_error_body(body):
            self.assembler.fail(error_from_body(body))
            return True
        if body.get("type") != "ping":
            self._first_object = self._first_object or body
            self._looks_like = self._looks_like or format
        if self._decoder is None and format:
            self._use(format)
        if self._decoder is None:
            return True
        if self.framer.is_json and self._attempt.frames == 1 and self._decoder.read_reply(body):
            self._attempt.whole_reply = self._attempt.saw_reply = True
            self.assembler.end_marker()
            return True
        return False

    def _as_failure(self, error: Exception) -> Failure:
        if isinstance(error, Failure):
            return error
        if isinstance(error, RecursionError):
            return over_limit(
                "the nesting of a frame", "max_json_depth", self.policy.max_json_depth
            )
        if isinstance(error, msgspec.ValidationError | UnicodeError):
            return malformed(f"a frame has the wrong shape for {self.format}: {error}")
        if isinstance(error, MemoryError):
            return out_of_memory()
        return malformed(
            f"{error!r} stopped llmevents, which is a bug in it unless a signal handler raised that"
        )

    # Endings

    def _close_from_published(self, failure: Failure | None) -> None:
        """Drop the events of the interrupted step, and end what subscribers know to be open."""
        published, assembler = self.published, self.assembler
        self.out.clear()
        if published.last is None:
            assembler.seq = 0
            self._emit_start()
            published.add(self.out[0])
        error = self.masker.error(failure.error) if failure else None
        outcome = failure.outcome if failure else "cancelled"
        try:
            closing = published.closing_events(assembler.text_of, error, outcome)
        except MemoryError:  # An end without its text is better than no end.
            closing = published.closing_events(lambda block: "", error, outcome)
        for event in closing:
            if isinstance(event, ev.MessageEnd):
                parts = map(assembler.with_provider_data, count(), event.message.parts)
                message = self._with_details(attrs.evolve(event.message, parts=parts))
                event = attrs.evolve(event, message=message)
            self.out.append(event)
        self.done, self._mid_step = True, False

    def _conclude(self, outcome: str) -> None:
        assembler, attempt = self.assembler, self._attempt
        if assembler.failure:
            raise assembler.failure
        if not attempt.saw_reply or self._decoder is None:
            raise self._no_reply(outcome)
        if not self._ended_properly(self._decoder):
            seen = self._observe(outcome)
            if error := judge_incomplete(self.policy, seen, assembler.has_content):
                raise Failure(error, outcome)
        self._decoder.flush()
        if assembler.failure:
            raise assembler.failure
        assembler.end_blocks(broken=False)
        if fault := assembler.call_fault or self._strict_call_fault(self._decoder):
            raise Failure(ErrorInfo(ErrorKind.INVALID_TOOL_CALL, fault), outcome)
        self._emit_end(outcome, assembler.stop_reason(), None)

    def _ended_properly(self, decoder: Decoder[Any]) -> bool:
        attempt = self._attempt
        if attempt.whole_reply:
            return True
        finished = attempt.finish is not None or not decoder.has_finish_reason
        marked = attempt.saw_end_marker or not decoder.has_end_marker
        if self.decoded_chunks and attempt.finish is not None:
            return True
        return finished and marked and attempt.last_frame != "partial"

    def _no_reply(self, outcome: str) -> Failure:
        attempt = self._attempt
        if attempt.last_frame == "partial":
            return Failure(truncated("the stream ended in the middle of a frame"), outcome)
        if not (self._first_object or attempt.saw_end_marker):
            return Failure(truncated("the stream ended before the reply began"), outcome)
        if self._looks_like not in (None, self.format):
            detail = f"this is not {self.format}, but looks like format={self._looks_like!r}"
        elif self._looks_like or not self._first_object:
            detail = "the stream holds no reply: none of its frames has choice 0"
        else:
            expected = self.format or "any known format"
            detail = f"this is not {expected}: its first frame has {list(self._first_object)[:8]}"
        return Failure(ErrorInfo(ErrorKind.MALFORMED, detail), outcome)

    def _strict_call_fault(self, decoder: Decoder[Any]) -> str | None:
        if not self.policy.strict_tool_calls:
            return None
        calls = [call for call in self.assembler.calls if call.arguments is not None]
        finish = self._attempt.finish
        if calls and finish in (StopReason.LENGTH, StopReason.CONTENT_FILTER):
            return f"the reply has tool calls, but was stopped by {finish}"
        if finish is StopReason.TOOL_CALLS and not calls:
            return "the finish reason promises a tool call, but there is none"
        if decoder.has_call_ids and not all(call.wire_id for call in calls):
            return "a tool call has no id"
        return None

    def _end_with(self, failure: Failure) -> None:
        assembler, attempt = self.assembler, self._attempt
        if self._decoder:
            self._decoder.finalise()
        error = attrs.evolve(
            failure.error,
            retryable=failure.error.retryable and not attempt.has_final_usage,
            request_id=failure.error.request_id or self.request_id,
        )
        error = self.masker.error(error)
        if error.retryable and self.ask_retry and not (assembler.blocks or assembler.sources):
            self.retry_delay = self.ask_retry(error, self._attempts)
            if self.retry_delay is not None:
                assembler.emit(ev.Retry, self._attempts, self.retry_delay, error)
                self._attempts += 1
                self._earlier_usage = self.message().usage
                assembler.begin_attempt()
                self._begin_attempt()
                return
        assembler.end_blocks(broken=True)
        self._emit_end(failure.outcome, StopReason.ERROR, error)

    def _emit_end(self, outcome: str, reason: StopReason, error: ErrorInfo | None) -> None:
        if self._decoder:
            self._decoder.finalise()
        self.done = True
        self.assembler.emit(
            ev.MessageEnd, self.message(reason, error), self._observe(outcome), dict(self.metadata)
        )

    def _observe(self, outcome: str) -> Observation:
        attempt, decoder = self._attempt, self._decoder
        closes = decoder is not None and decoder.finish_closes_content
        marker_is_last = attempt.saw_end_marker and not attempt.whole_reply
        return Observation(
            outcome=outcome,
            frames=attempt.frames,
            bytes=attempt.bytes,
            comments=attempt.comments,
            saw_end_marker=attempt.saw_end_marker,
            saw_usage=bool(attempt.counts),
            finish=attempt.finish,
            finish_frames=attempt.finish_frames,
            last_frame="end_marker" if marker_is_last else attempt.last_frame,
            multiple_choices=attempt.multiple_choices,
            tool_fragments=attempt.tool_fragments,
            tool_argument_bytes=attempt.tool_argument_bytes,
            tool_arguments_valid=all_parse(self.assembler.calls),
            fragment_after_finish=self.assembler.fragment_after_finish,
            content_closed=closes and attempt.finish is not None,
            attempts=self._attempts,
        )
