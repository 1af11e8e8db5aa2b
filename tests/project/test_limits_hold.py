"""Input past a limit is refused, and input below it is no burden, in a process with little room.

The caps are on memory and on processor time. They are far above what the work needs, and far below
what it would need if it were not linear.
"""

import textwrap

import pytest
from helpers import posix_only, run_python

PRELUDE = """
import gzip, json, resource, zlib
import pytest
from llmevents import *
from llmevents.audit import AuditLog, verify
from llmevents.testing import FakeServer, Reply
from llmevents.transforms import Redact, Smooth

def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"a": value}
    return value

CALL = ToolCall("c", "f")
resource.setrlimit(resource.RLIMIT_DATA, (700 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
"""
CASES = {
    "depth": """
        with FakeServer("Hi") as server, AuditLog("log", redact=["x+y"]) as log:
            client = server.client("ollama")
            client.bus.subscribe(log)

            def result(value):
                with run.tool(CALL) as tool:
                    tool.result(value)

            def arguments(value):
                with run.tool(ToolCall("c", "f", value)):
                    pass

            def history(value):
                call = ToolCall("c", "f", value)
                return [Message.user("Hi"), Message.assistant(call), Message.tool_result(call, "")]

            entries = [
                result,
                arguments,
                lambda value: run.emit("e", value),
                lambda value: client.chat("Hi", extra_body=value),
                lambda value: client.chat("Hi", metadata=value),
                lambda value: client.chat("Hi", output=value),
                lambda value: client.chat("Hi", tools=[Tool("f", "", value)]),
                lambda value: client.chat(history(value)),
                lambda value: to_wire(history(value), "gemini"),
                lambda value: to_wire([Message.user(Text("a", provider_data=value))], "openai"),
            ]
            with Run(bus=client.bus, metadata={"user": 1}) as run:
                for enter in entries:
                    enter(nested(200))
                    for depth in (201, 600, 100_000):
                        with pytest.raises(ValueError, match="more than 200 levels"):
                            enter(nested(depth))
            assert log.erase(where={"user": 1}) and verify("log")
        for depth in (300, 100_000):
            with pytest.raises(ValueError, match="more than 200 levels"):
                from_wire({"messages": [], "extra": nested(depth)}, "anthropic")
            with pytest.raises(OutputError, match="more than 200 levels"):
                Reply("[" * depth + "]" * depth, delta_size=10**6).stream().run().parse()
        with pytest.raises(ConfigError, match="at most 200"):
            Policy(max_json_depth=201)
    """,
    "a posted history": """
        said = {"role": "user", "content": "a,b,c," * 40, "parts": []}
        assert len(from_wire({"messages": [said] * 10_000}, "ag-ui").messages) == 10_000
        for body, limit in [
            ({"messages": [said] * 10_001}, "10,000 messages"),
            (b'{"messages": [' + b"[]," * 10_000_000 + b"[]]}", "1,000,000 JSON values"),
            (b'{"messages": [' + b'"",' * 10_000_000 + b'""]}', "1,000,000 JSON values"),
            (json.dumps({"messages": [], "a": "a" * (32 << 20)}), "32 MiB"),
        ]:
            for format in ("ag-ui", "ai-sdk"):
                with pytest.raises(ValueError, match=limit):
                    from_wire(body, format)
    """,
    "what the tap inflates": """
        import httpx
        from llmevents.tap import Tap

        packer = zlib.compressobj(wbits=31)
        head = packer.compress(b"data: ") + packer.flush(zlib.Z_FULL_FLUSH)
        megabyte = packer.compress(b"a" * 2**20) + packer.flush(zlib.Z_FULL_FLUSH)
        bomb, headers = gzip.compress(head + megabyte * 4096), {"content-encoding": "gzip, gzip"}
        (bus := Bus()).subscribe((events := []).append)
        reply = lambda request: httpx.Response(200, headers=headers, content=iter([bomb]))
        with Tap(bus), httpx.Client(transport=httpx.MockTransport(reply)) as client:
            url = "http://127.0.0.1/v1/chat/completions"
            with client.stream("POST", url, content=bomb, headers=headers) as response:
                assert b"".join(response.iter_raw()) == bomb
        assert "inflates to more than" in events[0].request.extra_body["unread"]
        assert "max_frame_bytes" in events[-1].message.error.detail
    """,
    "many secrets": """
        extra = {"servers": [{"token": f"{n * 7919:08x}-made-up-{n}"} for n in range(30_000)]}
        prompt = " ".join(each["token"] for each in extra["servers"][-5000:])
        with FakeServer(Reply.http_error(400, prompt)) as server:
            with pytest.raises(StreamError, match=r"\\*\\*\\* \\*\\*\\*"):
                server.client().chat("Hi " * 100_000, extra_body=extra)
    """,
    "a long word and odd text": r"""
        email = Redact([r"[\w.+-]+@[\w-]+\.[\w.]*\w", r"\S+@\S+"])
        for step, text, size in [
            (email, "a" * 1_000_000 + " b", 10**7),
            (email, "a" * 1_000_000 + " b", 50),
            (email, json.dumps(["a\n"] * 50_000), 50),
            (Smooth(), "e" + "\u0301" * 1_000_000, 20),
            (Smooth(), "\U0001f1f3" * 400_000, 10**7),
        ]:
            stream = Reply(text, delta_size=size).stream()
            with stream.subscribe((events := []).append, through=[step]):
                stream.run()
            assert events[-1].message.text == text
    """,
}


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("name", CASES)
def test_under_a_cap_on_memory_and_time(name, tmp_path):
    done = run_python("-c", PRELUDE + textwrap.dedent(CASES[name]), cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
