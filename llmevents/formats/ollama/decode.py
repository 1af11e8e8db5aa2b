"""Decodes Ollama's /api/chat and /api/generate, streamed or not.

A stream is one JSON object per line, and a non-streamed reply is a single such line. /api/chat puts
text, thinking and tool calls in `message`; /api/generate puts text in `response` and thinking in
`thinking`. The line with `"done": true` is the end marker. It has the token counts, and may have a
`done_reason`. A failure is a line with an `error` field.

Nothing marks where a block starts or stops, so text goes to `Assembler.text` and thinking to
`prose` without a key. Each tool call arrives whole, so it goes to `call` and is closed at once.
"""

from typing import Any

from llmevents.formats.decoder import Decoder, Wire, count, is_blank
from llmevents.values.jsonvalue import Json, dumps


class _Function(Wire):
    name: str | None = None
    arguments: Any = None


class _Call(Wire):
    id: str | None = None
    function: _Function | None = None


class _Message(Wire):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None


class _Line(Wire):
    model: Any = None
    message: _Message | None = None
    response: str | None = None
    thinking: str | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: Any = None
    eval_count: Any = None
    error: Any = None


class OllamaDecoder(Decoder[_Line]):
    wire = _Line
    content_fields = ("message", "content", "text", "image", "images")
    has_finish_reason = False
    has_call_ids = False

    @staticmethod
    def recognises(name: str, frame: Json) -> bool:
        return isinstance(frame.get("done"), bool)

    def read(self, name: str, frame: _Line) -> None:
        assembler = self.assembler
        if frame.model != self.attempt.model:
            self.identify(None, frame.model)
        if frame.done is not None:
            self.attempt.saw_reply = True
        message = frame.message or _Message()
        if thinking := message.thinking or frame.thinking:
            assembler.prose("thinking", thinking)
        if text := message.content or frame.response:
            assembler.text(text)
        for call in message.tool_calls or ():
            self._read_call(call.id or "", call.function or _Function())
        if frame.done:
            if frame.done_reason:
                assembler.finish_reason(frame.done_reason)
            assembler.usage(
                final=True,
                input_tokens=count(frame.prompt_eval_count),
                output_tokens=count(frame.eval_count),
            )
            assembler.end_marker()
        if frame.error and not (frame.done is not None and is_blank(frame.error)):
            self.fail({"error": frame.error})

    def _read_call(self, id: str, function: _Function) -> None:
        """Report one whole call. The running count of fragments gives it a unique key."""
        key, arguments = self.attempt.tool_fragments, function.arguments
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else dumps(arguments)
        self.assembler.call(key, id, function.name or "", arguments)
        self.assembler.close_block(key)
