"""An agent's usual call: a long history and a short answer, against the SDKs and a bare loop.

usage: python benchmarks/agent.py
"""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import msgspec
import openai
import requests
from speed import verdict
from wire_server import content, serve

from llmevents import Client, Message, Parser, Transcript
from llmevents.audit import AuditLog

DELTAS, ROUNDS, CALLS = 10, 15, 10
KEY = "made-up-key-0123456789"  # It is as long as a real one, so that it is looked for.


def history_of(turns):
    """A turn is a question and its answer, which come to 1.8 kB."""
    texts = [f"{number}. {content(225)}" for number in range(2 * turns - 1)]
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def ours(url, format, history, *, as_dicts=False, subscriber=None):
    client, deltas = Client(format, model="m", base_url=url, api_key=KEY), []
    client.bus.on_text_delta(lambda event: deltas.append(event.delta))
    if subscriber is not None:
        client.bus.subscribe(subscriber)
    if not as_dicts:
        history = [getattr(Message, each["role"])(each["content"]) for each in history]

    def run():
        deltas.clear()
        client.stream(history).run()
        return deltas

    return run


def sdk(url, format, history):
    ask = {"model": "m", "messages": history, "stream": True}
    if format == "anthropic":
        create = anthropic.Anthropic(base_url=url, api_key=KEY).messages.create
        kind = "content_block_delta"
        return lambda: [e.delta.text for e in create(**ask, max_tokens=9) if e.type == kind]
    create = openai.OpenAI(base_url=url, api_key=KEY).chat.completions.create
    return lambda: [each.delta.content or "" for chunk in create(**ask) for each in chunk.choices]


def bare_loop(url, history):
    session, ask = requests.Session(), {"model": "m", "messages": history, "stream": True}

    def run():
        with session.post(f"{url}/chat/completions", json=ask, stream=True) as response:
            lines = response.iter_lines(chunk_size=None)
            chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        return [each["delta"].get("content") or "" for c in chunks for each in c["choices"]]

    return run


def floor(url, format, history):
    """Only what no client on `requests` can leave out: encoding, sending, and parsing the reply."""
    session, ask = requests.Session(), {"model": "m", "messages": history, "stream": True}
    session.trust_env = False

    def run():
        parser = Parser(format)
        with session.post(url + "/", data=msgspec.json.encode(ask), stream=True) as response:
            events = [event for data in response.iter_content(None) for event in parser.feed(data)]
        return [event.delta for event in events if event.type == "text_delta"]

    return run


def race(runs):
    """Each one's milliseconds of CPU a call, in each of the interleaved rounds."""
    times = {name: [] for name in runs}
    for _ in range(ROUNDS + 1):
        for name, run in runs.items():
            started = time.process_time()
            for _ in range(CALLS):
                assert "".join(run()) == content(DELTAS), name
            times[name].append((time.process_time() - started) / CALLS * 1000)
    return {name: each[1:] for name, each in times.items()}


def compare(times, name, other, target=None):
    ratios = [mine / theirs for mine, theirs in zip(times[name], times[other], strict=True)]
    low, median, high = statistics.quantiles(ratios)
    line = (
        f"{name}: {statistics.median(times[name]):.2f} ms, {median:.2f} ({low:.2f} to {high:.2f})"
    )
    met = target is None or median <= target
    print(f"  {line} times the {other}", f"(target {target}): {verdict(met)}" if target else "")
    return met


def table(root, format, turns, folder):
    url, history = f"{root}/{format}/text/{DELTAS}/0", history_of(turns)
    with AuditLog(folder / f"{format}-{turns}") as log:
        runs = {
            "SDK": sdk(url, format, history),
            "Messages": ours(url, format, history),
            "dicts": ours(url, format, history, as_dicts=True),
            "the floor": floor(url, format, history),
            "with an audit log": ours(url, format, history, subscriber=log),
            "with a transcript": ours(url, format, history, subscriber=Transcript()),
        }
        times = race(runs | ({"loop": bare_loop(url, history)} if format == "openai-chat" else {}))
    print(f"{format}, {turns} turns. The SDK takes {statistics.median(times['SDK']):.2f} ms")
    targets = {"Messages": 0.5, "dicts": 0.9} if turns > 1 else {"Messages": 0.7}
    yield from (compare(times, name, "SDK", targets.get(name)) for name in list(runs)[1:])
    if "loop" in times:
        yield compare(times, "Messages", "loop", 1.2 if turns > 1 else None)


def main(folder):
    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
    root = pipe.recv()
    cases = [(format, turns) for format in ("openai-chat", "anthropic") for turns in (200, 1)]
    results = [met for case in cases for met in table(root, *case, folder)]
    return all(results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(0 if main(Path(name)) else "a target was missed")
