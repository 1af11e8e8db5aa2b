"""Model-written bodies for what the plain scripted reply does not show, by name."""

import json

from helpers import named, sse

from llmevents.testing.writers.bedrock import frame


def event(kind, **fields):
    return named(f"response.{kind}", **fields)


def item(index, data, *between):
    opening = {
        key: value for key, value in data.items() if key in ("type", "id", "call_id", "name")
    }
    added = event("output_item.added", output_index=index, item=opening)
    return added + b"".join(between) + event("output_item.done", output_index=index, item=data)


def completed(*output, status="completed", **more):
    return event(status, response={"status": status, "output": output, **more})


def gemini(*parts, **candidate):
    return sse({"candidates": [{"content": {"parts": parts}, **candidate}]})


def partial(path, more=True, **value):
    return gemini(
        {"functionCall": {"partialArgs": [{"jsonPath": path, **value}], "willContinue": more}}
    )


def lines(*objects):
    return b"".join(json.dumps(value).encode() + b"\n" for value in objects)


def converse(*blocks, reason="end_turn"):
    body = frame("messageStart", {"role": "assistant"})
    for index, (start, *deltas) in enumerate(blocks):
        place = {"contentBlockIndex": index}
        body += frame("contentBlockStart", {**place, "start": start}) if start else b""
        body += b"".join(frame("contentBlockDelta", {**place, "delta": delta}) for delta in deltas)
        body += frame("contentBlockStop", place)
    usage = {"inputTokens": 2, "cacheReadInputTokens": 30, "outputTokens": 4}
    return body + frame("messageStop", {"stopReason": reason}) + frame("metadata", {"usage": usage})


NOTE = {"type": "url_citation", "url": "u", "title": "T", "start_index": 0, "end_index": 2}
SUMMARY = [{"type": "summary_text", "text": text} for text in ("One.", "Two.")]
REASONING = {"type": "reasoning", "id": "rs", "summary": SUMMARY, "encrypted_content": "enc"}
SEARCH = {"type": "web_search_call", "id": "ws", "status": "completed"}
SEARCH |= {"action": {"type": "search", "query": "q"}}
ANSWER = {"type": "message", "id": "msg", "role": "assistant", "status": "completed"}
ANSWER |= {"phase": "final_answer"}
ANSWER |= {"content": [{"type": "output_text", "text": "Hi", "annotations": [NOTE]}]}
SHELL = {"type": "shell_call", "id": "sh", "call_id": "c1", "action": {"commands": ["ls"]}}
HOSTED = SHELL | {"id": "sh2", "call_id": "c0"}
HOSTED |= {"environment": {"type": "container_reference", "container_id": "x"}}
PATCH = {"type": "apply_patch_call", "id": "ap", "call_id": "c2", "status": "completed"}
PATCH |= {"operation": {"type": "delete_file", "path": "a"}}
CUSTOM = {"type": "custom_tool_call", "id": "ct", "call_id": "c3", "name": "sql", "input": "SELECT"}
LLAMA_CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a":1}'}
STOP = gemini(finishReason="STOP")
OPEN_CALL = gemini({"functionCall": {"name": "f", "willContinue": True}, "thoughtSignature": "sig"})
GROUNDING = {
    "groundingChunks": [{"web": {"uri": "u", "title": "T"}}, {"web": {"uri": "unused"}}],
    "groundingSupports": [{"segment": {"text": "Hi"}, "groundingChunkIndices": [0]}],
}
CITED = {"title": "T", "location": {"web": {"url": "u"}}, "sourceContent": [{"text": "quote"}]}

_RESPONSES = {
    "search": item(
        0,
        REASONING,
        event("reasoning_summary_text.delta", output_index=0, summary_index=0, delta="One."),
        event("reasoning_summary_text.delta", output_index=0, summary_index=1, delta="Two."),
    )
    + item(1, SEARCH, event("web_search_call.searching", output_index=1))
    + item(
        2,
        ANSWER,
        event("output_text.delta", output_index=2, delta="Hi"),
        event("output_text.annotation.added", output_index=2, annotation=NOTE),
    )
    + completed(REASONING, SEARCH, ANSWER),
    "only-a-snapshot": completed(REASONING, SEARCH, ANSWER),
    "built-in-calls": item(0, HOSTED)
    + item(1, SHELL)
    + item(2, PATCH)
    + item(3, CUSTOM)
    + completed(),
    "custom-call-cut": item(0, CUSTOM | {"status": "incomplete"})
    + completed(status="incomplete", incomplete_details={"reason": "max_output_tokens"}),
    "no-indexes": event("output_item.added", item=LLAMA_CALL | {"arguments": ""})
    + event("function_call_arguments.delta", item_id="c", delta='{"a":1}')
    + event("output_item.done", item=LLAMA_CALL)
    + completed(LLAMA_CALL),
    "incomplete-without-reason": completed(ANSWER, status="incomplete"),
    "error-event": event("created", response={})
    + sse({"type": "error", "code": "x", "message": "No"}),
}
_GEMINI = {
    "signatures": gemini({"text": "Hm", "thought": True, "thoughtSignature": "a"})
    + gemini({"text": "One "}, {"text": "two ", "thoughtSignature": "b"}, {"text": "three"})
    + gemini({"text": "", "thoughtSignature": "c"})
    + gemini({"executableCode": {"code": "1", "language": "PYTHON"}, "thoughtSignature": "d"})
    + gemini({"functionCall": {"name": "f"}}, {"text": "", "thoughtSignature": "e"})
    + STOP,
    "partial-args": OPEN_CALL
    + partial("$.a[0].b", stringValue='say "', willContinue=True)
    + partial("$.a[0].b", stringValue="hi")
    + partial("$.a[1]", numberValue=2)
    + partial("$['c d']", nullValue=None, more=False)
    + STOP,
    "partial-args-cut": OPEN_CALL
    + partial("$.a", stringValue="half", willContinue=True)
    + gemini(finishReason="MAX_TOKENS"),
    "grounding": gemini({"text": "Hi"}, groundingMetadata=GROUNDING) * 2 + STOP,
    "blocked-prompt": sse({"promptFeedback": {"blockReason": "OTHER"}}),
    "continuation": gemini({"text": "Hi"}, finishReason="CONTINUATION", continuationToken="dA=="),
    "bare-error": gemini({"text": "Hi"})
    + json.dumps({"error": {"code": 503, "message": "Busy"}}, indent=2).encode(),
    "array": json.dumps(
        [json.loads(gemini({"text": "H]"})[6:]), json.loads(STOP[6:])], indent=1
    ).encode(),
}
_OLLAMA = {
    "generate": lines(
        {"thinking": "Hm", "response": "", "done": False},
        {"response": "Hi", "done": True, "done_reason": "length", "eval_count": 2},
    ),
    "no-done-reason": lines({"message": {"content": "Hi"}, "done": True}),
    "broken-line": lines({"response": "Hi", "done": False})
    + b'{"response": 1\n'
    + lines({"done": True}),
}
_BEDROCK = {
    "server-tool": converse(
        (None, {"reasoningContent": {"redactedContent": "eA=="}}),
        (
            {"toolUse": {"toolUseId": "s", "name": "run", "type": "server_tool_use"}},
            {"toolUse": {"input": '{"a":1}'}},
        ),
        ({"toolResult": {"toolUseId": "s"}}, {"toolResult": [{"text": "1"}]}),
        (None, {"citation": CITED}, {"text": "Hi"}),
    ),
    "guardrail": converse((None, {"text": "No"}), reason="guardrail_intervened"),
    "throttled": frame("messageStart", {})
    + frame("throttlingException", {"message": "Slow"}, "exception"),
}
SCENARIOS = {
    f"{format}-{name}": (format, body)
    for format, bodies in (
        ("openai-responses", _RESPONSES),
        ("gemini", _GEMINI),
        ("ollama", _OLLAMA),
        ("bedrock", _BEDROCK),
    )
    for name, body in bodies.items()
}
