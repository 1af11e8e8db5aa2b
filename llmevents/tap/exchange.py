"""Decides whether a request is published, and for whom, and begins its `Recorder`."""

import logging
from collections.abc import Mapping

import attrs

from llmevents.bus.bus import open_channel
from llmevents.client.tap_guard import is_published
from llmevents.runtime.blocks import block_in_context
from llmevents.runtime.current import adoption_lock, current_parent
from llmevents.system.process import check_for_fork
from llmevents.tap.breaker import Breaker
from llmevents.tap.recognise import ModelCall, may_be_model_call, recognise, tags_in
from llmevents.tap.recorder import Listener, Recorder, TappedStream, path_of, redirect
from llmevents.tap.stored_replies import UNFINISHED
from llmevents.values.errors import StreamError
from llmevents.values.jsonvalue import loads_frame
from llmevents.values.masking import server_of
from llmevents.values.message import Message
from llmevents.values.outcome import ErrorInfo, ErrorKind

_log = logging.getLogger("llmevents")
listeners: list[Listener] = []  # These are the taps that are installed.
recorded_elsewhere: set[str] = set()  # These servers are the proxies of `llmevents watch`.


def is_of_interest(method: str, url: str) -> bool:
    """A quick check, which rules out most requests. `url` may be only a path."""
    return may_be_model_call(method, url) or redirect.get() is not None


def begin(
    method: str,
    url: object,
    headers: Mapping[str, object],
    body: object,
    proxy: Listener | None = None,
) -> Recorder | None:
    """Publish the start of a request, if it is a model call that some tap wants.

    `url` and `headers` are the library's own objects, since converting them is slow.

    Args:
        proxy: Publish it only for this, whose server is known to be a model's.

    Raises:
        StreamError: A critical subscriber has raised or would miss the call, so the request must
            not be sent.
        Stopped: The run has been cancelled.
    """
    if is_published() and not proxy:
        return None
    check_for_fork()
    wanted = [proxy] if proxy else [each for each in listeners if _is_within(each.within)]
    try:
        if (call := _call_for(method, str(url), headers, body, proxy)) is None:
            return None
        # Two taps on one bus would publish everything twice.
        by_bus = {id(each.bus): each for each in reversed(wanted) if call.server in each.hosts}
        if not (wanted := list(by_bus.values())):
            return None
        if call.missing and not proxy:
            _refuse_if_critical(wanted, call.missing)
        if call.fetches and call.request.buffered:
            return _Poll(str(url), call, wanted)
        recorder = _recorder_for(str(url), call, wanted)
    except StreamError:
        raise
    except Exception as error:  # Its text is not shown, since it may quote a key.
        problem = f"the tap could not read a request: {type(error).__name__}"
        _refuse_if_critical(wanted, problem)
        _log.error("%s. It was sent, and is not published", problem)
        return None
    return recorder and recorder.start()


def _recorder_for(url: str, call: ModelCall, wanted: list[Listener]) -> Recorder | None:
    calls = [
        (each.stored.unless_published(call) if call.fetches else call, each) for each in wanted
    ]
    if not any(own for own, _ in calls):
        return None
    # A task may have outlived its cancelled run, and is then nobody's child.
    if (block := block_in_context()) and block.is_in_cancelled_run:
        raise block.stop_signal()
    with adoption_lock(block := current_parent()):
        parent = block and block.open_ancestor()
        # The run's own tap comes first, so that its copy of the call is the run's child.
        calls.sort(key=lambda pair: parent is None or pair[1].bus is not parent.bus)
        breaker = Breaker(parent)
        streams = [
            TappedStream(own, each, parent, breaker, n == 0)
            for n, (own, each) in enumerate(calls)
            if own
        ]
    return Recorder(streams, url, call, breaker)


class _Poll(Recorder):
    """A fetch of a stored reply, which is published only if the reply turns out to be finished."""

    def __init__(self, url: str, call: ModelCall, wanted: list[Listener]) -> None:
        super().__init__([], url, call, Breaker(None))
        self._wanted, self._body = wanted, bytearray()

    def _take(self, data: bytes) -> None:
        self._body += data

    def end(self) -> None:
        body, self._body = bytes(self._body), bytearray()
        try:
            reply = loads_frame(body)
        except (ValueError, RecursionError):
            return
        if self._error or not isinstance(reply, dict) or reply.get("status") in UNFINISHED:
            return
        model = reply.get("model")
        request = attrs.evolve(self._call.request, model=model if isinstance(model, str) else "")
        call = attrs.evolve(self._call, request=request, tags=tags_in(reply))
        if recorder := _recorder_for(self._url, call, self._wanted):
            recorder.start().data(body, inflated=True)
            recorder.end()


def _is_within(run_id: str | None) -> bool:
    block = block_in_context() if run_id else None
    while block and block.channel.stream_id != run_id:
        block = block.above
    return run_id is None or block is not None


def _refuse_if_critical(wanted: list[Listener], problem: str) -> None:
    if any(r.critical for each in wanted for r in open_channel(each.bus, "").audience()):
        detail = f"{problem}. It was not sent, since a critical subscriber would have missed it"
        raise StreamError(
            ErrorInfo(ErrorKind.SUBSCRIBER, detail), Message("assistant", ())
        ) from None


def _call_for(
    method: str, url: str, headers: Mapping[str, object], body: object, proxy: Listener | None
) -> ModelCall | None:
    server, earlier = server_of(url), redirect.get()
    if earlier:
        redirect.set(None)
    if server in recorded_elsewhere or not (
        proxy or any(server in each.hosts for each in listeners)
    ):
        return None
    call = recognise(method, url, headers, body, is_known_host=proxy is not None)
    if call is None and earlier and earlier[0] == path_of(url):
        return attrs.evolve(earlier[1], server=server)
    return call
