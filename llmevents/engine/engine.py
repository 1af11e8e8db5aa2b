"""The engine: the bytes of a reply go in, and events come out. It does no I/O.

Its user gives it input with `receive` and `receive_end`, and then calls `next_event` until that
returns `None`. Frames are read one at a time, and only when no event is waiting, so a cancel takes
effect at the next frame however much has been received:

    bytes --framer--> frames --decoder--> facts --assembler--> events

The framer is chosen from the first bytes. The decoder is given, or chosen from the first frames.
An engine is in one of these states:

    new         The first event is `message_start`, which needs no input.
    opening     No frame of a reply has come yet. Each frame is examined as plain JSON, since it may
                be an error, a whole reply, or the first sign of the format.
    streaming   Once there is content, a frame whose name has been seen before goes straight to the
                decoder, unless `raw_frames` or strict framing is on. The name of most formats'
                frames is "".
    done        `message_end` has been made, and all further input is ignored.

When an attempt fails before any block has opened, the engine asks the client whether it will try
again. If so it makes a `retry` event and goes back to "opening". The next bytes are a new body.

An exception can come between any two instructions, since signal handlers raise them and memory runs
out. The assembler may then be half changed: it may have opened a block, say, and not yet made the
start event. So the engine notes which events it has handed out. After an interrupted step, `cancel`
and `fail` ignore the assembler's state, and make the closing events from those notes. They do the
same if nothing has been handed out at all, since `message_start` is then owed too.

There is no lock. One thread at a time uses an engine, but any thread may call `message`.
"""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from time import monotonic, time
from typing import Any

import attrs
import msgspec

from llmevents.engine.assembler import Assembler
from llmevents.engine.ending import judge_incomplete, truncated, with_cancellation
from llmevents.engine.fold import Fold
from llmevents.engine.toolcalls import all_parse
from llmevents.formats.decoder import Decoder
from llmevents.formats.failures import error_from_body, is_error_body
from llmevents.formats.framing.frames import DONE, Frame, Notice
from llmevents.formats.framing.sniff import SniffingFramer
from llmevents.formats.registry import FORMATS, check_format, decoder_for, sniff
from llmevents.formats.unread import find_text
from llmevents.values import events as ev
from llmevents.values import keys
from llmevents.values.errors import (
    ConfigTypeError,
    Failure,
    check_type,
    malformed,
    out_of_memory,
    over_limit,
    subscriber_error,
)
from llmevents.values.jsonvalue import loads_frame, plain_copy
from llmevents.values.masking import Masker
from llmevents.values.message import Message
from llmevents.values.outcome import ErrorInfo, ErrorKind, Observation, StopReason, Usage
from llmevents.values.policy import Policy
from llmevents.values.request import Request

_DELTAS = frozenset({ev.TextDelta, ev.ThinkingDelta, ev.ToolCallDelta})
_NOT_DECODED = (msgspec.DecodeError, UnicodeError, RecursionError)
_BAD_INPUT = (Failure, msgspec.ValidationError, UnicodeError, RecursionError)
_MAX_KNOWN_NAMES = 100


@attrs.define(kw_only=True)
class CallInfo:
    """What the engine knows of the call whose reply it reads. The defaults are for a bare body.

    Attributes:
        request: For `message_start`.
        masker: Removes the call's credentials from errors and raw frames.
        prepare_retry: Given a failure and the number of the attempt, the client gets ready
            for another, and returns the seconds until then. `None` means that there will be none.
        keep_alive_timeout: Seconds for which bytes may keep coming without causing an event.
        request_id: The provider's id for the attempt. Whoever reads the headers sets it.
        server: For `message_start`.
        tapped: For `message_start`.
        was_sent: False until the request may have left, which `Observation.attempts` reports.
        reply_data: What the client adds to the reply's provider data.
    """

    request: Request | None = None
    masker: Masker = attrs.Factory(Masker)
    prepare_retry: Callable[[ErrorInfo, int], float | None] | None = None
    keep_alive_timeout: float | None = None
    request_id: str | None = None
    server: str | None = None
    tapped: bool = False
    was_sent: bool = True
    reply_data: dict[str, Any] = attrs.Factory(dict)


def new_stream_id(given: str | None = None, keyword: str = "stream_id") -> str:
    if given is None:
        return uuid.uuid4().hex
    if not isinstance(given, str) or not given:
        raise ConfigTypeError(f"{keyword} must be a non-empty string, not {given!r}")
    return given


class Engine:
    """Reads one reply.

    `parent_id` and `parent_tool` go on `message_start`. `call` describes the call that the reply
    answers. The other arguments are those of `Stream`.

    Attributes:
        last: The event that `next_event` gave last. A caller that was interrupted finds it here.
    """

    def __init__(
        self,
        format: str | None,
        policy: Policy,
        stream_id: str | None,
        *,
        call: CallInfo | None = None,
        provider: str | None = None,
        model: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        raw_frames: bool = False,
        parent_id: str | None = None,
        parent_tool: int | None = None,
    ) -> None:
        check_type("policy", policy, Policy, "a Policy, such as Policy.STRICT")
        self.stream_id = new_stream_id(stream_id)
        self.last: ev.Event | None = None
        self._format = format and check_format(format)
        self._policy = policy
        self._call = call or CallInfo()
        self._hides_keys = call is not None  # A bare `Parser` publishes nothing.
        self._provider, self._model = provider, model
        self._metadata = keys.without_keys(plain_copy("metadata", metadata))
        self._raw_frames = raw_frames
        self._parent_id, self._parent_tool = parent_id, parent_tool
        request = self._call.request
        self._assembler = Assembler(self.stream_id, policy, request.max_tokens if request else None)
        self._events = self._assembler.events  # The assembler appends, and `next_event` takes.
        self._end_made = False
        self._mid_step = False  # An exception that interrupts a step leaves this set.
        # An SDK swallows the end marker, or closes the response before it comes.
        self._end_marker_optional = False
        self._attempts = 1
        self._earlier_usage = Usage()
        # These are the notes on what has been handed out. Of deltas they keep only the length for
        # each block, since the assembler has the text already.
        self._handed_out: dict[int, ev.Event] = {}
        self._lengths: defaultdict[int, int] = defaultdict(int)
        # These four are for `_check_progress`.
        self._raw_frame_count = 0
        self._last_at_receive: ev.Event | None = None
        self._progress = 0  # This counts the events that were not raw frames, at the last check.
        self._quiet_since = 0.0
        self._begin_attempt()
        self._frames: Iterator[Frame] = iter(())  # They have been received, and not yet read.
        # This is what to do once those frames are read: make `message_start`, check for progress,
        # or deal with the body's end, which is clean or a failure.
        self._after_frames: Callable[[], None] | None = self._emit_start

    def receive(self, data: bytes | Frame) -> None:
        """More of the body, split anywhere, or one frame that an SDK has decoded.

        Call it only after `next_event` has returned `None`.
        """
        if isinstance(data, bytes):
            # After the first bytes, `feed` is the chosen framer's own: mostly `SseFramer.feed`.
            self._frames = iter(self._framer.feed(data))
        else:
            self._frames, self._end_marker_optional = iter([data]), True
        # If the chunk before this one made no event, the server may be sending only keep-alives.
        if self.last is self._last_at_receive or self._raw_frames:
            self._after_frames = self._check_progress
        self._last_at_receive = self.last

    def receive_end(self, failure: Failure | None = None) -> None:
        """The body has ended: cleanly, or because reading it failed."""
        frames = self._framer.close()
        if failure is None:
            self._frames, self._after_frames = iter(frames), lambda: self._conclude("clean_eof")
            return
        # A last frame that lacks only its blank line did arrive, and it may be the end marker.
        whole = frames[:1] == [(Notice.UNTERMINATED, b"")] and not self._policy.strict_framing
        self._frames = iter(frames[1:2] if whole else [])
        self._after_frames = lambda: self._end_with(failure)

    def receive_close(self) -> None:
        """Another client has stopped reading. After the finish reason, the reply is whole."""
        self._frames, self._after_frames = iter(()), self._conclude_early

    def next_event(self) -> ev.Event | None:
        """The next event. `None` if more input is needed, or after `message_end`.

        Bad input raises nothing. It ends the stream with an error.
        """
        events = self._events
        self._mid_step = True
        if not (events or self._end_made):
            try:
                for name, data in self._frames:
                    # `_parse` is msgspec, and turns the JSON into the format's struct. `_decode`
                    # is the decoder's `read`, in `formats/<format>/decode.py`.
                    try:
                        wire = self._parse(data) if name in self._known_names else None
                    except _NOT_DECODED:
                        wire = None
                    if wire is None:
                        self._examine(name, data)
                    else:
                        attempt = self._attempt
                        attempt.frames += 1
                        attempt.bytes += len(data)
                        attempt.last_frame = "json"
                        self._decode(name, wire)
                    if self._assembler.at_last_frame:
                        self._conclude("end_marker")
                    if events:
                        break
                else:
                    action, self._after_frames = self._after_frames, None
                    if action:
                        action()
            except _BAD_INPUT as error:
                self._end_with(self._as_failure(error))
        event: Any = events.popleft() if events else None
        # The notes and `last` change in one statement, which no signal handler can split.
        if type(event) in _DELTAS:
            length = self._lengths[event.block] + len(event.delta)
            self._lengths[event.block], self.last = length, event
        elif type(event) is ev.RawFrame:
            self._raw_frame_count, self.last = self._raw_frame_count + 1, event
        elif event:
            self._handed_out[event.seq], self.last = event, event
        self._mid_step = False
        return event  # type: ignore[no-any-return]

    def cancel(self, error: Exception | None = None) -> None:
        """Read no more frames, and make the closing events. `next_event` then gives them.

        The stream ends as cancelled, or as failed if it was a subscriber's `error` that cancelled
        it. That also changes a `message_end` which has been made but not handed out. Calling it
        again does no harm, and a driver does so before each closing event.
        """
        had_ended = self._end_made
        self._end_now(None)
        if (
            (had_ended or error)
            and self._events
            and isinstance(end := self._events[-1], ev.MessageEnd)
        ):
            cause = self._call.masker.error(subscriber_error(error)) if error else None
            self._events[-1] = with_cancellation(end, cause)

    def fail(self, error: Exception) -> None:
        """As `cancel`, for an unexpected exception. The stream fails, unless it has ended."""
        self._end_now(self._as_failure(error))

    @property
    def end(self) -> ev.MessageEnd | None:
        """The `message_end`, once it has been handed out."""
        return self.last if isinstance(self.last, ev.MessageEnd) else None

    def message(self) -> Message:
        """The reply as far as its events have been handed out, but with no stop reason."""
        return self._with_wire_details(self._fold(self._assembler.text_so_far).message())

    def with_keys(self, published: Message) -> Message:
        """The final message as the application gets it, in which no key is masked."""
        real = self._assembler.hider and self._assembler.hider.real
        if not real:
            return published
        return attrs.evolve(real, stop_reason=published.stop_reason, error=published.error)

    def _start_event(self, stream_id: str, seq: int, time: float) -> ev.MessageStart:
        return ev.MessageStart(
            stream_id,
            seq,
            time,
            self._provider,
            self._model,
            self._call.request,
            dict(self._metadata),
            parent_id=self._parent_id,
            parent_tool=self._parent_tool,
            server=self._call.server,
            tapped=self._call.tapped,
        )

    def _emit_start(self) -> None:
        self._assembler.emit(self._start_event)

    # Reading frames

    def _begin_attempt(self) -> None:
        self._attempt = self._assembler.attempt
        self._framer = SniffingFramer(self._policy.max_frame_bytes)
        self._frames, self._after_frames = iter(()), None
        self._decoder: Decoder[Any] | None = None
        self._known_names: set[object] = set()  # Frames of these names go straight to the decoder.
        self._first_object: dict[str, Any] | None = None
        self._looks_like: str | None = None
        self._unread_field: str | None = None  # It had text, and yet the reply has no content.
        if self._format:
            self._use(self._format)

    def _check_progress(self) -> None:
        """Fail if only keep-alives have come for too long. They reset a socket's own timeout."""
        progress, limit = self._assembler.seq - self._raw_frame_count, self._call.keep_alive_timeout
        if progress != self._progress:
            self._progress, self._quiet_since = progress, monotonic()
        elif limit and monotonic() - self._quiet_since > limit:
            detail = f"the server sent nothing but keep-alives for {limit:g} s"
            raise Failure(ErrorInfo(ErrorKind.TIMEOUT, detail, retryable=True), "read_error")

    def _use(self, format: str) -> None:
        self._format = format
        self._decoder = decoder_for(format)(self._assembler)
        self._parse = self._decoder.typed_decoder()
        self._decode: Callable[[Any, Any], None] = self._decoder.read

    def _examine(self, name: str | Notice, data: bytes) -> None:
        """Read a frame that is not known to be an ordinary one, or that msgspec has refused."""
        if isinstance(name, Notice):
            self._read_notice(name, data)
            return
        attempt, text = self._attempt, data.strip()
        # A session may add a key as it sends the request, so this waits for the first frame.
        if self._hides_keys and not attempt.frames and keys.known:
            self._assembler.hide_keys()
        attempt.frames += 1
        attempt.bytes += len(data)
        if self._raw_frames:
            shown = self._call.masker.text(data.decode("utf-8", "replace"))
            self._assembler.emit(ev.RawFrame, self._call.masker.text(name) or None, shown)
        if name == "error":
            attempt.last_frame = "json" if text.startswith(b"{") else "not_json"
            self._read_error(data)
        elif text in (b"", b"null"):
            attempt.last_frame = "empty"
        elif text.startswith(b":"):
            attempt.last_frame = "comment"
            attempt.comments += 1
        elif text == DONE:
            self._read_done()
        elif self._is_foreign(name, data):
            attempt.last_frame = "empty"
        else:
            self._read_json(name, data)

    def _is_own_name(self, name: str) -> bool:
        formats = [self._format] if self._format else FORMATS
        return name in ("", "message") or any(decoder_for(f).owns(name) for f in formats)

    def _is_foreign(self, name: str, data: bytes) -> bool:
        """Whether this frame is a proxy's own, and holds neither an error nor part of a reply."""
        if self._is_own_name(name):
            return False
        try:
            body = loads_frame(data)
        except ValueError:
            return not data.lstrip().startswith(b"{") or name == "ping"
        return not (isinstance(body, dict) and (body.get("error") or sniff(name, body)))

    def _read_notice(self, notice: Notice, data: bytes) -> None:
        if notice is Notice.COMMENT:
            self._attempt.comments += 1
            self._attempt.last_frame = "comment"
        elif notice is Notice.PARTIAL:
            self._attempt.last_frame = "partial"
        elif notice is Notice.OVERSIZE:
            raise over_limit("a frame", "max_frame_bytes", self._policy.max_frame_bytes)
        elif notice is Notice.CORRUPT:
            self._attempt.last_frame = "not_json"
            raise malformed(data.decode("utf-8", "replace"))
        elif self._policy.strict_framing:
            self._attempt.last_frame = "partial"
            raise Failure(truncated("the last frame lacks its blank line"), "clean_eof")

    def _read_done(self) -> None:
        if self._decoder is None or self._decoder.ends_with_done:
            self._attempt.last_frame = "end_marker"
            self._assembler.end_marker()
        else:
            self._attempt.last_frame = "empty"

    def _read_error(self, data: bytes) -> None:
        try:
            body = loads_frame(data)
        except ValueError:
            body = data.decode("utf-8", "replace")
        if self._decoder and isinstance(body, dict) and self._decoder.recognises("", body):
            self._decode("", msgspec.convert(body, self._decoder.wire))  # It may have usage.
        self._assembler.provider_error(error_from_body(body))

    def _read_json(self, name: str, data: bytes) -> None:
        self._attempt.last_frame = "not_json"
        try:
            if self._policy.strict_framing:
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
            self._decode(name, msgspec.convert(body, self._decoder.wire))
        if self._framer.is_json and self._attempt.frames == 1:
            self._assembler.merge_deltas()
        has_content = self._attempt.saw_reply and self._assembler.has_content
        if self._decoder and not (self._assembler.blocks or self._unread_field):
            self._unread_field = find_text(body, self._decoder.content_fields)
        is_fast = has_content and not (self._raw_frames or self._policy.strict_framing)
        if is_fast and self._is_own_name(name) and len(self._known_names) < _MAX_KNOWN_NAMES:
            self._known_names.add(name)

    def _read_opening(self, name: str, body: dict[str, Any]) -> bool:
        """Examine a frame from before the reply. True if the decoder need not read it."""
        format = sniff(name, body)
        if format is None and is_error_body(body):
            self._assembler.provider_error(error_from_body(body))
            return True
        if body.get("type") != "ping":
            self._first_object = self._first_object or body
            self._looks_like = self._looks_like or format
        if self._decoder is None and format:
            self._use(format)
        if self._decoder is None:
            return True
        if self._framer.is_json and self._attempt.frames == 1 and self._decoder.read_reply(body):
            self._attempt.whole_reply = self._attempt.saw_reply = True
            self._assembler.end_marker()
            return True
        return False

    def _as_failure(self, error: Exception) -> Failure:
        if isinstance(error, Failure):
            return error
        if isinstance(error, RecursionError):
            return over_limit(
                "the nesting of a frame", "max_json_depth", self._policy.max_json_depth
            )
        if isinstance(error, msgspec.ValidationError | UnicodeError):
            return malformed(f"a frame has the wrong shape for {self._format}: {error}")
        if isinstance(error, MemoryError):
            return out_of_memory()
        return malformed(
            f"{error!r} stopped llmevents, which is a bug in it unless a signal handler raised that"
        )

    # Ending the stream

    def _end_now(self, failure: Failure | None) -> None:
        """Make the closing events. This is safe after any interrupt, even one in this method."""
        if self._mid_step or (self.last is None and not self._end_made):
            self._end_from_notes(failure)
        elif not self._end_made:  # This is the usual case.
            self._mid_step = True
            if failure:
                self._end_with(failure)
            else:
                self._emit_cancelled()
        self._mid_step = False

    def _end_from_notes(self, failure: Failure | None) -> None:
        """Drop the events that have not been handed out, and end what is known to be open."""
        self._mid_step = True
        error = self._call.masker.error(failure.error) if failure else None
        outcome = failure.outcome if failure else "cancelled"
        start = self._start_event(self.stream_id, 0, time())
        self._events.clear()
        try:
            closing = self._fold(self._assembler.text_so_far).close(error, outcome, start)
        except MemoryError:  # An end without its text is better than no end.
            closing = self._fold(lambda block: "").close(error, outcome, start)
        for event in closing:
            if isinstance(event, ev.MessageEnd):
                message = keys.without_keys(self._with_wire_details(event.message))
                attempts = event.observation.attempts * self._call.was_sent
                seen = attrs.evolve(event.observation, attempts=attempts)
                event = attrs.evolve(event, message=message, observation=seen)
            self._events.append(event)
        self._end_made = True

    def _fold(self, text_of: Callable[[int], str]) -> Fold:
        """Add up the events that have been handed out. `text_of` gives a block's text, or more."""
        fold = Fold()
        for event in self._handed_out.copy().values():
            fold.add(event)
        for block, length in self._lengths.copy().items():
            if fold.is_open(block):
                fold.write(block, text_of(block)[:length])
        fold.last = self.last
        return fold

    def _conclude(self, outcome: str) -> None:
        """The body has no more frames. End the stream, or raise `Failure` if it is not whole."""
        assembler, attempt = self._assembler, self._attempt
        if assembler.failure:
            raise assembler.failure
        if not attempt.saw_reply or self._decoder is None:
            raise self._no_reply(outcome)
        assembler.body_ended()
        if not self._ended_properly(self._decoder):
            seen = self._observe(outcome)
            trusts_marker = self._decoder.may_omit_finish
            if error := judge_incomplete(self._policy, seen, assembler.has_content, trusts_marker):
                raise Failure(error, outcome)
        self._decoder.on_accepted_end()
        if assembler.failure:
            raise assembler.failure
        assembler.end_blocks(broken=False)
        if fault := assembler.call_fault or self._strict_call_fault(self._decoder):
            raise Failure(ErrorInfo(ErrorKind.INVALID_TOOL_CALL, fault), outcome)
        reason = assembler.stop_reason()
        is_empty = not (assembler.blocks or assembler.diverted or attempt.multiple_choices)
        if reason is StopReason.STOP and is_empty and self._unread_field:
            detail = f"the reply has text only in {self._unread_field!r:.200}, which we do not read"
            raise Failure(ErrorInfo(ErrorKind.MALFORMED, detail), outcome)
        self._emit_end(outcome, reason, None)

    def _conclude_early(self) -> None:
        """End a stream whose reader has stopped. It is cancelled unless its finish reason came."""
        self._assembler.body_ended()
        if self._attempt.finish is None:
            self._emit_cancelled()
        else:
            self._end_marker_optional = True
            self._conclude("closed")

    def _emit_cancelled(self) -> None:
        self._assembler.end_blocks(broken=True)
        self._emit_end("cancelled", StopReason.CANCELLED, None)

    def _ended_properly(self, decoder: Decoder[Any]) -> bool:
        attempt = self._attempt
        if attempt.whole_reply:
            return True
        finished = attempt.finish is not None or not decoder.has_finish_reason
        marked = attempt.saw_end_marker or not decoder.has_end_marker
        if self._end_marker_optional and attempt.finish is not None:
            return True
        return finished and marked and attempt.last_frame != "partial"

    def _no_reply(self, outcome: str) -> Failure:
        attempt = self._attempt
        if attempt.last_frame == "partial":
            return Failure(truncated("the stream ended in the middle of a frame"), outcome)
        if not (self._first_object or attempt.saw_end_marker):
            return Failure(truncated("the stream ended before the reply began"), outcome)
        if self._looks_like not in (None, self._format):
            detail = f"this is not {self._format}, but looks like format={self._looks_like!r}"
        elif self._looks_like or not self._first_object:
            detail = "the stream holds no reply: none of its frames has choice 0"
        else:
            expected = self._format or "any known format"
            detail = f"this is not {expected}: its first frame has {list(self._first_object)[:8]}"
        return Failure(ErrorInfo(ErrorKind.MALFORMED, detail), outcome)

    def _strict_call_fault(self, decoder: Decoder[Any]) -> str | None:
        if not self._policy.strict_tool_calls:
            return None
        calls = [call for call in self._assembler.calls if call.arguments is not None]
        finish = self._attempt.finish
        if calls and finish in (StopReason.LENGTH, StopReason.CONTENT_FILTER):
            return f"the reply has tool calls, but was stopped by {finish}"
        if finish is StopReason.TOOL_CALLS and not calls:
            return "the finish reason promises a tool call, but there is none"
        if decoder.has_call_ids and not all(call.wire_id for call in calls):
            return "a tool call has no id"
        return None

    def _end_with(self, failure: Failure) -> None:
        """End the attempt. That ends the stream too, unless the client will try again."""
        assembler, attempt = self._assembler, self._attempt
        if self._decoder:
            self._decoder.on_any_end()
        error = attrs.evolve(
            failure.error,
            retryable=failure.error.retryable and not attempt.has_final_usage,
            request_id=failure.error.request_id or self._call.request_id,
        )
        error = self._call.masker.error(error)
        # Subscribers must not see a block twice, so there is no retry once one has opened.
        ask = None if assembler.blocks or assembler.sources else self._call.prepare_retry
        if ask and (delay := ask(error, self._attempts)) is not None:
            assembler.emit(ev.Retry, self._attempts, delay, error)
            self._attempts += 1
            self._earlier_usage = self._usage()
            assembler.begin_attempt()
            self._begin_attempt()
            return
        assembler.end_blocks(broken=True)
        self._emit_end(failure.outcome, StopReason.ERROR, error)

    def _emit_end(self, outcome: str, reason: StopReason, error: ErrorInfo | None) -> None:
        if self._decoder:
            self._decoder.on_any_end()
        self._end_made = True
        self._after_frames = None  # A bound method here would keep the reply in a reference cycle.
        parts, sources = self._assembler.parts(), tuple(self._assembler.sources)
        message = Message("assistant", parts, stop_reason=reason, error=error, sources=sources)
        ending = self._with_wire_details(message), self._observe(outcome), dict(self._metadata)
        self._assembler.emit(ev.MessageEnd, *ending)

    def _with_wire_details(self, message: Message) -> Message:
        """Add what the wire has said of the reply, and no event has."""
        return attrs.evolve(
            message,
            parts=map(self._assembler.with_wire_details, count(), message.parts),
            id=self._attempt.id,
            model=self._attempt.model or self._model,
            format=self._format,
            provider=self._provider,
            raw_stop_reason=self._attempt.raw_finish,
            usage=self._usage(),
            provider_data=self._attempt.provider_data | self._call.reply_data,
        )

    def _usage(self) -> Usage:
        """Return this attempt's usage, or an earlier attempt's if this one has reported none."""
        return self._attempt.usage() if self._attempt.counts else self._earlier_usage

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
            tool_arguments_valid=all_parse(self._assembler.calls),
            fragment_after_finish=self._assembler.fragment_after_finish,
            content_closed=closes and attempt.finish is not None,
            attempts=self._attempts if self._call.was_sent else 0,
        )
