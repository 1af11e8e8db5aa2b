"""Decodes the OpenAI Responses API, streamed or not.

A reply is a list of output items, such as messages, reasoning and tool calls. A stream begins with
`response.created`. Each item is then a `response.output_item.added`, a series of `.delta` events
and a `.done` event for each of its parts, and a `response.output_item.done` with the whole item.
The last event is one of `_ENDINGS`. It holds the whole response, with its status and usage, and is
both the finish reason and the end marker. A non-streamed reply is that response alone.

The same content can thus arrive four times, and a server may omit any of the copies. `ItemTable`
finds the item that an event refers to, and the `Item` records what has been reported, so that only
the first copy is used. Each part of an item has its own assembler key. Text goes to
`Assembler.text`, reasoning and refusals to `prose`, calls that the client must run to `call`, and
any other item, whole, to `part`. The fields that the encoder needs to send a message, reasoning or
call back are kept in its provider data, under "item".
"""

from typing import Any

import msgspec

from llmevents.engine.assembler import Assembler
from llmevents.engine.blocks import ProseKind
from llmevents.formats.decoder import (
    Decoder,
    Wire,
    count,
    is_blank,
    stated_cost,
    string,
    tier_of,
    to_citation,
)
from llmevents.formats.openai_responses import items
from llmevents.formats.openai_responses.items import Item
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.outcome import StopReason


class _Event(Wire):
    type: str = ""
    output_index: int | None = None
    content_index: int | None = None
    summary_index: int | None = None
    item_id: Any = None
    delta: Any = None
    text: Any = None
    refusal: Any = None
    arguments: Any = None
    input: Any = None
    item: Any = None
    annotation: Any = None
    response: Any = None
    error: Any = None
    code: Any = None
    message: Any = None
    param: Any = None


class _Response(Wire):
    id: Any = None
    model: Any = None
    status: str | None = None
    output: list[Json] | None = None
    usage: Json | None = None
    error: Any = None
    incomplete_details: Json | None = None
    service_tier: Any = None


class _Content(Wire):
    type: str = ""
    text: str | None = None
    refusal: str | None = None
    annotations: list[Json] | None = None


class _Item(Wire):
    type: str
    call_id: str | None = None
    name: str | None = None
    content: list[_Content] | None = None
    summary: list[_Content] | None = None


# Each key is the middle of a pair of event names, `response.<key>.delta` and `response.<key>.done`.
# Its value is the kind of item, the kind of part within the item ("" for a call's arguments), and
# the field of the `.done` event that holds the whole text.
_DELTA_EVENTS = {
    "output_text": ("message", "text", "text"),
    "refusal": ("message", "refusal", "refusal"),
    "reasoning_summary_text": ("reasoning", "summary", "text"),
    "reasoning_text": ("reasoning", "content", "text"),
    "reasoning": ("reasoning", "content", "text"),
    "function_call_arguments": ("function_call", "", "arguments"),
    "custom_tool_call_input": ("custom_tool_call", "", "input"),
}
_DELTAS = {f"response.{stem}.delta": row for stem, row in _DELTA_EVENTS.items()}
_DONES = {f"response.{stem}.done": row for stem, row in _DELTA_EVENTS.items()}
_OPENINGS = ("response.created", "response.queued", "response.in_progress")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")
_PROSE: dict[str, ProseKind] = {"text": "text", "refusal": "refusal"}
# This many bytes count towards `max_message_bytes` for each item and each part, so that a stream of
# empty ones cannot use unlimited memory.
_ITEM_OVERHEAD = 600
_INDEX_OVERHEAD = 150


class ResponsesDecoder(Decoder[_Event]):
    wire = _Event
    content_fields = (
        *("delta", "text", "part", "item.content", "output.content", "output_text"),
        *("response.output.content", "response.output_text"),
    )

    def __init__(self, assembler: Assembler) -> None:
        super().__init__(assembler)
        self._table = items.ItemTable()
        # This becomes true when a message, or a call for the client, has the status "incomplete".
        self._saw_incomplete = False

    @staticmethod
    def recognises(name: str, frame: Json) -> bool:
        kind = string(frame.get("type")) or name
        return kind.startswith("response.") or frame.get("object") == "response"

    @staticmethod
    def owns(name: str) -> bool:
        return name.startswith("response.")

    def read_reply(self, body: Json) -> bool:
        if "type" in body or not ("output" in body or body.get("object") == "response"):
            return False
        self._end("completed", body)
        return True

    def read(self, name: str, frame: _Event) -> None:
        kind = frame.type or name
        if row := _DELTAS.get(kind):
            item, key = self._locate(row, frame)
            if delta := frame.delta if type(frame.delta) is str else _text(frame.delta):
                item.had_deltas = True
                self._fill(item, row[1], key, delta)
        elif row := _DONES.get(kind):
            item, key = self._locate(row, frame)
            if key not in item.filled:
                self._fill(item, row[1], key, _text(getattr(frame, row[2])))
            if item.kind not in items.CALLS:
                item.open_keys.pop(row[1], None)
                self.assembler.close_block(key)
        elif kind == "response.content_part.added":
            for holder in ("message", "reasoning"):
                if found := self._table.find(holder, frame.output_index, frame.item_id):
                    self.assembler.retain(_INDEX_OVERHEAD)
                    found.announced.add(frame.content_index)
        elif kind == "response.output_item.added":
            self._add(frame.output_index, msgspec.convert(frame.item, Json))
        elif kind == "response.output_item.done":
            data = msgspec.convert(frame.item, Json)
            index = frame.output_index
            found = self._table.find(_kind(data), index, data.get("id"), data.get("call_id"))
            self._complete(found or self._add(index, data), data)
        elif kind == "response.output_text.annotation.added":
            item, key = self._locate(_DELTA_EVENTS["output_text"], frame)
            item.cited = True
            self.assembler.cite_text(to_citation(msgspec.convert(frame.annotation, Json)), key)
        elif kind in _OPENINGS:
            self._read_header(frame.response)
        elif kind in _ENDINGS:
            self._end(kind.removeprefix("response."), frame.response)
            if not is_blank(frame.error):
                self.fail({"error": frame.error})
        elif kind in ("error", "response.error") or frame.error or (not kind and frame.message):
            self.fail({key: getattr(frame, key) for key in ("error", "code", "message", "param")})

    def on_accepted_end(self) -> None:
        """Emit the provider items that were added but never completed, as they first arrived."""
        for item in self._table.items:
            if item.opening is not None:
                self.assembler.part(item.kind, item.opening, known=items.is_known(item.kind))

    def _new_item(self, kind: str, index: int | None, *ids: object) -> Item:
        self.attempt.saw_reply = True
        self.assembler.retain(_ITEM_OVERHEAD + len(kind) + sum(len(string(id)) for id in ids))
        return self._table.add(kind, index, *ids)

    def _locate(self, row: tuple[str, str, str], frame: _Event) -> tuple[Item, tuple[int, int]]:
        """Return the item and the assembler key that an event refers to, creating them if new."""
        kind, field, _ = row
        item = self._table.find(kind, frame.output_index, frame.item_id)
        item = item or self._new_item(kind, frame.output_index, frame.item_id)
        index = frame.summary_index if field == "summary" else frame.content_index
        if key := item.keys.get((field, index or 0)):
            return item, key
        # vLLM counts its deltas in `content_index`, so only an announced index is a new part.
        if field not in ("", "summary") and field in item.open_keys and index not in item.announced:
            self.assembler.retain(_INDEX_OVERHEAD)
            key = item.keys[field, index or 0] = item.open_keys[field]
        else:
            key = item.open_keys[field] = self._new_key(item, field, index)
        return item, key

    def _new_key(self, item: Item, field: str, index: int | None) -> tuple[int, int]:
        self.assembler.retain(_ITEM_OVERHEAD)
        key = item.key(field, index if field else 0)
        if item.commentary:
            self.assembler.mark_commentary(key)
        return key

    def _fill(self, item: Item, field: str, key: tuple[int, int], text: str) -> None:
        """Pass text to the assembler as text, refusal, thinking or arguments, as `field` says."""
        if not text:
            return
        item.filled.add(key)
        if field == "text":
            self.assembler.text(text, key)
        elif field:
            self.assembler.prose(_PROSE.get(field, "thinking"), text, key)
        else:
            self.assembler.call(
                key, "", "", text, "function" if item.kind == "function_call" else "custom"
            )

    def _add(self, index: int | None, data: Json) -> Item:
        item = self._new_item(_kind(data), index, data.get("id"), data.get("call_id"))
        item.commentary = data.get("phase") == "commentary"
        if item.kind in items.CALLS:
            self._name_call(item, data)
        elif item.kind == "reasoning":
            self.assembler.annotate("thinking", (item.number, 0))
        elif item.kind != "message":
            item.opening = self.assembler.keep(data)
        return item

    def _name_call(self, item: Item, data: Json) -> None:
        """Report a call's id and name once, and keep its arguments in case no delta brings any."""
        call, key = msgspec.convert(data, _Item), item.key("", 0)
        if not item.named:
            item.named = bool(call.name)
            custom = item.kind == "custom_tool_call"
            id = call.call_id or string(data.get("id"))
            self.assembler.call(key, id, call.name or "", "", "custom" if custom else "function")
        whole = data.get(items.CALLS[item.kind]) or ""
        self.assembler.annotate_call(
            key, snapshot=whole if isinstance(whole, str) else dumps(whole)
        )

    def _complete(self, item: Item, data: Json) -> None:
        """Read the final form of an item, and report whatever earlier events did not."""
        if item.done and not item.was_empty:
            return
        item.done, item.opening = True, None
        item.was_empty = item.kind == "message" and not (item.filled or data.get("content"))
        if data.get("status") == "incomplete" and (
            item.kind in ("message", *items.CALLS) or items.is_run_by_client(item.kind, data)
        ):
            self._saw_incomplete = True
        if item.kind == "message":
            self._complete_message(item, data)
        elif item.kind == "reasoning":
            self._complete_reasoning(item, data)
        elif item.kind in items.CALLS:
            self._name_call(item, data)
            self._complete_call(item, data, _without(data, items.CALLS[item.kind]))
        elif items.is_run_by_client(item.kind, data):
            # A built-in call's id and arguments can change until its item is done, so the call is
            # not started any earlier.
            arguments = data.get(items.BUILT_IN_CALLS[item.kind])
            arguments = (
                _without(data, "id", "call_id", "type", "status")
                if arguments is None
                else arguments
            )
            text = arguments if isinstance(arguments, str) else dumps(arguments)
            self.assembler.call(item.key("", 0), string(data.get("call_id")), item.kind, text)
            self._complete_call(item, data, data)
        else:
            self.assembler.part(item.kind, data, known=items.is_known(item.kind))

    def _complete_call(self, item: Item, data: Json, kept: Json) -> None:
        """Store `kept` as provider data, and close the call unless it was cut off."""
        self.assembler.annotate_call(item.key("", 0), item=kept)
        if data.get("status") != "incomplete":
            self.assembler.close_block(item.key("", 0))

    def _complete_message(self, item: Item, data: Json) -> None:
        item.commentary |= data.get("phase") == "commentary"
        for index, part in enumerate(msgspec.convert(data, _Item).content or ()):
            field = "refusal" if part.type == "refusal" else "text"
            key = self._new_key(item, field, index)
            if not item.had_deltas and key not in item.filled:
                self._fill(item, field, key, part.refusal or part.text or "")
            for annotation in () if item.cited else part.annotations or ():
                self.assembler.cite_text(to_citation(annotation), key)
            if part.type not in ("", "output_text", "text", "refusal"):
                self.assembler.part(part.type, data["content"][index], known=False)
        for key in dict.fromkeys(item.keys.values()):
            if item.commentary:
                self.assembler.mark_commentary(key)
            self.assembler.close_block(key)
            self.assembler.annotate("text", key, item=_without(data, "content"))

    def _complete_reasoning(self, item: Item, data: Json) -> None:
        reasoning = msgspec.convert(data, _Item)
        if not item.filled:
            field = "summary" if any(part.text for part in reasoning.summary or ()) else "content"
            for index, part in enumerate(getattr(reasoning, field) or ()):
                self._fill(item, field, self._new_key(item, field, index), part.text or "")
        last = max(item.filled, default=(item.number, 0))
        self.assembler.annotate("thinking", last, item=data)
        self.assembler.close_block(last)

    def _read_header(self, body: object) -> _Response:
        response = msgspec.convert(body or {}, _Response)
        self.attempt.saw_reply = True
        self.identify(response.id, response.model)
        return response

    def _end(self, event: str, body: object) -> None:
        response = self._read_header(body)
        status = response.status if event == "completed" and response.status else event
        reason = string((response.incomplete_details or {}).get("reason"))
        self._read_usage(response.usage)
        self.assembler.usage(tier=tier_of(response.service_tier))
        self._read_output(response.output or [])
        self.assembler.finish_reason(reason or status, self._unreported_cut(status, reason))
        if not is_blank(response.error) or status == "failed":
            self.fail({"error": response.error or "the response failed"})
        self.assembler.end_marker()

    def _unreported_cut(self, status: str, reason: str) -> StopReason | None:
        """Return a stop reason for a reply that was cut off, if the server does not say so.

        `None` means that the server's own status or reason is used.
        """
        spent = self.attempt.counts.get("output_tokens")
        if status == "completed" and spent and spent == self.assembler.token_limit:
            # llama.cpp and Ollama report "completed" even when the reply reached the token limit.
            return StopReason.LENGTH
        cut = status == "incomplete" or (status == "completed" and self._saw_incomplete)
        return StopReason.OTHER if cut and reason in ("", "stop", "completed") else None

    def _read_output(self, output: list[Json]) -> None:
        """Complete any items in the final response's `output` that the stream did not complete.

        Entries are matched to known items by id. Ids can change, so the remaining entries are
        matched in order within their kind, and any that are still left are new items.
        """
        unmatched = {kind: dict.fromkeys(found) for kind, found in self._table.by_kind.items()}
        named = [self._table.with_id(_kind(d), d.get("id"), d.get("call_id")) for d in output]
        for matched in filter(None, named):
            unmatched[matched.kind].pop(matched, None)
        in_order = {kind: iter(found) for kind, found in unmatched.items()}
        for data, by_id in zip(output, named, strict=True):
            item = by_id or next(in_order.get(_kind(data), iter(())), None)
            self._complete(item or self._add(None, data), data)

    def _read_usage(self, usage: Json | None) -> None:
        self.assembler.usage(
            final=True,
            input_tokens=count(usage, "input_tokens"),
            output_tokens=count(usage, "output_tokens"),
            total_tokens=count(usage, "total_tokens"),
            cache_read_tokens=count(usage, "input_tokens_details", "cached_tokens"),
            cache_write_tokens=count(usage, "input_tokens_details", "cache_write_tokens"),
            reasoning_tokens=count(usage, "output_tokens_details", "reasoning_tokens"),
            cost=stated_cost(usage),
        )


def _kind(item: Json) -> str:
    return msgspec.convert(item.get("type"), str)


def _text(value: object) -> str:
    return "" if value is None else msgspec.convert(value, str)


def _without(data: Json, *names: str) -> Json:
    return {name: value for name, value in data.items() if name not in names}
