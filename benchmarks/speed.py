"""CPU per delta over loopback HTTP, beside a bare loop and the official SDKs.

usage: speed.py [--chart FILE.svg]
"""

import compileall
import functools
import json
import multiprocessing
import platform
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import contenders as them
from chart import bar_chart
from wire_server import content, serve

import llmevents
from llmevents import Client

BURST, PACED, ROUNDS = 5000, 200, 15
CHAT = "openai-chat"
Contender = Callable[[str, str, str], them.Run]
Entry = tuple[str, str, Contender]  # Its name, its format, and itself.

MAIN: list[Entry] = [
    ("llmevents, chat", CHAT, them.ours),
    ("bare loop", CHAT, them.bare_loop),
    ("openai create()", CHAT, them.openai_create),
    ("openai stream()", CHAT, them.openai_stream),
    ("llmevents, anthropic", "anthropic", them.ours),
    ("anthropic stream()", "anthropic", them.anthropic_stream),
]
# How many times less CPU we aim to take than each, in a burst.
TARGETS = {"bare loop": 1, "openai create()": 6, "openai stream()": 14, "anthropic stream()": 7}
OTHERS = {
    "openai-responses": them.openai_responses,
    "gemini": them.google_genai,
    "ollama": them.ollama_sdk,
    "bedrock": them.botocore_sdk,
}


def race(
    url: str, entries: list[Entry], kind: str, deltas: int, pace: int = 0, rounds: int = ROUNDS
) -> dict[str, float]:
    """Microseconds of this process's CPU a delta. Interleaved, checked, and the best round."""
    runs = {
        name: make(f"{url}/{format}/{kind}/{deltas}/{pace}", format, kind)
        for name, format, make in entries
    }
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            started = time.process_time()
            pieces = run()
            best[name] = min(best[name], (time.process_time() - started) / deltas * 1e6)
            got = "".join(pieces)
            assert (got if kind == "text" else json.loads(got)["body"]) == content(deltas), name
    return best


def verdict(holds: bool) -> str:
    return "met" if holds else "MISSED"


def main_table(url: str, kind: str, paced: bool) -> dict[str, float]:
    print(f"\n{kind} deltas, {'4 ms apart' if paced else 'in a burst'}")
    costs = race(url, MAIN, kind, PACED, 4) if paced else race(url, MAIN, kind, BURST)
    for name, cost in costs.items():
        line = f"  {name:<22}{cost:8.1f} µs"
        if name in TARGETS:
            ratio = (
                cost / costs["llmevents, anthropic" if "anthropic" in name else "llmevents, chat"]
            )
            target = (2 if name != "bare loop" else 0) if paced else TARGETS[name]
            line += (
                f"{ratio:7.1f} x ours"
                + f", target {target}: {verdict(ratio >= target)}" * bool(target)
            )
        print(line, flush=True)
    return costs


def other_formats(url: str) -> None:
    print("\nThe other formats, text in a burst (target: 1.5 x our chat figure)")
    entries: list[Entry] = [("chat", CHAT, them.ours)]
    for format, sdk in OTHERS.items():
        entries += [(format, format, them.ours), (f"{format} sdk", format, sdk)]
    costs = race(url, entries, "text", BURST)
    for format in OTHERS:
        ratio = costs[format] / costs["chat"]
        line = f"  {format:<22}{costs[format]:8.1f} µs{ratio:7.2f} x chat: {verdict(ratio <= 1.5)}"
        print(f"{line}; its SDK {costs[f'{format} sdk']:.1f} µs", flush=True)


def peak_memory(url: str, kind: str, deltas: int) -> int:
    client = Client(CHAT, model="m", base_url=f"{url}/{CHAT}/{kind}/{deltas}/0", api_key="key")
    client.bus.on_any(lambda event: None)
    tracemalloc.start()
    client.stream("Hi").run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def scaling(url: str) -> None:
    print("\n200,000 deltas against 20,000 (targets: 1.2 x the cost, 3 x the answer's growth)")
    for kind in ("text", "tool"):
        sizes = (20_000, 200_000)
        rounds = [[race(url, MAIN[:1], kind, n, rounds=1) for n in sizes] for _ in range(ROUNDS)]
        short, long = (min(c[MAIN[0][0]] for c in costs) for costs in zip(*rounds, strict=True))
        small, large = (peak_memory(url, kind, n) for n in sizes)
        growth = (large - small) / (
            len(content(sizes[1]).encode()) - len(content(sizes[0]).encode())
        )
        print(
            f"  {kind}: cost {long / short:.2f} x, {verdict(long / short <= 1.2)};"
            f" peak memory grows {growth:.1f} x, {verdict(growth <= 3)}"
            f" ({small / 1e6:.1f} to {large / 1e6:.1f} MB)"
        )


def handlers(url: str) -> None:
    more = functools.partial(them.ours, further_handlers=20)
    costs = race(url, [("1", CHAT, them.ours), ("21", CHAT, more)], "text", 4 * BURST)
    each = (costs["21"] - costs["1"]) / 20
    share = each / costs["1"]
    print(f"\nEach further handler: {each:.3f} µs, {share:.1%} of one: {verdict(share <= 0.1)}")


def import_time() -> None:
    def seconds(code: str) -> float:
        timed = f"import time; t = time.process_time(); {code}; print(time.process_time() - t)"
        return float(subprocess.check_output([sys.executable, "-c", timed]))

    compileall.compile_dir(Path(llmevents.__file__).parent, quiet=1)  # As pip has done for openai.
    ours = "from llmevents import Client"
    codes = (ours, f"{ours}; Client('vllm', base_url='http://127.0.0.1')", "import openai")
    rounds = [[seconds(code) for code in codes] for _ in range(ROUNDS)]
    imported, made, theirs = (min(times) * 1000 for times in zip(*rounds, strict=True))
    print(
        f"Import: {imported:.0f} ms against {theirs:.0f} ms for openai, {imported / theirs:.0%}:"
        f" {verdict(imported <= theirs / 4)}."
        f" With a first Client, which loads requests: {made:.0f} ms"
    )


def main() -> None:
    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
    url = pipe.recv()
    names = (
        "requests",
        "urllib3",
        "msgspec",
        "openai",
        "anthropic",
        "google-genai",
        "ollama",
        "botocore",
    )
    print(f"Python {platform.python_version()}, " + ", ".join(f"{n} {version(n)}" for n in names))
    burst = main_table(url, "text", paced=False)
    main_table(url, "tool", paced=False)
    for kind in ("text", "tool"):
        main_table(url, kind, paced=True)
    other_formats(url)
    scaling(url)
    handlers(url)
    import_time()
    if sys.argv[1:2] == ["--chart"]:
        title = "CPU microseconds per text delta, in a burst (less is better)"
        Path(sys.argv[2]).write_text(bar_chart(title, burst, highlight="llmevents"), "utf-8")


if __name__ == "__main__":
    main()
