"""Calls whose values are not of the declared types, but which the first release accepted."""

from llmevents import Citation, Message, Text, Thinking, Tool, ToolCall, ToolResult, Usage


def after(*history):
    return {"messages": [Message.user("Hi"), *history]}


def answered(result):
    return after(Message.assistant(ToolCall("c", "f")), result)


def call_dict(id, name):
    call = {"id": id, "function": {"name": name, "arguments": "{}"}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


ODD_REQUESTS = {
    "no description": lambda: after() | {"tools": [Tool("f", None)]},
    "strict as a number": lambda: after() | {"tools": [Tool("f", "d", strict=1)]},
    "text is null": lambda: after({"role": "user", "content": [{"type": "text", "text": None}]}),
    "text is a number": lambda: after({"role": "user", "content": [{"type": "text", "text": 5}]}),
    "reasoning is an object": lambda: after({"role": "assistant", "reasoning": {"a": 1}}),
    "call id is a number": lambda: after(
        call_dict("c", "f"), {"role": "tool", "tool_call_id": 7, "content": "x"}
    ),
    "result has no name": lambda: answered(
        {"role": "tool", "tool_call_id": "c", "name": None, "content": "x"}
    ),
    "result is a string": lambda: answered(Message("tool", [ToolResult("c", "f", "sunny")])),
    "is_error is None": lambda: answered(Message.tool_result(ToolCall("c", "f"), "x", None)),
    "no arguments": lambda: after(Message.assistant(ToolCall("c", "f", None, raw_arguments=None))),
    "no thinking": lambda: after(Message.assistant(Thinking(None), Text("a", None))),
    "no usage": lambda: after(Message("assistant", "a", id=5, usage=None, stop_reason="end_turn")),
    "odd usage": lambda: after(Message("assistant", "a", usage=Usage(input_tokens="3"))),
    "no citation data": lambda: after(Message.assistant(Text("a", False, [Citation(data=None)]))),
    "buffered is a number": lambda: after() | {"buffered": 0},
}
