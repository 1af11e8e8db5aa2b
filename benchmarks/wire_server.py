"""The benchmark's server, for a process of its own: one HTTP chunk and one write a frame."""

import contextlib
import functools
import json
import re
import socket
import threading
import time
from multiprocessing.connection import Connection

from llmevents import ToolCall
from llmevents.testing import Reply
from llmevents.testing.reply import plan_of

WORDS = "The sky is blue as air bends light of short waves more, n'est-ce pas, café guests? "
DELTA_SIZE = 4
# What OpenAI's own frames hold beyond the bare protocol.
REALISM = {
    b'"id":"chatcmpl-fake"': b'"id":"chatcmpl-Cq7Zr2mVh4Tn8KxW1bYd5LsA9eFgJ"',
    b'"created":1,': b'"created":1798192800,"service_tier":"default",'
    b'"system_fingerprint":"fp_4b1e9c07d2","usage":null,"obfuscation":"x7Qk2",',
    b'"item_id":"msg_0"': b'"item_id":"msg_0a3f6c1e9b7d4852c0e8f1a6b3d9475e2c8a0f6b1d3e5c7a94",'
    b'"obfuscation":"x7Qk2mVh4T"',
}


def content(deltas: int) -> str:
    size = deltas * DELTA_SIZE
    return (WORDS * (size // len(WORDS) + 1))[:size]


@functools.lru_cache(maxsize=16)
def chunks(format: str, kind: str, deltas: int) -> list[bytes]:
    text = content(deltas)
    part = text if kind == "text" else ToolCall("call_1", "write_file", {"body": text})
    plan = plan_of(Reply(part, delta_size=DELTA_SIZE))
    frames = [frame for frame, _ in plan.frames(format, buffered=False)]
    for plain, real in REALISM.items():
        frames = [
            frame.replace(plain, real) if b'"choices":[],' not in frame else frame
            for frame in frames
        ]
    return [b"%x\r\n%b\r\n" % (len(frame), frame) for frame in frames]


def answer(sock: socket.socket) -> None:
    """The path begins /FORMAT/KIND/DELTAS/PACE_MS."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with sock, sock.makefile("rb") as reader, contextlib.suppress(OSError):
        while line := reader.readline():
            headers = b"".join(iter(reader.readline, b"\r\n"))
            length = re.search(rb"content-length: (\d+)", headers.lower())
            json.loads(reader.read(int(length[1]) if length else 0))
            format, kind, deltas, pace = line.decode().split("/")[1:5]
            body, pause = chunks(format, kind, int(deltas)), int(pace) / 1000
            sock.sendall(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n")
            sock.sendall(b"content-type: text/event-stream\r\n\r\n")
            for chunk in body:
                sock.sendall(chunk)
                if pause:
                    time.sleep(pause)
            sock.sendall(b"0\r\n\r\n")


def serve(pipe: Connection) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pipe.send(f"http://127.0.0.1:{listener.getsockname()[1]}")
        while True:
            threading.Thread(target=answer, args=(listener.accept()[0],), daemon=True).start()
