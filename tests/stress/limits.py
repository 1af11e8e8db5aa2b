"""Feeds hostile bodies to the default limits, with 1 GiB of address space. Prints each ending."""

import itertools
import json
import resource
import sys
import zlib

from llmevents import Stream, StreamError
from llmevents.testing import FakeServer, Reply


def sse(payload):
    return b"data: %s\n\n" % json.dumps(payload).encode()


def delta(**fields):
    return sse({"choices": [{"delta": fields}]})


def call(arguments, index=0, name="f"):
    return delta(tool_calls=[{"index": index, "function": {"name": name, "arguments": arguments}}])


def endless(start, again):
    return itertools.chain([start], itertools.repeat(again))


def claude(kind, index, **fields):
    return sse({"type": f"content_block_{kind}", "index": index, **fields})


def gzip_bomb(server):
    packer = zlib.compressobj(9, wbits=31)
    first = packer.compress(b"data: " + b"a" * 2**20) + packer.flush(zlib.Z_FULL_FLUSH)
    again = packer.compress(b"a" * 2**20) + packer.flush(zlib.Z_FULL_FLUSH)
    server.add(Reply.capture(first + again * 4096, headers={"content-encoding": "gzip"}))
    return server.client().stream("Hi")


BIG = "a" * 60_000
NESTED = "[" * 100_000 + "]" * 100_000
SERVER_TOOL = {"type": "server_tool_use", "input": {}}
CASES = {
    "endless line": lambda: endless(b"data: ", BIG.encode()),
    "endless comment": lambda: endless(b":", BIG.encode()),
    "endless data lines": lambda: endless(b"data: x\n", b"data: %b\n" % (b"x" * 60) * 1000),
    "endless json": lambda: endless(b'{"a": "', BIG.encode()),
    "endless answer": lambda: itertools.repeat(delta(content=BIG)),
    "endless wide answer": lambda: endless(delta(content="😀"), delta(content=BIG)),
    "endless arguments": lambda: endless(call('{"a": "'), call(BIG, name=None)),
    "endless citations": lambda: itertools.repeat(delta(annotations=[{"url": BIG}])),
    "endless server input": lambda: endless(
        claude("start", 0, content_block=SERVER_TOOL),
        claude("delta", 0, delta={"type": "input_json_delta", "partial_json": BIG}),
    ),
    "a million blocks": lambda: [delta(content="a") + delta(reasoning="b")] * 500_000,
    "a million calls": lambda: (call("", index, "f") for index in range(10**6)),
    "a million nameless calls": lambda: (call("{", index, None) for index in range(10**6)),
    "a million open parts": lambda: (
        claude("start", index, content_block=SERVER_TOOL) for index in range(10**6)
    ),
    "deep frame": lambda: [b'data: {"choices": [], "usage": %b}\n\n' % NESTED.encode()],
    "deep arguments": lambda: [call(f'{{"a": {NESTED}}}'), b"data: [DONE]\n\n"],
    "arguments just too deep": lambda: [call('{"a":' * 201 + "1" + "}" * 201), b"data: [DONE]\n\n"],
}


def main():
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    with FakeServer() as server:
        for name in sys.argv[1:] or [*CASES, "gzip bomb"]:
            stream = gzip_bomb(server) if name == "gzip bomb" else Stream(CASES[name]())
            try:
                ending = stream.run().stop_reason
            except StreamError as error:
                ending = str(error)
            print(f"{name}: {ending}", flush=True)


if __name__ == "__main__":
    main()
