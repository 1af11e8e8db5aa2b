"""Decodes OpenAI Chat Completions, streamed or not, and other servers' extensions to it.

A stream is a series of chunks of one shape, followed by the end marker `[DONE]`, which is handled
before it reaches the decoder. A chunk has `choices`, of which index 0 is the answer. The choice's
`delta` has the next piece of text, thinking, refusal or tool calls, and its `finish_reason` is set
at the end. Usage may follow in a chunk with no choices. A non-streamed reply has the same shape,
with `message` in place of `delta`. The older completions endpoint has only `text` there.

Nothing marks where a block starts or stops. Text goes to `Assembler.text`, and thinking and
refusals to `prose`, all without a key, so a new block starts when the kind of content changes. Tool
call fragments go to `call`, keyed by their `index`, and the calls stay open until the stream ends.
Most of the remaining code reads fields that particular servers add, such as citations, images and
audio.
"""

import base64
import math
import re
from typing import Any

import msgspec

from llmevents.engine.assembler import Assembler
from llmevents.engine.blocks import Block
from llmevents.engine.ending import NORMAL, meaning_of
from llmevents.formats.decoder import (
    Decoder,
    Wire,
    count,
    dollars,
    first,
    is_blank,
    stated_cost,
    string,
    tier_of,
    to_citation,
    total,
)
from llmevents.formats.failures import base_resp_error, is_error_body
from llmevents.formats.later_choices import LaterChoices
from llmevents.formats.openai_chat.thinking import ThinkingBlocks
from llmevents.values.errors import malformed
from llmevents.values.jsonvalue import Json, dumps, fix_surrogates
from llmevents.values.message import Citation
from llmevents.values.outcome import StopReason


class _Function(Wire):
    name: str | None = None
    arguments: Any = None
    input: str | None = None


class _Fragment(Wire):
    """One entry of `tool_calls`: a piece of a call, or in a `message` a whole call."""

    index: int | None = None
    id: str | None = None
    type: Any = None
    function: _Function | None = None
    custom: _Function | None = None
    extra_content: Json | None = None


class _Delta(Wire):
    content: str | int | float | list[Json | str] | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_text: Any = None
    thinking: Any = None
    thinking_blocks: Any = None
    reasoning_details: list[Json] | None = None
    refusal: str | None = None
    tool_calls: list[_Fragment] | None = None
    function_call: _Function | None = None
    annotations: list[Json] | None = None
    output_blocks: list[Json] | None = None
    content_blocks: list[Json] | None = None
    executed_tools: list[Json] | None = None
    images: list[Json] | None = None
    audio: Json | None = None


class _Choice(Wire):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    text: Any = None
    finish_reason: str | None = None
    native_finish_reason: Any = None
    provider_specific_fields: Any = None
    finish_details: Any = None
    stop_reason: Any = None
    usage: Json | None = None
    error: Any = None


class _Chunk(Wire):
    id: Any = None
    model: Any = None
    object: Any = None
    choices: list[_Choice] | None = None
    usage: Json | None = None
    service_tier: Any = None
    x_groq: Json | None = None
    citations: list[Any] | None = None
    search_results: list[Any] | None = None
    output_blocks: list[Json] | None = None
    content_blocks: list[Json] | None = None
    error: Any = None
    message: Any = None
    detail: Any = None
    type: Any = None
    code: Any = None
    param: Any = None
    base_resp: Any = None
    cost: Any = None


# These types of `reasoning_details` entry hold readable text, which may arrive in fragments.
_READABLE = ("reasoning.text", "reasoning.summary")
# Servers repeat the same thinking in several of these fields, so only the first that has it counts.
_THINKING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
# A gateway to Bedrock sends thinking as an object, with the text under one or more of these keys.
_THINKING_KEYS = ("text", "content", "thinking", "reasoningContent", "reasoningText")
_NO_DELTA = _Delta()


class ChatDecoder(Decoder[_Chunk]):
    wire = _Chunk
    content_fields = (
        *("choices.delta", "choices.message", "choices.messages", "choices.text"),
        *("choices.content", "choices.output", "choices.tool_calls", "response", "output_text"),
    )
    ends_with_done = True
    finish_closes_content = False

    def __init__(self, assembler: Assembler) -> None:
        super().__init__(assembler)
        self._tier: object = None
        self._later = LaterChoices(assembler)
        # These are the `reasoning_details` entries so far. The thinking blocks' provider data holds
        # the same dicts, so a change to one here reaches the final message.
        self._details: list[Json] = []
        # This is the text that the last of those entries began with.
        self._first_fragment = ""
        # This collects the last entry's text, once a second fragment continues it.
        self._detail_text: Block | None = None
        self._thinking_field: str | None = None
        self._thinking_blocks = ThinkingBlocks(assembler)
        # This becomes true when the answer turns out to be in the choice's `text`.
        self._is_legacy = False
        self._sources: set[str] = set()
        self._audio: Json = {}
        self._audio_text: dict[str, Block] = {}
        # This is the choice's latest `message`, which is held until the reply finishes.
        self._snapshot: _Delta | None = None

    @staticmethod
    def recognises(name: str, frame: Json) -> bool:
        return "choices" in frame or string(frame.get("object")).startswith("chat.completion")

    def read_reply(self, body: Json) -> bool:
        chunk = msgspec.convert(body, _Chunk)
        choices = chunk.choices or []
        if not choices or not all(map(_is_whole, choices)):
            return False
        self.read("", chunk)
        return True

    def read(self, name: str, frame: _Chunk) -> None:
        if frame.model != self.attempt.model or not self.attempt.id:
            self.identify(frame.id, frame.model)
        for choice in frame.choices or ():
            if choice.index:
                self._read_later_choice(choice.index, choice)
                continue
            self.attempt.saw_reply = True
            if (delta := choice.delta) is not None:
                # Most choices hold a piece of text and nothing else. One comparison shows that
                # faster than a look at each field does.
                text = delta.content
                if text and type(text) is str and choice == _Choice(0, _Delta(text)):
                    self.assembler.text(text)
                    continue
                self._read_delta(delta)
            if choice.message is not None and not _is_empty(choice.message):
                self._snapshot = choice.message
            if choice.text is not None:
                self._read_legacy_text(choice)
            if (
                choice.finish_reason
                or choice.native_finish_reason
                or choice.provider_specific_fields
                or choice.finish_details
                or choice.stop_reason
            ):
                self._read_finish(choice)
            if choice.usage:
                self._read_usage(choice.usage)
            if choice.error and not is_blank(choice.error):
                self.fail({"error": choice.error})
        if frame.citations or frame.search_results:
            self._read_sources(frame.search_results or frame.citations or [])
        if frame.output_blocks or frame.content_blocks:
            self._read_output_blocks(frame.output_blocks or frame.content_blocks or [])
        if frame.x_groq:
            self._read_groq(frame.x_groq)
        if frame.service_tier and frame.service_tier != self._tier:
            self._tier = frame.service_tier
            self.assembler.attempt.counts["tier"] = tier_of(self._tier)
        if frame.usage:
            self._read_usage(frame.usage, final=not frame.choices and self.attempt.saw_reply)
        if frame.cost and isinstance(frame.cost, dict):  # Venice states it beside the usage.
            self.assembler.usage(cost=dollars(frame.cost.get("usd")))
        if frame.error and not (frame.choices and is_blank(frame.error)):
            self.fail({"error": frame.error})
        elif frame.base_resp and (error := base_resp_error(frame.base_resp)):
            self.fail({"error": error})
        elif frame.choices is None or frame.object == "error":
            self._read_unwrapped_error(frame)

    def on_accepted_end(self) -> None:
        self._read_snapshot()
        if self._audio:
            joined = {key: block.text() for key, block in self._audio_text.items()}
            if "data" in joined:
                joined["data"] = _join_base64(joined["data"])
            self.assembler.part("audio", self._audio | joined)
        self._later.emit()

    def _read_later_choice(self, index: int, choice: _Choice) -> None:
        said = choice.delta or choice.message or _NO_DELTA
        text = dumps(said.content) if isinstance(said.content, list) else said.content
        thinking = said.reasoning_content or said.reasoning
        self._later.add(index, text=text or choice.text, thinking=thinking, refusal=said.refusal)
        for place, call in enumerate(said.tool_calls or ()):
            function = call.function or call.custom or _Function()
            number = place if call.index is None else call.index
            arguments = function.arguments or function.input
            self._later.add(index, number, name=function.name, arguments=arguments)
        self._later.add(index, finish_reason=choice.finish_reason)

    def on_any_end(self) -> None:
        self._join_detail()

    def _read_delta(self, delta: _Delta) -> None:
        assembler = self.assembler
        thinking = delta.reasoning_content
        if thinking is None:
            thinking = delta.reasoning
        if thinking and type(thinking) is str and self._thinking_field:
            assembler.prose("thinking", thinking)  # This is what `_read_thinking` would do.
        elif thinking is not None or delta.reasoning_text is not None or delta.thinking:
            thinking = self._read_thinking(delta)
        if delta.reasoning_details:
            self._read_reasoning_details(delta.reasoning_details, shown=bool(thinking))
        if delta.thinking_blocks:
            shown = bool(self._thinking_field or self._details)
            self._thinking_blocks.read(delta.thinking_blocks, shown=shown)
        if (content := delta.content) is not None:
            if not isinstance(content, str):
                self._read_content(content)
            elif content:
                assembler.text(content)
        if delta.refusal:
            assembler.prose("refusal", delta.refusal)
        if delta.tool_calls:
            for fragment in delta.tool_calls:
                self._read_fragment(fragment)
        if delta.function_call:
            self._read_fragment(_Fragment(function=delta.function_call))
        if (
            delta.annotations
            or delta.output_blocks
            or delta.content_blocks
            or delta.executed_tools
            or delta.images
            or delta.audio
        ):
            self._read_extras(delta)

    def _read_thinking(self, delta: _Delta) -> str:
        """Emit and return the delta's thinking, and record which field the reply has it in."""
        for field in _THINKING_FIELDS:
            text, signature = _unpack_thinking(getattr(delta, field))
            self.assembler.prose("thinking", text)
            if signature:
                self.assembler.annotate("thinking", None, signature=signature)
            if text:
                if not self._thinking_field:
                    self._thinking_field = field
                    self.assembler.annotate_reply(thinking_field=field)
                return text
        return ""

    def _read_legacy_text(self, choice: _Choice) -> None:
        """Read the choice's `text`, unless it repeats what a delta or a message has."""
        if choice.text == "" or self._snapshot or choice.delta not in (None, _NO_DELTA):
            return
        if self._is_legacy or not self.assembler.has_content:
            self._is_legacy = True
            self._read_delta(msgspec.convert({"content": choice.text}, _Delta))

    def _read_finish(self, choice: _Choice) -> None:
        hidden = _hidden_finish(choice)
        if word := choice.finish_reason or hidden:
            self._read_snapshot()
            self.assembler.finish_reason(word, stands_for=hidden)

    def _read_snapshot(self) -> None:
        """Read the choice's `message`, leaving out what deltas have already delivered.

        In a non-streamed reply, the message is all of the content. In a stream it repeats the
        deltas, so its text and its calls are each used only if the deltas had none.
        """
        message, self._snapshot = self._snapshot, None
        if message is None:
            return
        if self.assembler.calls:
            message.tool_calls = message.function_call = None
        for position, fragment in enumerate(message.tool_calls or ()):
            fragment.index = position
        if not self.assembler.has_content:
            self._read_delta(message)
            return
        if not self._thinking_blocks.blocks:
            self._thinking_blocks.read(message.thinking_blocks, shown=True)
        rest = _Delta(tool_calls=message.tool_calls, function_call=message.function_call)
        if not self.assembler.has_text:
            rest.content, rest.refusal = message.content, message.refusal
        self._read_delta(rest)

    def _read_fragment(self, fragment: _Fragment) -> None:
        key = fragment.index
        custom = fragment.custom
        if custom and (
            custom.name
            or custom.input
            or (fragment.type == "custom" and is_blank(fragment.function))
        ):
            self.assembler.call(
                key, fragment.id or "", custom.name or "", custom.input or "", "custom"
            )
            if custom.name:
                self.assembler.annotate_call(key, custom=True)
        else:
            function = fragment.function or _Function()
            arguments = function.arguments
            if not isinstance(arguments, str):
                arguments = "" if arguments is None else dumps(arguments)
            self.assembler.call(key, fragment.id or "", function.name or "", arguments)
        if fragment.extra_content and not is_blank(fragment.extra_content):
            self.assembler.annotate_call(key, extra_content=fragment.extra_content)

    def _read_content(self, content: float | list[Json | str]) -> None:
        if not isinstance(content, list):
            self.assembler.text(_number_as_text(content))
            return
        for entry in content:
            part = {"text": entry} if isinstance(entry, str) else entry
            kind = string(part.get("type")) or "text"
            if kind in ("text", "output_text"):
                self.assembler.text(msgspec.convert(part.get("text") or "", str))
            elif kind == "refusal":
                self.assembler.prose("refusal", msgspec.convert(part.get("refusal") or "", str))
            elif kind in ("thinking", "reasoning"):
                self._read_thinking_chunk(part)
            else:
                self.assembler.part(kind, part, known=kind in ("image_url", "reference"))

    def _read_thinking_chunk(self, part: Json) -> None:
        """Read a thinking entry. Mistral nests its text in `thinking`, Databricks in `summary`."""
        inner = part.get("thinking") or part.get("summary") or part.get("text") or []
        pieces = inner if isinstance(inner, list) else [{"text": inner}]
        for piece in [*msgspec.convert(pieces, list[Json]), {"signature": part.get("signature")}]:
            self.assembler.prose("thinking", string(piece.get("text")))
            if piece.get("signature"):
                self.assembler.annotate("thinking", None, signature=piece["signature"])

    def _read_reasoning_details(self, entries: list[Json], *, shown: bool) -> None:
        """Store `reasoning_details` entries, and emit their text as thinking.

        OpenRouter expects the entries back in later requests, with the fragments of each text
        joined. `shown` means that another field of this delta has already supplied the text.
        """
        for entry in entries:
            kind = entry.get("type")
            field = "summary" if kind == "reasoning.summary" else "text"
            text = string(entry.get(field)) if kind in _READABLE else ""
            if not shown:
                self.assembler.prose("thinking", text)
            last = self._details[-1] if self._details else {}
            same = (last.get("type"), last.get("index")) == (kind, entry.get("index"))
            if kind in _READABLE and same and not (last.get("signature") and text):
                if self._detail_text is None:
                    self._detail_text, text = Block(field), self._first_fragment + text
                self.assembler.append(self._detail_text, text)
                if new := {k: v for k, v in entry.items() if v and k != field and not last.get(k)}:
                    last.update(self.assembler.keep(new))
                continue
            self._join_detail()
            self._details.append(self.assembler.keep(entry))
            self._first_fragment, self._detail_text = text, None
            data = self.assembler.annotate("thinking", None)
            assert data is not None
            data.setdefault("reasoning_details", []).append(self._details[-1])

    def _join_detail(self) -> None:
        """Write the collected fragments into the last `reasoning_details` entry."""
        if block := self._detail_text:
            self._details[-1][str(block.key)] = fix_surrogates(block.text() + block.half)

    def _read_extras(self, delta: _Delta) -> None:
        for annotation in _in_use(delta.annotations):
            nested = annotation.get(string(annotation.get("type")))
            self.assembler.cite_text(to_citation(annotation, nested))
        self._read_output_blocks(delta.output_blocks or delta.content_blocks or [])
        for tool in _in_use(delta.executed_tools):
            self.assembler.part("executed_tool", tool)
        for image in _in_use(delta.images):
            self.assembler.part("image", image)
        if delta.audio and not is_blank(delta.audio):
            self._read_audio(delta.audio)

    def _read_audio(self, audio: Json) -> None:
        for key, value in audio.items():
            if key in ("transcript", "data") and isinstance(value, str):
                if value:
                    self.assembler.held_content()
                self.assembler.append(self._audio_text.setdefault(key, Block(key)), value)
                value = ""  # `on_accepted_end` puts the joined text in its place.
            if value or key not in self._audio:
                self._audio[key] = self.assembler.keep(value)

    def _read_output_blocks(self, blocks: list[Json]) -> None:
        for block in _in_use(blocks):
            kind = string(block.get("type"))
            if kind == "citation":
                self.assembler.cite_text(to_citation(block, block.get("citation")))
            # Text and thinking blocks are skipped, because they repeat the delta's own fields.
            elif kind not in ("text", "thinking"):
                self.assembler.part(kind or "unknown", block, known=False, is_metadata=True)

    def _read_sources(self, sources: list[Any]) -> None:
        """Cite each source once. Perplexity repeats its whole list of sources on every chunk."""
        for source in sources:
            citation = (
                to_citation(source)
                if isinstance(source, dict)
                else Citation(url=string(source) or None, data={"url": source})
            )
            if (identity := citation.url or dumps(source)) not in self._sources:
                self._sources.add(identity)
                self.assembler.cite_reply(citation)

    def _read_groq(self, extension: Json) -> None:
        if isinstance(extension.get("usage"), dict):
            self._read_usage(extension["usage"])
        if extension.get("error"):
            self.fail({"error": extension["error"]})

    def _read_unwrapped_error(self, frame: _Chunk) -> None:
        """Report an error that has no `error` wrapper, as Mistral, vLLM and FastAPI send it."""
        names = ("object", "message", "detail", "type", "code", "param")
        body = {name: value for name in names if (value := getattr(frame, name))}
        if is_error_body(body):
            self.fail(body)

    def _read_usage(self, usage: Json, final: bool = False) -> None:
        prompt, completion = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
        stated_total = count(usage, "total_tokens")
        reasoning = first(
            count(usage, "completion_tokens_details", "reasoning_tokens"),
            count(usage, "reasoning_tokens"),
        )
        # xAI leaves reasoning tokens out of `completion_tokens`, and Gemini's endpoint shows them
        # only in the total. They are billed as output.
        if prompt and completion is not None and stated_total:
            hidden = stated_total - prompt - completion
            cached = total(
                *(count(usage, f"cache_{kind}_input_tokens") for kind in ("read", "creation"))
            )
            # Mistral counts audio apart from the prompt.
            audio = count(usage, "prompt_tokens_details", "audio_tokens")
            if hidden > 0 and (hidden == reasoning or not (reasoning or cached or hidden == audio)):
                completion, reasoning = completion + hidden, hidden
        self.assembler.usage(
            final=final,
            input_tokens=prompt,
            output_tokens=completion,
            total_tokens=stated_total,
            reasoning_tokens=reasoning,
            cache_read_tokens=first(
                count(usage, "prompt_tokens_details", "cached_tokens"),
                count(usage, "prompt_cache_hit_tokens"),
                count(usage, "cache_read_input_tokens"),
                count(usage, "cached_tokens"),
            ),
            cache_write_tokens=first(
                count(usage, "prompt_tokens_details", "cache_write_tokens"),
                count(usage, "cache_creation_input_tokens"),
            ),
            cache_write_1h_tokens=_written_for_an_hour(usage),
            cost=stated_cost(usage),
        )


def _is_empty(message: _Delta) -> bool:
    return message.content != 0 and is_blank(message)  # The number 0 is text.


def _is_whole(choice: _Choice) -> bool:
    """Whether the only choice in a body is a non-streamed reply, and not a stream's first chunk."""
    if choice.message is not None and choice.delta is None:
        return True
    has_answer = choice.message is not None or choice.text is not None
    return has_answer and bool(choice.finish_reason) and is_blank(choice.delta)


def _in_use(records: list[Json] | None) -> list[Json]:
    return [record for record in records or () if not is_blank(record)]


def _hidden_finish(choice: _Choice) -> str | None:
    """Return another field's word for a reply that is not whole, if `finish_reason` has none.

    Gateways turn a reason that OpenAI lacks into `stop`, and pass the model's own on beside it.
    """
    word = choice.finish_reason
    if word and meaning_of(word) not in (None, *NORMAL):
        return None
    litellm, details = choice.provider_specific_fields, choice.finish_details
    others = (
        choice.native_finish_reason,
        litellm.get("native_finish_reason") if isinstance(litellm, dict) else None,
        details.get("type") if isinstance(details, dict) else None,
        # vLLM puts the caller's stop sequence here, which may be a plain word such as "error".
        choice.stop_reason if "_" in string(choice.stop_reason) else None,
    )
    for other in map(string, others):
        meaning = meaning_of(other) if other else None
        # Before the end, a word such as `in_progress` says only that the reply is under way.
        if meaning not in (None, *NORMAL) and (word or meaning is not StopReason.PAUSE):
            return other
    return None


def _number_as_text(number: float) -> str:
    """Cloudflare sends a token that looks like a number as a JSON number."""
    if isinstance(number, float) and not math.isfinite(number):
        raise malformed(f"a token of the reply is {number}")
    return str(number)


def _unpack_thinking(value: object) -> tuple[str, str]:
    """Return the text and the signature in a thinking field, whatever its shape."""
    if isinstance(value, str):
        return value, ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _number_as_text(value), ""
    if isinstance(value, list):
        found = [_unpack_thinking(entry) for entry in value]
        text = "".join(text for text, _ in found)
    elif isinstance(value, dict):
        found = [_unpack_thinking(value.get(key)) for key in _THINKING_KEYS]
        found.append(("", string(value.get("signature"))))
        text = next((text for text, _ in found if text), "")
    else:
        return "", ""
    return text, next((signature for _, signature in found if signature), "")


def _join_base64(text: str) -> str:
    """Make one base64 text of several in a row. Decoders stop at the first one's padding."""
    if "=" not in text.rstrip("="):
        return text
    data = bytearray()
    try:
        for piece in re.finditer("[^=]+=*", text):
            data += base64.b64decode(piece[0])
    except ValueError:
        return text
    return base64.b64encode(data).decode()


def _written_for_an_hour(usage: Json) -> int | None:
    """Gateways to Claude pass on its breakdown of cache writes. LiteLLM does so in the details."""
    hour = "ephemeral_1h_input_tokens"
    return first(
        count(usage, "cache_creation", hour),
        count(usage, "prompt_tokens_details", "cache_creation_token_details", hour),
    )
